import csv
import json
import shutil

import numpy as np
import pytest
from sklearn.metrics import confusion_matrix, precision_recall_fscore_support

import sweeps
from sweeps.folder.results import read_results
from sweeps.report.commands import export_of
from sweeps.report.errors.section import errors_of
from sweeps.report.errors.views import Rival
from sweeps.report.write import write_files
from tests.sweeps.report.made_up_answers import intents, write_answers
from tests.tiny_sweep import tiny_sweep


def errors_in(folder):
    results = read_results(folder)
    return errors_of(results, folder, next(iter(results.arms)))


def views_of(arm):
    return {view: rows.tolist() for view, rows in arm.views.items()}


def test_each_kind_of_row_is_found_over_all_seeds(tmp_path):
    #          fixed, one bad seed, broken, mislabelled, the other arm errs, no label
    arms = {"one": ["aabbab", "abbbac", "aabba?"], "two": ["aaabbc"]}
    write_answers(tmp_path, "aaaaaa", arms, "baabab", labels="abc")
    errors = errors_in(tmp_path)
    assert views_of(errors.arms[0]) == {
        "wrong": [2, 3, 5, 1],
        "always": [2, 3, 5],
        "fixed": [0],
        "broke": [2],
        "no_label": [5],
        "disagree": [2, 4, 5],
        "suspect": [3],
        "all": [2, 3, 5, 1, 0, 4],
    }
    assert (errors.arms[0].mean_wrong, errors.arms[0].rivals) == (pytest.approx(10 / 3), [Rival("two", 1, 1)])
    said = errors.cards[1].arms[0][0]
    assert [(one.text, one.mark, one.details) for one in said] == [
        ("a", "right", "2 of 3 seeds"),
        ("b", "wrong", "1 of 3 seeds"),
    ]


def test_the_exported_trials_mistakes_are_told_from_those_of_its_other_seeds(tmp_path):
    results = write_answers(tmp_path, "aaaa", {"one": ["baaa", "accb", "baaa"]}, labels="abc")
    errors = errors_of(results, tmp_path, "one", exported="one-02")
    assert (views_of(errors.arms[0])["exported"], errors.exported.commonest) == ([1, 2, 3], ("a", "c", 2))
    assert [(one.text, one.is_exported) for one in errors.cards[1].arms[0][0]] == [("c", True), ("a", False)]


def test_a_suspect_needs_confidence_and_the_surest_errors_come_first(tmp_path):
    seed = [("b", 0.4), ("b", 0.8), ("b", 0.99), ("a", 0.99), ("b", 0.99)]
    write_answers(tmp_path, "aaaaa", {"one": [seed], "two": [[*seed[:4], ("a", 0.5)]]}, labels="ab")
    views = views_of(errors_in(tmp_path).arms[0])
    assert (views["wrong"], views["suspect"]) == ([2, 4, 1, 0], [2, 1])


@pytest.mark.parametrize(
    ("goal", "worst_first", "improved"),
    [(("rouge_l", "max"), [1, 0, 3], [3]), (("distance", "min"), [3, 0], [1, 0])],
)
def test_scores_by_degree_are_ordered_by_their_direction(tmp_path, goal, worst_first, improved):
    def score(_, answer):
        return {goal[0]: None if answer == "x" else int(answer) / 10}

    write_answers(tmp_path, "rrrr", {"one": ["41x9", "61x9"]}, "68x8", score=score, goal=goal)
    errors = errors_in(tmp_path)
    views = views_of(errors.arms[0])
    assert (views["wrong"], views["fixed"], views["all"][-1], errors.unscored) == (
        worst_first,
        improved,
        2,
        1,
    )
    assert "All rows, worst first" in write_files(tmp_path).read_text()


def test_where_less_is_better_a_one_is_wrong(tmp_path):
    write_answers(
        tmp_path, "rr", {"one": ["01"]}, score=lambda _, text: {"rude": int(text)}, goal=("rude", "min")
    )
    assert views_of(errors_in(tmp_path).arms[0])["wrong"] == [1]


def test_each_json_field_is_scored_on_the_rows_that_have_it(tmp_path):
    def score(reference, answer):
        day = float(answer[1] == "y") if reference == "with day" else None
        return {
            "json_match": float(answer == "yy"),
            "json_match.who": float(answer[0] == "y"),
            "json_match.day": day,
        }

    arms, goal = {"one": [["yn", "ny"], ["yy", "yy"]]}, ("json_match", "max")
    write_answers(tmp_path, ["with day", "without"], arms, ["nn", "yn"], score=score, goal=goal)
    errors = errors_in(tmp_path)
    assert [tuple(vars(field).values()) for field in errors.arms[0].fields] == [
        ("day", 1, 0, 0.5),
        ("who", 2, 0.5, 0.75),
    ]
    assert errors.cards[0].arms[0][0][0].details == "1 of 2 seeds · wrong: day"
    assert "Fields that one gets right" in write_files(tmp_path).read_text()


def test_the_matrix_and_each_labels_scores_are_scikit_learns(tmp_path):
    references, given = intents(tmp_path, rows=300)
    errors = errors_in(tmp_path)
    found, labels, seeds = errors.arms[1].confusion, errors.labels, given["prompted"]
    matrix = np.zeros((78, 78), int)
    for wanted, said, count in found.cells:
        matrix[wanted, said] = count
    assert (
        matrix[:77, :77] == sum(confusion_matrix(references, seed, labels=labels) for seed in seeds)
    ).all()
    assert (
        matrix[:, 77].sum()
        == sum(count for _, count in found.invented)
        == (~np.isin(seeds, labels)).sum()
        > 0
    )
    theirs = [
        precision_recall_fscore_support(references, seed, labels=labels, zero_division=0) for seed in seeds
    ]
    ours = sorted((s.number, s.precision, s.recall, s.f1, s.rows) for s in found.scores)
    np.testing.assert_allclose(np.array(ours)[:, 1:], np.mean(theirs, 0).T)


def test_ten_thousand_long_rows_make_a_small_page_that_counts_them_all(tmp_path):
    references, given = intents(tmp_path, rows=10_000, words=120)
    page = write_files(tmp_path).read_text().partition("</main>")[0]
    assert len(page) < 2e6
    assert f"this page holds {page.count('<article'):,} of the 10,000 rows" in page
    arms = json.loads(page.partition('class="views">')[2].partition("</script>")[0])["arms"]
    for arm, seeds in zip(arms, given.values(), strict=True):
        assert arm["views"]["wrong"]["count"] == (seeds != references).any(0).sum()
        assert all(len(view["rows"]) >= min(10, view["count"]) for view in arm["views"].values())


def test_every_prediction_has_its_own_rows_columns_in_the_csv(tiny_model, tmp_path):
    tickets = {
        f"{n:03d}": {
            "text": f"café {n}" + " zebra" * 60 * (n % 5 == 0),  # too long, so dropped
            "category": "" if n % 7 == 0 else ("refund", "shipping")[n % 2],
            "Prediction": f"theirs {n}",
            "data.prediction": -n,
            "=note": "=1+1 <b>",
        }
        for n in range(60)
    }
    (tmp_path / "rows.jsonl").write_text("\n".join(json.dumps({"id": n} | row) for n, row in tickets.items()))
    sweep, out = (
        tiny_sweep(tiny_model(), steps=1, max_length=64) | {"metrics": ["accuracy"]},
        tmp_path / "run",
    )
    sweep["data"] |= {"train": str(tmp_path / "rows.jsonl"), "eval": 0.2, "test": 0.4, "limit": {"test": 15}}
    sweep["data"]["show"] = ["id", "=note"]
    results = sweeps.train(sweep, out=out, quiet=True)
    page = sweeps.write_report(out).read_text()
    with (out / "predictions.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))

    stored = [
        answer["prediction"]
        for split in ("test", "eval")
        for place in (results.trials[0].folder, "untrained/1")
        for answer in json.loads((out / place / f"scores-{split}.json").read_text())["predictions"]
    ]
    assert [row["prediction"].lstrip("'") for row in rows] == [text.lstrip("'") for text in stored]
    assert 5 < sum((row["split"], row["trial"]) == ("test", "one-01") for row in rows) < 15
    for row in rows:
        ticket = tickets[row["id"]]
        assert (row["prompt"], row["reference"]) == (
            f"Request: {ticket['text']}\nIntent:",
            f" {ticket['category']}",
        )
        assert (row["data.data.Prediction"], row["data.prediction"]) == (
            ticket["Prediction"],
            str(-int(row["id"])),
        )
        assert row["'=note"] == "'=1+1 <b>"
    assert f"id: {rows[0]['id']}" in page
    assert "=1+1 &lt;b&gt;" in page

    sweeps.export(out, tmp_path / "exported")
    written = sum(file.stat().st_size for file in (tmp_path / "exported").glob("*.safetensors")) / 2**20
    assert export_of(results, out).mebibytes == pytest.approx(written, rel=0.02)

    shutil.rmtree(out / "tokens")
    assert "Your own columns are missing" in sweeps.write_report(out).read_text()
