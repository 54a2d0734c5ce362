const FIRST_ROWS = 6;
const FINGER = 12; // pixels

// The filter over the rows, and the confusion matrix. The counts and the order of each view come from Python.
function showErrors(section) {
  const { arms, labels, titles } = JSON.parse(section.querySelector(".views").textContent);
  const find = (selector) => section.querySelector(selector);
  const form = find(".filter"), fields = form.elements, matrix = find(".matrix"), zoom = find("[name=zoom]");
  const cards = new Map([...find(".rows").children].map((card) => [+card.dataset.row, card]));
  const names = [...labels, "(no label)"], numbers = new Map(labels.map((label, number) => [label, number]));
  const labelOf = (passage) => numbers.get(passage.textContent) ?? labels.length;
  const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
  const plain = (text) => text.toLowerCase().replace(/\s+/g, " ");
  const arm = () => arms[fields.arm.value];
  let shown = FIRST_ROWS, totals = [];

  function matches(card) {
    const whose = fields.view.value === "exported" ? ".exported .passage" : ".passage";
    const said = card.querySelectorAll(".arm")[fields.arm.value].querySelectorAll(whose);
    const [reference, answer] = [fields.reference?.value, fields.answer?.value];
    if (reference && labelOf(card.querySelector(".reference .passage")) !== +reference) return false;
    if (answer && ![...said].some((passage) => labelOf(passage) === +answer)) return false;
    const text = [...card.querySelectorAll(".passage, .chip")].map((part) => plain(part.textContent)).join("\n");
    // Every word must be somewhere in the row. Words within double quotes must stand together.
    const terms = [...plain(fields.text.value).matchAll(/"([^"]+)"|[^\s"]+/g)];
    return terms.every(([word, phrase]) => text.includes(phrase ?? word));
  }

  function listRows() {
    const { count, rows } = arm().views[fields.view.value];
    const found = rows.map((row) => cards.get(row)).filter(matches);
    for (const card of cards.values()) card.hidden = true;
    for (const card of found.slice(0, shown)) {
      card.hidden = false;
      card.querySelectorAll(".arm").forEach((said, index) => said.classList.toggle("chosen", index === +fields.arm.value));
    }
    find(".rows").prepend(...found.slice(0, shown));
    find(".more").hidden = found.length <= shown;
    const held = rows.length < count ? `, of which this page holds ${rows.length.toLocaleString("en")}` : "";
    const narrowed = found.length < rows.length ? ` The filter leaves ${found.length.toLocaleString("en")}.` : "";
    find(".matches").textContent = `${titles[fields.view.value]}: ${counted(count, "row")}${held}.${narrowed}`;
  }

  function showArm() {
    for (const part of section.querySelectorAll(".of-arm")) part.hidden = part.dataset.arm !== fields.arm.value;
    for (const option of fields.view.options) {
      const view = arm().views[option.value];
      option.disabled = !view;
      option.text = titles[option.value] + (view ? ` (${view.count.toLocaleString("en")})` : "");
    }
    if (!arm().views[fields.view.value]) fields.view.value = "wrong";
    if (matrix) drawMatrix();
  }

  function add(parent, tag, kind, text, area) {
    const part = Object.assign(document.createElement(tag), { className: kind, textContent: text });
    if (area) part.style.gridArea = area;
    return parent.appendChild(part);
  }

  function addCell(wanted, given, count) {
    const kind = !count ? "empty" : wanted === given ? "hit" : "miss";
    const cell = add(matrix, "i", kind, zoom.checked ? count : "", `${wanted + 2} / ${given + 2}`);
    cell.style.setProperty("--share", `${count ? 25 + 75 * Math.sqrt(count / totals[wanted]) : 0}%`);
    Object.assign(cell.dataset, { wanted, given });
    cell.title = `${names[wanted]} → ${names[given]}: ${count.toLocaleString("en")} of ${counted(totals[wanted], "answer")}`;
    return cell;
  }

  // Only the cells that are not zero are drawn. The first row and column of the grid are for the names.
  function drawMatrix() {
    totals = labels.map(() => 0);
    for (const [wanted, , count] of arm().cells) totals[wanted] += count;
    matrix.replaceChildren();
    matrix.classList.toggle("zoomed", zoom.checked);
    matrix.style.setProperty("--labels", labels.length);
    matrix.style.setProperty("--longest", Math.max(...names.map((name) => name.length)));
    find(".picked").replaceChildren();
    for (const cell of arm().cells) addCell(...cell);
    if (!zoom.checked) return;
    labels.forEach((name, number) => add(matrix, "span", "side", name, `${number + 2} / 1 / auto / -1`));
    names.forEach((name, number) => add(matrix, "span", "top", name, `1 / ${number + 2} / -1`));
    add(matrix, "span", "corner", "", "1 / 1 / -1 / -1");
  }

  // The cell under the pointer, even if it is empty. Only where cells are too small to touch is a near one taken.
  function cellAt({ target, clientX, clientY, pointerType }) {
    if (target.matches("i")) return target;
    const box = matrix.getBoundingClientRect(), edge = parseFloat(getComputedStyle(matrix).gridTemplateColumns);
    const width = (box.width - edge) / names.length, height = (box.height - edge) / labels.length;
    const x = (clientX - box.x - edge) / width, y = (clientY - box.y - edge) / height;
    const distance = ({ dataset }) => Math.hypot((+dataset.given + 0.5 - x) * width, (+dataset.wanted + 0.5 - y) * height);
    const nearest = [...matrix.querySelectorAll(".hit, .miss")].reduce((a, b) => (distance(b) < distance(a) ? b : a));
    if (pointerType === "touch" && width < FINGER && distance(nearest) < FINGER) return nearest;
    const within = (place, count) => Math.min(Math.max(Math.floor(place), 0), count - 1);
    const wanted = within(y, labels.length), given = within(x, names.length);
    return matrix.querySelector(`[data-wanted="${wanted}"][data-given="${given}"]`) ?? addCell(wanted, given, 0);
  }

  function pickCell(event) {
    const cell = cellAt(event);
    for (const other of matrix.querySelectorAll(".empty")) if (other !== cell) other.remove();
    matrix.querySelector(".chosen")?.classList.remove("chosen");
    cell.classList.add("chosen");
    find(".picked").replaceChildren(`${cell.title}. `);
    if (cell.matches(".empty")) return;
    const button = add(find(".picked"), "button", "", "Show the rows");
    Object.assign(button.dataset, { view: "all", reference: cell.dataset.wanted, answer: cell.dataset.given });
  }

  section.addEventListener("click", (event) => {
    const button = event.target.closest("button");
    if (event.target.matches(".matrix, .matrix i")) pickCell(event);
    if (!button) return;
    if (button.matches(".more")) shown += 40;
    else {
      shown = FIRST_ROWS;
      fields.arm.value = button.closest("[data-arm]")?.dataset.arm ?? fields.arm.value;
      fields.view.value = button.dataset.view ?? "all";
      for (const name of ["reference", "answer", "text"]) if (fields[name]) fields[name].value = button.dataset[name] ?? "";
      showArm();
      form.scrollIntoView();
    }
    listRows();
  });
  form.addEventListener("submit", (event) => event.preventDefault());
  form.addEventListener("input", ({ target }) => {
    shown = FIRST_ROWS;
    if (target === fields.arm) showArm();
    listRows();
  });
  labels.forEach((name, number) => fields.reference.add(new Option(name, number)));
  if (labels.length) names.forEach((name, number) => fields.answer.add(new Option(name, number)));
  if (zoom) zoom.checked = labels.length <= 20;
  zoom?.addEventListener("input", drawMatrix);
  fields.view.value = ["exported", "wrong"].find((view) => arm().views[view]?.count) ?? "all";
  showArm();
  listRows();
}

document.querySelectorAll("#predictions").forEach(showErrors);
