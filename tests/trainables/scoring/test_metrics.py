import functools
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trainables.data.examples import Question
from trainables.errors import InputError
from trainables.scoring.metrics import TASK_METRICS
from trainables.scoring.scores import check_metric, grade
from trainables.scoring.spec import MetricSpec

ROW = {"context": "CREATE TABLE t (a INT); INSERT INTO t VALUES (1), (2);"}
QUESTION = Question([], "All of a?", "SELECT a FROM t", ROW)
# For the metrics that cannot score that reference.
QUESTIONS = dict.fromkeys(["json_match", "number_match"], Question([], "All of a?", "[12]", ROW))
ODD_ANSWERS = [
    "[" * 100_000,
    "9" * 5000,
    "1e" + "9" * 30,
    "1/0",
    "",
    "\0",
    "\ud800",
    "'",
    "```",
    "(" * 3000,
    "11 + " * 100 + "x 1",
    "{0} %s",
    "SELECT * FROM t" + " JOIN t" * 60,
]


def scored(name, prediction, reference):
    return grade(MetricSpec(name=name), [prediction], [Question([], "", reference, {})], Path()).values[0]


def own(folder, source, module="metrics"):
    folder.mkdir(exist_ok=True)
    (folder / f"{module}.py").write_text(source)
    return MetricSpec(function=f"{module}:grade", direction="max")


@pytest.mark.parametrize("name", TASK_METRICS)
class TestEveryMetric:
    def test_the_reference_scores_one_and_a_wrong_answer_less(self, name):
        question = QUESTIONS.get(name, QUESTION)
        answers = [f" {question.reference}\n", "SELECT 7"]
        right, wrong = grade(MetricSpec(name=name), answers, [question] * 2, Path()).values
        assert right == 1 > wrong >= 0
        assert check_metric(MetricSpec(name=name), [question], Path()) is None

    def test_an_odd_answer_gets_a_low_score(self, name):
        questions = [QUESTIONS.get(name, QUESTION)] * len(ODD_ANSWERS)
        scores = grade(MetricSpec(name=name), ODD_ANSWERS, questions, Path()).values
        assert all(0 <= value < 0.1 for value in scores)

    def test_the_row_alone_decides_whether_it_is_scored(self, name):
        answers = ["", "?!", "SELECT a FROM t"]
        scores = grade(MetricSpec(name=name), answers, [Question([], "", "?!", ROW)] * 3, Path()).values
        assert len({value is None for value in scores}) == 1

    def test_data_without_prompts_is_refused(self, name):
        with pytest.raises(InputError, match="no prompts"):
            check_metric(MetricSpec(name=name), [], Path())


@pytest.mark.parametrize(
    ("name", "prediction", "reference", "expected"),
    [
        ("exact_match", "refund\n", " refund", 1),
        ("exact_match", "Refund", "refund", 0),
        ("token_f1", "The cat, the cat!", "the cat sat", 2 * (2 / 4 * 2 / 3) / (2 / 4 + 2 / 3)),
        ("token_f1", "我爱猫", "我爱狗", 2 / 3),
        ("token_f1", "किताब", "कातिब", 0),
        ("token_f1", "c b a", "a b c", 1),
        ("token_f1", "2031-05-03", "2031-03-05", 0),
        ("token_f1", "on 3/5/2031.", "On 5/3/2031", 1 / 2),
        ("token_f1", "-5 degrees", "5 degrees", 1 / 2),
        ("token_f1", "COVID-19", "covid 19", 1),
        ("set_match", "returns,billing", "billing, returns", 1),
        ("set_match", "['b', 'a, c']", '["a, c", "b"]', 1),
        ("set_match", "billing", "billing; returns", 0),
        ("set_f1", "a|b|b|d", "a|b", 2 * (2 / 3 * 1) / (2 / 3 + 1)),
        ("set_f1", "[]", "[]", 1),
        ("sql_match", "SELECT `n` FROM [t] ORDER BY n", "SELECT n FROM t ORDER BY n", 1),
        ("sql_match", "SELECT n FROM t WHERE c = 'Peru'", 'SELECT n FROM t WHERE c = "Peru"', 1),
        ("sql_match", 'SELECT `n` FROM t WHERE c IN ("a", "b")', "SELECT n FROM t WHERE c IN ('a', 'b')", 1),
        ("sql_match", 'SELECT n FROM t WHERE c = "peru"', 'SELECT n FROM t WHERE c = "Peru"', 0),
        ("sql_match", "SELECT n FROM t WHERE c = Peru", 'SELECT n FROM t WHERE c = "Peru"', 0),
        ("sql_match", "SELECT n FROM t WHERE c = `Peru`", "SELECT n FROM t WHERE c = 'Peru'", 0),
        ("sql_match", "SELECT n FROM t WHERE a > b", 'SELECT n FROM t WHERE "a" > "b"', 1),
        ("sql_match", "SELECT 'n' FROM t", 'SELECT "n" FROM t', 0),
        ("sql_match", "SELECT n FROM t WHERE c = '`a`'", "SELECT n FROM t WHERE c = '[a]'", 0),
        ("rouge_l", "c b a", "a b c", 1 / 3),
        ("sql_match", 'select  "A" from T order by a asc; -- done', "SELECT a FROM t ORDER BY a", 1),
        ("sql_match", "Here:\n```sql\nSELECT `a` FROM t\n```\nDone.", "SELECT a FROM t", 1),
        ("sql_match", "SELECT a FROM t WHERE b != 1", "SELECT a FROM t WHERE b <> 1", 1),
        ("sql_match", "SELECT a FROM t WHERE b = 'x'", "SELECT a FROM t WHERE b = 'X'", 0),
        ("sql_match", "SELECT a FROM t ORDER BY a DESC", "SELECT a FROM t ORDER BY a", 0),
        ("sql_match", "refund", "refund", None),
        ("json_match", '{"b": [1.0, 2], "a": "\\u00e9"}', '{"a":"é","b":[1,2]}', 1),
        ("json_match", 'Here:\n```json\n{"a": null}\n```', '{"a": null}', 1),
        ("json_match", '{"a": "```1```"}', '{"a":"```1```"}', 1),
        ("json_match", '{"b": [2, 1]}', '{"b": [1, 2]}', 0),
        ("json_match", '{"a": true}', '{"a": 1}', 0),
        ("json_match", '{"a": "1"}', '{"a": 1}', 0),
        ("json_match", '{"a": 1, "b": 2}', '{"a": 1}', 0),
        ("json_match", '{"a": 1} and more', '{"a": 1}', 0),
        ("json_match", "12345678901234567890.1", "12345678901234567890.2", 0),
        ("json_match", "{'a': 1}", "{'a': 1}", None),
        ("number_match", "She has $1,234.50.", "2 * 617.25 = <<2*617.25=1234.5>>1234.5\n#### 1234.5", 1),
        ("number_match", "#### 18\n\nQuestion: 3 hens?\n#### 7", "#### 18", 1),
        ("number_match", "#### 1. Add the eggs\nThat makes 18", "#### 18", 1),
        ("number_match", "18, or rather 19", "#### 18", 0),
        ("number_match", r"$\boxed{\$1{,}000}$ in 2 days", "#### 1,000", 1),
        ("number_match", r"\boxed{-\frac{3}{4}}", "-.75", 1),
        ("number_match", "He lost: -$5", "#### \N{MINUS SIGN}5", 1),
        ("number_match", "#### $-5", "-5", 1),
        ("number_match", "5", "#### -5", 0),
        ("number_match", "pages 10-12", "9-12", 0),
        ("number_match", "1,2,3", "3", 0),
        ("number_match", "7,99", "3,99", 0),
        ("number_match", "Es kostet 1.203,5 €.", "1203,50", 1),
        ("number_match", "0,125", "1/8", 1),
        ("number_match", "9.9.1", "2.1.1", 0),
        ("number_match", "It is in 2.1.1.", "2.1.1", 1),
        ("number_match", "2031-05-03", "2031-03-05", 0),
        ("number_match", "1:30", "2:30", 0),
        ("number_match", "3 000", "8 000", 0),
        ("number_match", "2 1/2 cups", r"\boxed{2\frac{1}{2}}", 1),
        ("number_match", "0.0000001", "0.0000002", 0),
        ("number_match", "答案是-5", "-5", 1),
        ("number_match", r"\boxed{8\,000}", "8000", 1),
        ("number_match", r"\boxed{\textbf{18}} in 2 weeks", "18", 1),
        ("number_match", r"\boxed{90^\circ}", r"\boxed{90 \text{ degrees}}", 1),
        ("number_match", "So she makes 9 * 2 = **$18** a day.", "18", 1),
        ("number_match", "From $3 to $18.", "18", 1),
        ("number_match", "It is 20 cm^2.", "18 cm^2", 0),
        ("number_match", r"It is 18\text{ cm}^2.", "18", 1),
        ("number_match", "3 + 4", "7", 0),
        ("number_match", "3 + 4", "4", 0),
        ("number_match", r"\boxed{3\sqrt{5}}", r"\boxed{3\sqrt{2}}", 0),
        ("number_match", r"5\sqrt{2}", r"3\sqrt{2}", 0),
        ("number_match", r"So $x = \sqrt{18}$.", r"\boxed{3\sqrt{2}}", 1),
        ("number_match", "It is 3√2.", r"#### 3\sqrt{2}", 1),
        ("number_match", "2", r"2\pi", 0),
        ("number_match", "x^3 + 1", "x^2 + 1", 0),
        ("number_match", r"\boxed{1 + x^2}", "x^2 + 1", 1),
        ("number_match", "(5, 2)", "(1, 2)", 0),
        ("number_match", r"\boxed{\frac12}", "0.5", 1),
        ("number_match", r"\boxed{\frac{\sqrt{3}}{2}}", r"\boxed{\frac{\sqrt{2}}{2}}", 0),
        ("number_match", "It is...5", "5.00", 1),
        ("number_match", "2.5e-3", "0.0025", 1),
        ("number_match", "100", "1", 0),
        ("number_match", "none", "0", 0),
        ("number_match", "none", "none", None),
    ],
)
def test_scores_are_those_worked_out_by_hand(name, prediction, reference, expected):
    assert scored(name, prediction, reference) == pytest.approx(expected)


def test_a_formula_that_takes_forever_is_wrong_in_any_thread(monkeypatch):
    monkeypatch.setattr("trainables.scoring.metrics.number_match.SECONDS", 0.3)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(scored, "number_match", r"\boxed{9^{9^{9^{9^9}}}}", "1").result(30) == 0


@settings(derandomize=True, deadline=None, database=None)
@given(st.text("abcd", max_size=80), st.text("abcd", min_size=1, max_size=80))
def test_rouge_l_agrees_with_the_recursive_definition(first, second):
    @functools.cache
    def longest(i, j):
        if i == len(first) or j == len(second):
            return 0
        return (
            1 + longest(i + 1, j + 1) if first[i] == second[j] else max(longest(i + 1, j), longest(i, j + 1))
        )

    expected = 2 * longest(0, 0) / (len(first) + len(second))
    assert scored("rouge_l", " ".join(first), " ".join(second)) == pytest.approx(expected)


def test_an_own_function_gets_the_prediction_and_a_copy_of_the_row(tmp_path):
    (tmp_path / "beside_metrics.py").write_text("BONUS = 100")
    source = "from beside_metrics import BONUS\ndef grade(p, row): return BONUS + len(p) + row.pop('n')"
    metric, question = own(tmp_path, source), Question([], "", "yes", {"n": 10})
    assert check_metric(metric, [question], tmp_path) is None
    assert grade(metric, ["a", "abc"], [question] * 2, tmp_path).values == [111, 113]


def test_modules_of_one_name_are_kept_apart(tmp_path):
    for number in (1, 2):
        metric = own(
            tmp_path / str(number), f"import json\ngrade = lambda *_: json.loads('{number}')", "json"
        )
        assert grade(metric, [""], [QUESTION], tmp_path / str(number)).values == [number]


def test_an_own_function_may_come_from_the_environment(tmp_path):
    assert grade(MetricSpec(function="operator:ne", direction="max"), [""], [QUESTION], tmp_path).values == [
        1
    ]


@pytest.mark.parametrize(("direction", "worst"), [("max", -1), ("min", 7)])
def test_an_answer_that_breaks_an_own_function_gets_the_worst_score(tmp_path, caplog, direction, worst):
    metric = own(tmp_path, "def grade(prediction, row): return print('noise') or float(prediction or -1)")
    metric = metric.model_copy(update={"direction": direction})
    assert grade(metric, ["2", "two", "nan", "7"], [QUESTION] * 4, tmp_path) == ([2, worst, worst, 7], {1, 2})
    assert "2 of 4 predictions" in caplog.text


def test_an_own_function_that_hangs_is_ended_and_named(tmp_path, caplog):
    source = (
        "import re\ndef grade(prediction, row): return len(prediction) + bool(re.match('(a+)+$', prediction))"
    )
    metric, endless = own(tmp_path, source).model_copy(update={"time_limit": 0.5}), "a" * 60 + "b"
    assert grade(metric, [endless, "bb"], [QUESTION] * 2, tmp_path) == ([0, 2], {0})
    assert "metrics.py:2: metrics:grade hung" in caplog.text
    with pytest.raises(InputError, match=r"metrics:grade hung .* within 0.5 s"):
        grade(metric, [endless] * 1000, [QUESTION] * 1000, tmp_path)


def test_a_function_of_the_running_script_is_called_in_its_process(tmp_path, monkeypatch):
    monkeypatch.setattr("__main__.grade", lambda prediction, row: len(prediction), raising=False)
    assert grade(
        MetricSpec(function="__main__:grade", direction="max"), ["abc"], [QUESTION], tmp_path
    ).values == [3]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def grade(:", "does not import .SyntaxError"),
        ("def other(p, row): return 1", "does not import .AttributeError"),
        ("def grade(p, row): return row['label']", "KeyError.'label'.*has: context"),
        ("def grade(p, row): return 1 / len(p)", "prediction '' with ZeroDivisionError"),
        ("def grade(p, row): return '1'", "it returned '1'"),
        ("def grade(p, row): pass", "None for every row"),
    ],
)
def test_a_broken_own_function_is_refused_beforehand(tmp_path, source, message):
    with pytest.raises(InputError, match=message):
        check_metric(own(tmp_path, source), [QUESTION], tmp_path)
