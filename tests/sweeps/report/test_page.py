"""The report in a real browser, offline."""

import io
import re
import shlex
import shutil
from itertools import pairwise

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import sync_playwright

from sweeps.folder.storage import load_results
from sweeps.report.write import write_files
from sweeps.summary.comparison import comparison
from sweeps.verdict.conclude import conclude
from tests.sweeps.report.made_up_answers import intents
from tests.sweeps.report.made_up_sweep import write_sweep

ALL_DRAWN = "() => [...document.querySelectorAll('.chart')].every(chart => chart.querySelector('.trace'))"
PHONE = {"viewport": {"width": 390, "height": 800}, "has_touch": True, "is_mobile": True}
DESKTOP = {"viewport": {"width": 1200, "height": 800}}
LONG = "qlora_nf4_with_a_very_long_descriptive_name_that_has_nowhere_to_break_rank_"
CUT_OFF = """() => [...document.querySelectorAll('main *:not(.chart *)')]
  .filter(part => part.getBoundingClientRect().right > document.documentElement.clientWidth
    || part.matches('.scroll, td, th') && part.scrollWidth > part.clientWidth + 1)
  .map(part => part.outerHTML.slice(0, 80))"""
ROWS = "cards => cards.map(card => card.dataset.row)"
EDGES = "ticks => ticks.map(tick => tick.getBoundingClientRect()).map(box => [box.left, box.right])"


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if not program:
        pytest.skip("no chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def open_report(browser):
    """Open a folder's report with everything unfolded. It may neither fetch anything nor log an error."""
    pages, problems = [], []

    def visit(folder, *, write=True, **device):
        address = (write_files(folder) if write else folder / "report.html").as_uri()
        pages.append(page := browser.new_page(offline=True, **device))
        page.on("request", lambda request: request.url == address or problems.append(request.url))
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda message: message.type != "error" or problems.append(message.text))
        page.goto(address)
        page.evaluate("document.querySelectorAll('details').forEach(fold => fold.open = true)")
        page.wait_for_function(ALL_DRAWN, timeout=120_000)
        return page

    yield visit
    for page in pages:
        page.close()
    assert problems == []


def test_the_page_opens_with_the_verdict_and_shows_every_part(open_report, tmp_path):
    results = write_sweep(tmp_path)
    page, text = open_report(tmp_path), comparison(results)
    assert page.inner_text("h1") == text.headline
    assert page.locator(".arms .winner td").all_text_contents() == text.rows[0][1:]
    assert "exact_match" in page.locator(".arms thead th").all_inner_texts()
    assert page.locator("#verdict li").all_inner_texts() == text.notes
    charts = {
        part: page.locator(f"#{part} .chart").count() for part in ("verdict", "costs", "rates", "curves")
    }
    assert charts == {"verdict": 2, "costs": 2, "rates": 1, "curves": 6}
    assert page.locator("#rates .scatterlayer .point").count() == 36
    first_answers = page.locator("#predictions article").first.locator(".passage").all_inner_texts()
    assert first_answers[1:] == [*["card_arrival"] * 4, "I have no idea what"]
    assert page.locator("#failures h3").all_inner_texts() == ["Diverged: 3 trials", "Out of memory: 1 trial"]
    assert page.locator("#settings .effect").count() == 5

    page.set_viewport_size({"width": 390, "height": 800})
    page.wait_for_function("() => document.documentElement.scrollWidth <= 390")


def test_markup_in_names_predictions_and_errors_stays_text(open_report, tmp_path):
    markup = "</script><script>window.ran=1</script><img src=x onerror='window.ran=1'><!-- {{ 7*7 }} &amp;"
    arms = ('<a href="#x">y</a>', "<b>&amp;%{x}", '"><img src=x>')
    folder = tmp_path / "it's $HOME"
    results = write_sweep(folder, arms, rows=[(markup, markup, markup)], error=markup)
    results.name = f"</title>{markup}"
    results.save(folder)
    page = open_report(folder)
    assert page.evaluate("window.ran") is None
    assert page.locator("main img, main a").count() == 0
    assert page.title() == f"{results.name} · Sweepwright"
    assert page.locator("#predictions .passage").all_inner_texts() == [markup] * 6
    assert markup in page.locator("#failures .passage").all_inner_texts()
    assert page.locator("#rates .legendtext").all_text_contents() == list(arms)
    assert [tick.strip() for tick in page.locator("#verdict .ytick").all_text_contents()] == list(arms) * 2
    page.locator("#rates .scatterlayer .point").first.hover(force=True)
    assert page.text_content("#rates .hovertext").startswith(f"{arms[0]}-00")
    command = shlex.split(page.inner_text(".command"))
    assert command == ["sweepwright", "train", str(folder), "--trial", results.best]


@pytest.fixture(scope="module")
def awkward(tmp_path_factory):
    """A tie, failed trials, long names, and times on both sides of two minutes."""
    folder = tmp_path_factory.mktemp("awkward")
    results = write_sweep(folder, ("full", f"{LONG}16", f"{LONG}8"), error="x" * 300)
    for trial in results.trials:
        trial.model_dir, trial.settings["lr"] = "model", max(trial.settings["lr"], 1e-4)
        trial.metrics |= {name: 4.8 * trial.metrics[name] for name in {"train_seconds"} & {*trial.metrics}}
    results.verdict = None  # or its choice would be kept
    results.verdict, results.pareto, results.best = conclude(results, folder, 0.5)
    results.notes = ["12 test rows were trained on."]
    results.save(folder)
    write_files(folder)
    return folder


def contrast(part):
    """The WCAG ratio of the lightest pixel to the darkest, and whether most are dark."""
    pixels = np.asarray(Image.open(io.BytesIO(part.screenshot())).convert("RGB")) / 255
    light = pixels**2.2 @ [0.2126, 0.7152, 0.0722]
    return (light.max() + 0.05) / (light.min() + 0.05), np.median(light) < 0.1


@pytest.mark.parametrize(("device", "theme"), [(PHONE, "dark"), (DESKTOP, "light")], ids=["phone", "desktop"])
def test_all_of_an_awkward_sweep_can_be_read(open_report, awkward, device, theme):
    page = open_report(awkward, write=False, color_scheme=theme, **device)
    assert page.evaluate("document.documentElement.scrollWidth") == device["viewport"]["width"]
    assert page.evaluate(CUT_OFF) == []
    for chart in page.locator(".chart").all():
        labels = sorted(chart.locator(".xtick").evaluate_all(EDGES))
        assert len(labels) >= 2
        assert all(left[1] + 4 < right[0] for left, right in pairwise(labels))
    assert len(set(page.locator("#rates .legendtext").all_text_contents())) == 3
    for part in ("h1", ".arms td", ".badge", ".cautions li", ".passage", ".xtick", ".xtitle", ".legendtext"):
        ratio, is_dark = contrast(page.locator(part).first)
        assert (ratio > 4, is_dark) == (True, theme == "dark"), part
    for table in ("#trials", ".arms"):
        for column in ("time", "memory"):
            cells = page.locator(f"{table} [data-column={column}]").all_inner_texts()
            assert len({cell.split()[1] for cell in cells if cell != "-"}) == 1


def test_a_swipe_on_a_chart_scrolls_the_page(open_report, awkward):
    page = open_report(awkward, write=False, **PHONE)
    chart = page.locator("#rates .chart")
    chart.evaluate("chart => chart.scrollIntoView({block: 'center'})")
    top, shown = page.evaluate("scrollY"), chart.evaluate("chart => chart.layout.yaxis.range")
    touch = page.context.new_cdp_session(page)
    for kind, y in [("touchStart", 480), *(("touchMove", y) for y in range(460, 340, -20))]:
        touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [{"x": 200, "y": y}]})
    touch.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
    page.wait_for_function(f"() => scrollY > {top + 50}")
    assert chart.evaluate("chart => chart.layout.yaxis.range") == shown


def test_a_moved_report_names_its_new_folder_and_one_arm_of_a_tie(open_report, awkward, tmp_path):
    moved = tmp_path / "moved 100% é"
    moved.mkdir()
    shutil.copy(awkward / "report.html", moved)
    assert str(awkward) not in (moved / "report.html").read_text()
    page, cheapest = open_report(moved, write=False), f"{LONG}8"
    assert cheapest in page.inner_text("h1").rpartition(". ")[2]
    assert page.locator(".arms .badge").all_inner_texts() == ["tied", "tied", "recommended"]
    commands = [shlex.split(text) for text in page.locator(".command").all_inner_texts()]
    assert [command[1:4] for command in commands] == [
        [to, str(moved), "--trial"] for to in ("train", "export")
    ]
    assert {load_results(awkward).trial(command[4]).arm for command in commands} == {cheapest}
    assert "12 test rows were trained on." in page.locator(".cautions li").all_inner_texts()


def test_errors_of_77_labels_can_be_filtered_and_their_matrix_read_on_a_phone(open_report, tmp_path):
    references, given = intents(tmp_path, rows=231)
    page = open_report(tmp_path, **PHONE)
    assert page.evaluate(CUT_OFF) == []

    def listed():
        while page.is_visible(".more"):
            page.tap(".more")
        return [int(row) for row in page.locator(".rows article:visible").evaluate_all(ROWS)]

    misses = (given["lora"] != references).sum(0)
    assert misses[listed()].tolist() == sorted(misses[misses > 0], reverse=True)
    page.fill("[name=text]", "TICKET 17 says")
    page.select_option("[name=view]", "all")
    assert listed() == [17]

    page.select_option("[name=arm]", label="prompted")
    assert page.locator(".label-scores:visible tbody tr").count() == 77
    cell = page.locator(".matrix .miss").first
    cell.scroll_into_view_if_needed()
    assert page.locator(".matrix").bounding_box()["width"] < 390
    cell.tap()
    wanted, said, count = re.match(r"(\S+) → (.+): (\d+) of", page.inner_text(".picked")).groups()
    answers = np.where(np.isin(given["prompted"], references), given["prompted"], "(no label)")
    in_cell = (references == wanted) & (answers == said)
    assert in_cell.sum() == int(count) > 1
    page.tap(".picked button")
    assert sorted(listed()) == np.flatnonzero(in_cell.any(0)).tolist()

    page.check("[name=zoom]")
    page.locator(".matrix-frame").evaluate("frame => frame.scrollTo(1e4, 1e4)")
    frame = page.locator(".matrix-frame").bounding_box()
    assert page.locator(".matrix .side").last.bounding_box()["x"] == pytest.approx(frame["x"], abs=1)
    assert page.locator(".matrix .top").last.bounding_box()["y"] == pytest.approx(frame["y"], abs=1)
    assert page.evaluate("document.documentElement.scrollWidth") == 390


def test_a_thousand_trials_make_a_small_page_of_few_shapes(open_report, tmp_path):
    write_sweep(tmp_path, trials=334)
    page = open_report(tmp_path)
    assert page.locator("#trials tbody tr").count() == len(load_results(tmp_path).trials) > 1000
    assert page.locator(".scatterlayer .trace").count() < 70
    assert (tmp_path / "report.html").stat().st_size < 8e6
