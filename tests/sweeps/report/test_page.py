"""The report in a real browser, offline."""

import shlex
import shutil

import pytest
from playwright.sync_api import sync_playwright

from sweeps.folder.storage import load_results
from sweeps.report.write import write_files
from sweeps.verdict.comparison import comparison
from tests.sweeps.report.made_up_sweep import write_sweep

ALL_DRAWN = "() => [...document.querySelectorAll('.chart')].every(chart => chart.querySelector('.trace'))"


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
    context, problems = browser.new_context(offline=True), []

    def visit(folder):
        page, address = context.new_page(), write_files(folder).as_uri()
        page.on("request", lambda request: request.url == address or problems.append(request.url))
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda message: message.type != "error" or problems.append(message.text))
        page.goto(address)
        page.evaluate("document.querySelectorAll('details').forEach(fold => fold.open = true)")
        page.wait_for_function(ALL_DRAWN, timeout=120_000)
        return page

    yield visit
    context.close()
    assert problems == []


def test_the_page_opens_with_the_verdict_and_shows_every_part(open_report, tmp_path):
    results = write_sweep(tmp_path)
    page, text = open_report(tmp_path), comparison(results)
    assert page.inner_text("h1") == text.headline
    assert page.locator(".arms .winner td").all_inner_texts() == text.rows[0][1:]
    assert "exact_match" in page.locator(".arms thead th").all_inner_texts()
    assert page.locator("#verdict li").all_inner_texts() == text.notes
    charts = {
        part: page.locator(f"#{part} .chart").count() for part in ("verdict", "costs", "rates", "curves")
    }
    assert charts == {"verdict": 2, "costs": 2, "rates": 1, "curves": 6}
    assert page.locator("#rates .scatterlayer .point").count() == 36
    first_answers = page.locator("#predictions tbody tr").first.locator(".passage").all_inner_texts()
    assert first_answers[2:] == [" I have no idea what", " card_arrival"]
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
    assert page.locator("#predictions .passage").all_inner_texts() == [markup] * 4
    assert markup in page.locator("#failures .passage").all_inner_texts()
    assert page.locator("#rates .legendtext").all_text_contents() == list(arms)
    assert [tick.strip() for tick in page.locator("#verdict .ytick").all_text_contents()] == list(arms) * 2
    page.locator("#rates .scatterlayer .point").first.hover(force=True)
    assert page.text_content("#rates .hovertext").startswith(f"{arms[0]}-00")
    command = shlex.split(page.inner_text(".command"))
    assert command == ["sweepwright", "train", str(folder), "--trial", results.best]


def test_a_thousand_trials_make_a_small_page_of_few_shapes(open_report, tmp_path):
    write_sweep(tmp_path, trials=334)
    page = open_report(tmp_path)
    assert page.locator("#trials tbody tr").count() == len(load_results(tmp_path).trials) > 1000
    assert page.locator(".scatterlayer .trace").count() < 70
    assert (tmp_path / "report.html").stat().st_size < 8e6
