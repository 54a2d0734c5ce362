"""The report in a real browser, offline."""

import io
import re
import shlex
import shutil
from itertools import pairwise

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from sweeps.folder.results import ArmVerdict, Interval, Verdict
from sweeps.folder.storage import load_results
from sweeps.report.write import write_files
from sweeps.summary.comparison import comparison
from sweeps.verdict.conclude import conclude
from tests.sweeps.report.made_up_answers import intents, write_answers
from tests.sweeps.report.made_up_sweep import write_sweep
from tests.sweeps.verdict.synthetic import add_trial, sweep

ALL_DRAWN = "() => [...document.querySelectorAll('.chart')].every(chart => chart.querySelector('.trace'))"
PHONE = {"viewport": {"width": 390, "height": 800}, "has_touch": True, "is_mobile": True}
DESKTOP = {"viewport": {"width": 1280, "height": 800}}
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
        page.evaluate("folderNamed")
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
    assert page.locator(".arms .winner td").all_text_contents() == text.rows[0][1:6]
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
    failed = page.locator("#failures .card").last
    assert (failed.locator(".passage").inner_text(), failed.locator(".chip").count()) == ("Out of memory.", 1)
    finalists = page.locator("#trials td:has(.finalist)").all_inner_texts()
    assert [cell.split()[0] for cell in finalists] == [arm.finalist for arm in results.arms.values()]
    assert page.locator("#trials .card").evaluate("card => card.scrollHeight == card.clientHeight")

    page.set_viewport_size({"width": 390, "height": 800})
    page.wait_for_function("() => document.documentElement.scrollWidth <= 390")


def test_markup_in_names_predictions_and_errors_stays_text(open_report, tmp_path):
    markup = "</script><script>window.ran=1</script><img src=x onerror='window.ran=1'><!-- {{ 7*7 }} &amp;"
    arms = ('<a href="#x">y</a>', "<b>&amp;%{x}", '"><img src=x>')
    folder = tmp_path / "it's $HOME"
    results = write_sweep(folder, arms, rows=[(markup, markup, markup)], error=markup)
    results.name, results.trial(results.best).model_dir = f"</title>{markup}", "model"
    results.save(folder)
    page = open_report(folder, permissions=["clipboard-read", "clipboard-write"])
    assert page.evaluate("window.ran") is None
    assert page.locator("main img, main a").count() == 0
    assert page.title() == f"{results.name} · Sweepwright"
    assert page.locator("#predictions .passage").all_inner_texts() == [markup] * 6
    assert markup in page.locator("#failures .passage").all_inner_texts()
    assert page.locator("#rates .legendtext").all_text_contents() == list(arms)
    assert [tick.strip() for tick in page.locator("#verdict .ytick").all_text_contents()] == list(arms) * 2
    page.locator("#rates .scatterlayer .point").first.hover(force=True)
    assert page.text_content("#rates .hovertext").startswith(f"{arms[0]}-00")
    for section, name, options in (
        ("#export", "export", ["--to", "exported-model"]),
        ("#repeat", "train", []),
    ):
        page.click(f"{section} .copy")
        expect(page.locator(f"{section} .copy")).to_have_text("Copied")
        copied = shlex.split(page.evaluate("navigator.clipboard.readText()"))
        assert copied == ["sweepwright", name, str(folder), "--trial", results.best, *options]
    assert page.locator(".fill-in").count() == 0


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
    for column in ("time", "memory", "training time", "training memory"):
        cells = page.locator(f"[data-column='{column}']").all_inner_texts()
        assert len({cell.split()[1] for cell in cells if cell != "-"}) == 1
    if device is DESKTOP:  # and on A4, less its margins
        page.emulate_media(media="print")
        page.set_viewport_size({"width": 718, "height": 1000})
        assert (page.evaluate(CUT_OFF), page.evaluate("document.documentElement.scrollWidth")) == ([], 718)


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


def test_a_mailed_report_has_a_plain_placeholder_and_names_one_arm_of_a_tie(open_report, awkward, tmp_path):
    moved = tmp_path / "moved 100% é"
    moved.mkdir()
    shutil.copy(awkward / "report.html", moved)
    assert str(awkward) not in (moved / "report.html").read_text()
    page, cheapest = open_report(moved, write=False), f"{LONG}8"
    assert cheapest in page.inner_text("h1").rpartition(". ")[2]
    assert [badge for badge in page.locator(".arms .badge").all_inner_texts() if badge != "equivalent"] == [
        "recommended"
    ]
    commands = [shlex.split(text) for text in page.locator(".command").all_inner_texts()]
    assert [command[1:4] for command in commands] == [
        [to, "SWEEP_FOLDER", "--trial"] for to in ("export", "train")
    ]
    assert page.inner_text("#export .fill-in").startswith("Replace SWEEP_FOLDER")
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

    exported = load_results(tmp_path).best
    wrong = np.flatnonzero(given["lora"][int(exported[-2:]) - 1] != references).tolist()
    assert f"The exported model, {exported}, gets {len(wrong)} of 231 test rows wrong" in page.inner_text(
        ".finding"
    )
    assert sorted(listed()) == wrong
    assert page.locator(".rows article:visible .exported.wrong").count() == len(wrong)

    page.select_option("[name=view]", "wrong")
    misses = (given["lora"] != references).sum(0)
    assert misses[listed()].tolist() == sorted(misses[misses > 0], reverse=True)
    page.select_option("[name=view]", "all")
    page.fill("[name=text]", 'says "TICKET  17 says"')
    assert listed() == [17]
    page.fill("[name=text]", "170 says TICKET")
    assert sorted(listed()) == [169, 170]  # the first is shown as row 170
    page.fill("[name=text]", "")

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


def test_an_empty_cell_reads_as_empty_and_back_keeps_the_filter_true_to_the_rows(open_report, tmp_path):
    write_answers(tmp_path, "aabbcc", {"one": ["aabbca"], "two": ["bbbbcc"]}, labels="abc")
    page = open_report(tmp_path, **DESKTOP)
    for has_names in (True, False):
        page.set_checked("[name=zoom]", has_names)
        page.locator(".matrix").scroll_into_view_if_needed()
        box = page.locator(".matrix .hit[data-wanted='0']").bounding_box()
        page.mouse.click(box["x"] + box["width"] + 2, box["y"] + box["height"] / 2)
        assert page.inner_text(".picked").strip() == "a → b: 0 of 2 answers."

    page.select_option("[name=arm]", label="two")
    page.goto("about:blank")
    page.go_back()
    arm = page.locator("[name=arm] :checked").text_content()
    rows = page.locator(".rows article:visible").evaluate_all(ROWS)
    assert (arm, rows) in (("one", ["5"]), ("two", ["0", "1"]))


def test_a_graded_metric_lists_the_exported_models_worst_rows_first(open_report, tmp_path):
    def score(_, answer):
        return {"rouge_l": int(answer) / 4}

    arms = {"one": ["3414", "4424"]}
    results = write_answers(tmp_path, "rrrr", arms, "1234", score=score, goal=("rouge_l", "max"))
    results.model_copy(update={"best": "one-01"}).save(tmp_path)
    page = open_report(tmp_path, **DESKTOP)
    assert "one-01, falls short of the best rouge_l, 1, on 2 of 4 test rows" in page.inner_text(".finding")
    assert page.locator(".rows article:visible").evaluate_all(ROWS) == ["2", "0"]
    assert "rouge_l 0.25" in page.locator(".rows article:visible .exported").first.inner_text()
    page.click(".counts [data-view=broke]")
    assert page.inner_text(".matches") == "Worsened: 1 row."
    assert page.locator(".matrix").count() == 0


@pytest.fixture(scope="module")
def equivalent(tmp_path_factory):
    """Two equivalent arms and a worse one, each judged by its finalist alone."""
    folder, results, arms = tmp_path_factory.mktemp("equivalent"), sweep(), {}
    for arm, loss, chance, lr in (
        ("full", 1.0, 0.6, 1e-4),
        ("lora", 1.002, 0.398, 1e-3),
        ("far", 2, 0.002, 1e-2),
    ):
        finalist = add_trial(results, arm, {"eval_loss": loss}, {"lr": lr}, model_dir="model")
        results.arms[arm].finalist = finalist.id
        gap = Interval(mean=loss - 1, low=loss - 1.005, high=loss - 0.995)
        arms[arm] = ArmVerdict(
            mean=loss, low=loss - 0.1, high=loss + 0.1, n=1, behind_leader=gap, chance_best=chance
        )
    results.has_verdict = True
    for arm, lr in (("full", 1e-4), ("far", 1e-3)):  # beneath the stars, of the same arm and of a later one
        add_trial(results, arm, {"eval_loss": 1.003}, {"lr": lr})
    alike = {"tied": ["full", "lora"], "equivalent": ["full", "lora"], "leader": "full", "choice": "lora"}
    results.verdict = Verdict(
        metric="eval_loss", direction="min", split="eval", winner=None, arms=arms, **alike
    )
    results.best = "lora-00"
    results.save(folder)
    write_files(folder)
    return folder


def test_the_first_screen_has_the_command_the_chances_and_the_equivalent_arms(open_report, equivalent):
    page = open_report(equivalent, write=False, **DESKTOP)
    assert page.locator(".arms tbody th").all_inner_texts() == [
        "full equivalent",
        "lora recommended equivalent",
        "far",
    ]
    assert page.locator("[data-column='chance best']").all_inner_texts() == ["60%", "40%", "<1%"]
    assert "--trial lora-00" in page.inner_text("#export .command")
    for part in ("#export .copy", ".arms"):
        expect(page.locator(part)).to_be_in_viewport(ratio=1)

    page.locator("#rates .chart").scroll_into_view_if_needed()
    for star, trial in zip(page.locator("#rates .point").all()[-3:-1], ("full-00", "lora-00"), strict=True):
        star.hover(force=True)
        expect(page.locator("#rates .hovertext")).to_contain_text(trial)


def test_a_served_report_copies_its_placeholder_without_the_clipboard_api(browser, equivalent):
    with browser.new_page(offline=True) as page:
        page.route("**/*", lambda route: route.fulfill(path=equivalent / "report.html"))
        page.goto("http://mlflow.test/report.html")
        page.evaluate("addEventListener('copy', () => (window.copied = `${getSelection()}`))")
        page.click("#export .copy")
        expect(page.locator("#export .copy")).to_have_text("Copied")
        assert (
            page.evaluate("copied").strip()
            == "sweepwright export SWEEP_FOLDER --trial lora-00 --to exported-model"
        )
        assert page.is_visible("#export .fill-in")


def test_a_thousand_trials_make_a_small_page_of_few_shapes(open_report, tmp_path):
    write_sweep(tmp_path, trials=334)
    page = open_report(tmp_path)
    assert page.locator("#trials tbody tr").count() == len(load_results(tmp_path).trials) > 1000
    assert page.locator(".scatterlayer .trace").count() < 70
    assert (tmp_path / "report.html").stat().st_size < 8e6
