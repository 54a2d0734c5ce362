import sqlite3
from contextlib import closing
from datetime import date, timedelta
from pathlib import Path

import pytest

from trainables.data.examples import Question
from trainables.errors import InputError
from trainables.scoring.scores import check_metric, grade
from trainables.scoring.spec import MetricSpec
from trainables.scoring.sql import isolation

METRIC = MetricSpec(name="sql_execution")
SALES = """CREATE TABLE sales (id INT, item TEXT, price REAL, day DATE);
INSERT INTO sales VALUES
(1, 'a;b', 0.1, '2021-03-04'), (2, 'c', 0.2, '2022-11-30'), (3, 'c', 0.3, '2022-12-25');"""
COUNTING = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n)"


def question(reference, context=SALES):
    return Question([], "", reference, {"sql_context": context})


def scored(prediction, reference, context=SALES):
    return grade(METRIC, [prediction], [question(reference, context)], Path()).values[0]


@pytest.mark.parametrize(
    ("prediction", "reference", "expected"),
    [
        ("SELECT id AS n FROM sales ORDER BY id DESC", "SELECT id FROM sales", 1),
        ("SELECT id FROM sales", "SELECT id FROM sales ORDER BY id DESC", 0),
        ("SELECT id FROM sales", "SELECT id FROM (SELECT id FROM sales ORDER BY id DESC LIMIT 9)", 1),
        ("SELECT id FROM sales ORDER BY -id", "SELECT id FROM sales WHERE item != 'order by'", 1),
        ("SELECT DISTINCT item FROM sales", "SELECT item FROM sales", 0),
        ("SELECT 0.6", "SELECT SUM(price) FROM sales", 1),
        ("SELECT 0.6001", "SELECT SUM(price) FROM sales", 0),
        ("SELECT 3.0", "SELECT COUNT(*) FROM sales", 1),
        ("DELETE FROM sales WHERE id > 1", "DELETE FROM sales WHERE item = 'c'", 1),
        ("DELETE FROM sales WHERE id < 3", "DELETE FROM sales WHERE item = 'c'", 0),
        ("SELECT id FROM sales; DROP TABLE sales", "SELECT id FROM sales", 0),
        ("CREATE VIEW v AS SELECT item FROM sales", "CREATE VIEW v AS SELECT id FROM sales", 0),
        ("ALTER TABLE sales ADD Tax INT", "ALTER TABLE sales ADD COLUMN tax INTEGER", 1),
        ("SELECT 3", "SELECT id FROM sales WHERE day > CURRENT_DATE - INTERVAL '2 weeks'", 1),
        ("SELECT 3", "SELECT id FROM sales WHERE day > DATE_SUB(CURDATE(), INTERVAL 1 MONTH)", 1),
        ("SELECT 3", "SELECT id FROM sales WHERE day > DATEADD(day, -10, GETDATE())", 1),
        ("SELECT 3", "SELECT id FROM sales WHERE day > date('now', '-1 month')", 1),
        ("SELECT 1", "SELECT id FROM sales WHERE YEAR(day) = 2021", 1),
        ("SELECT 3", "SELECT TOP 1 id FROM sales ORDER BY price DESC", 1),
        ("SELECT 26", "SELECT DATEDIFF('2022-12-26', day) FROM sales WHERE id = 2", 1),
        ("SELECT 1", "SELECT id / 2 FROM sales WHERE MONTH(day) = 12", 1),
        ("SELECT 0", "SELECT COUNT(*) FROM sales WHERE id > 9", None),
        ("SELECT NULL", "SELECT SUM(id) FROM sales WHERE id > 9", None),
        ("", "DELETE FROM sales WHERE id > 9", None),
        ("SELECT 1", "SELECT missing FROM sales", None),
        ("SELECT 1", "SELECT id FROM sales ORDER BY random() LIMIT 1", None),
    ],
)
def test_results_decide_the_score(prediction, reference, expected):
    assert scored(prediction, reference) == expected


def test_translated_dates_agree_with_pythons_calendar():
    days = [date(2020, 12, 20) + timedelta(5 * step) for step in range(90)]
    context = "CREATE TABLE t (d DATE); INSERT INTO t VALUES " + ", ".join(f"('{day}')" for day in days)
    translated = """SELECT EXTRACT(QUARTER FROM d), EXTRACT(WEEK FROM d), DATE_TRUNC('week', d),
        DATE_TRUNC('quarter', d), d + INTERVAL '3 days' FROM t"""
    rows = []
    for day in days:
        quarter, monday = (day.month - 1) // 3, day - timedelta(day.weekday())
        start = date(day.year, 3 * quarter + 1, 1)
        rows.append(
            f"({quarter + 1}, {day.isocalendar().week}, '{monday}', '{start}', '{day + timedelta(3)}')"
        )
    assert scored("VALUES " + ", ".join(rows), translated, context) == 1


def test_a_context_in_another_dialect_is_translated():
    context = """CREATE SCHEMA shop; CREATE TABLE shop.t (id INT AUTO_INCREMENT PRIMARY KEY, a TEXT);
        INSERT INTO shop.t (a) VALUES ('x'), ('y');"""
    assert scored("SELECT 2", "SELECT id FROM shop.t WHERE a ILIKE 'Y'", context) == 1


def test_sql_can_neither_read_nor_write_a_file(tmp_path):
    with closing(sqlite3.connect(tmp_path / "old.db")) as old:
        old.executescript("CREATE TABLE kept (a); INSERT INTO kept VALUES (1);")
    for statement in (
        f"ATTACH '{tmp_path}/old.db' AS old",
        f"ATTACH '{tmp_path}/new.db' AS new",
        f"VACUUM INTO '{tmp_path}/new.db'",
        "PRAGMA temp_store = FILE",
    ):
        assert scored(f"{statement}; SELECT 1", "SELECT 1") == 0
        assert scored("SELECT 1", "SELECT 1", f"{SALES} {statement}") is None
    assert [path.name for path in tmp_path.iterdir()] == ["old.db"]


@pytest.mark.parametrize(
    "runaway",
    [
        f"{COUNTING} SELECT COUNT(*) FROM n",
        f"{COUNTING} SELECT zeroblob(100000) FROM n",
        f"{COUNTING} SELECT i, hex(zeroblob(400000)) FROM n ORDER BY 2, -i",
    ],
)
def test_runaway_sql_meets_a_counted_limit_and_the_child_lives_on(runaway):
    child = isolation._CHILD.process()
    assert scored(runaway, "SELECT 1") == 0
    with pytest.raises(InputError, match="limits on time or memory"):
        check_metric(METRIC, [question(runaway)], Path())
    assert isolation._CHILD.process() is child


def test_a_call_that_no_counter_sees_is_ended_and_the_next_row_is_scored(monkeypatch):
    assert scored("SELECT 2 - 1", "SELECT 1") == 1
    slow = "SELECT hex(zeroblob(500000)) LIKE '%' || hex(zeroblob(20000)) || '1'"
    child = isolation._CHILD.process()
    with monkeypatch.context() as patch:
        patch.setattr(isolation, "SECONDS", 0.2)
        assert scored(slow, "SELECT 1") == 0
    assert child.poll() is not None
    assert scored("SELECT 2 - 1", "SELECT 1") == 1


def test_a_second_evaluation_asks_the_child_nothing(monkeypatch):
    questions = [question("SELECT 7"), question("SELECT no_such_column")]
    first = grade(METRIC, ["SELECT 3 + 4", "SELECT 1"], questions, Path())
    monkeypatch.setattr(isolation, "_CHILD", None)
    assert grade(METRIC, ["SELECT 3 + 4", "SELECT 1"], questions, Path()) == first
    assert first.values == [1, None]


def test_the_note_counts_the_rows_left_out():
    questions = [question("SELECT 1"), question("SELECT x"), question("SELECT y"), question("SELECT 1", None)]
    assert check_metric(METRIC, questions, Path()) == (
        "sql_execution scores 1 of 4 rows: it leaves out 2 where the reference does not run, "
        "1 where the context is empty."
    )


def test_the_schema_is_in_the_field_that_is_named():
    questions = [Question([], "", "SELECT id FROM sales", {"Schema": SALES})]
    assert check_metric(MetricSpec(name="sql_execution", context="schema"), questions, Path()) is None
    with pytest.raises(InputError, match="has only: Schema"):
        check_metric(METRIC, questions, Path())


def test_most_gretel_rows_are_scored_and_another_rows_answer_seldom_passes(public_data):
    import pyarrow.parquet

    rows = pyarrow.parquet.read_table(next(public_data.glob("gretel_sql/*.parquet"))).to_pylist()[:400]
    questions = [Question([], "", row["sql"], row) for row in rows]
    right = grade(METRIC, [f"```sql\n{row['sql']}\n```" for row in rows], questions, Path()).values
    wrong = grade(METRIC, [row["sql"] for row in rows[1:] + rows[:1]], questions, Path()).values
    assert set(right) == {1, None}
    assert right.count(1) > 0.6 * len(rows)
    assert wrong.count(1) == 0
