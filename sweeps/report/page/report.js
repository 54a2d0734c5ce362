// Charts are drawn one at a time, so that the page answers meanwhile. Folded ones wait until they are opened.
async function drawCharts() {
  for (const chart of document.querySelectorAll(".chart")) {
    const source = chart.querySelector("script");
    if (!source || chart.closest("details:not([open])")) continue;
    source.remove();
    const { data, layout } = JSON.parse(source.textContent);
    // Plotly would take a swipe for a zoom, and the page would not scroll.
    if (matchMedia("(any-pointer: coarse)").matches) layout.dragmode = false;
    await Plotly.newPlot(chart, data, layout, { responsive: true, displayModeBar: false });
    for (const mend of [thinLabels, makeScalable]) {
      mend(chart);
      chart.on("plotly_afterplot", () => mend(chart));
    }
    await new Promise((resume) => setTimeout(resume));
  }
}

// A chart is not drawn again for the printer. With a viewBox it shrinks to the paper's width.
function makeScalable(chart) {
  for (const layer of chart.querySelectorAll(".main-svg")) {
    layer.setAttribute("viewBox", `0 0 ${layer.getAttribute("width")} ${layer.getAttribute("height")}`);
  }
}

// Drop the labels of the x axis that would touch a neighbour. Powers of ten are the last to go.
function thinLabels(chart) {
  const isPower = (tick) => /^[0.]*1[0,]*(\D|$)/.test(tick.textContent);
  const kept = [];
  for (const tick of [...chart.querySelectorAll(".xtick")].sort((a, b) => isPower(b) - isPower(a))) {
    const box = tick.getBoundingClientRect();
    if (kept.some((other) => box.left < other.right + 10 && other.left < box.right + 10)) tick.remove();
    else kept.push(box);
  }
}

document.addEventListener("toggle", drawCharts, true);
drawCharts();
