"""What `run` does besides training: its metrics, the judge and the references, each with its plain way."""

import json
import sqlite3
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple

import math_verify
import openai
import sqlglot
from rouge_score.rouge_scorer import RougeScorer
from sentence_transformers import SentenceTransformer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import accuracy_score, f1_score
from sklearn.pipeline import make_pipeline, make_union
from sklearn.preprocessing import MultiLabelBinarizer
from sklearn.svm import LinearSVC

from benchmarks.wide.inputs import Inputs
from trainables.data.examples import Question
from trainables.references.embedding import EMBEDDING
from trainables.references.reference import Lesson, Query, Reference
from trainables.references.tfidf import TFIDF
from trainables.scoring.judge import Judge, Pair
from trainables.scoring.spec import MetricSpec
from trainables.training.task_scores import score_answers
from trainables.training.trial_files import Prediction, SplitScores

_REPLY_SECONDS = 0.05


class Feature(NamedTuple):
    size: str  # of the small input
    ours: Callable[[], object]
    plain: Callable[[], object]


def features(inputs: Inputs, out: Path) -> dict[str, Feature]:
    pairs, texts = inputs.queries(10 * inputs.scale).to_dict("records"), inputs.intents(300 * inputs.scale)
    judged = [Pair(row["sql_prompt"], row["sql"], row["sql"].lower()) for row in pairs]
    lesson = Lesson(texts["text"].tolist(), texts["category"].tolist(), has_labels=True)
    return _metrics(inputs) | {
        "judge": Feature("10 pairs", lambda: _judge().compare(judged), partial(_ask_in_turn, judged)),
        "tfidf": Feature("300 rows", partial(_fit_and_answer, TFIDF, lesson, out), partial(_tfidf, lesson)),
        "embedding": Feature(
            "300 rows", partial(_fit_and_answer, EMBEDDING, lesson, out), partial(_embedding, lesson)
        ),
    }


def _metrics(inputs: Inputs) -> dict[str, Feature]:
    """Every other answer is wrong: it is that of a row which is not scored, so no cache has seen it."""
    rows = inputs.queries(400 * inputs.scale).to_dict("records")
    rows, others = rows[::2], rows[1::2]
    tables = [row["sql_context"] for row in rows]

    def metric(name: str, reference_of: Callable[[dict], str], plain: Callable) -> tuple[str, Feature]:
        references = list(map(reference_of, rows))
        answers = [reference_of((others if n % 2 else rows)[n]) for n in range(len(rows))]
        asked = [Question([], "", reference, row) for reference, row in zip(references, rows, strict=True)]
        said = zip(references, answers, strict=True)
        scores = SplitScores(
            rows={}, predictions=[Prediction(prompt="", reference=r, prediction=a) for r, a in said]
        )
        ours = partial(score_answers, scores, "eval", MetricSpec(name=name), asked, Path())
        return name, Feature("200 rows", ours, partial(plain, references, answers))

    def each(score: Callable) -> Callable:
        return lambda *columns: list(map(score, *columns))

    def field(name: str) -> Callable[[dict], str]:
        return lambda row: row[name]

    def tags(row: dict) -> str:
        return f"{row['sql_complexity']}, {row['sql_task_type']}"

    def record(row: dict) -> str:
        return json.dumps({name: row[name] for name in ("domain", "sql_complexity", "sql_task_type")})

    def solution(row: dict) -> str:
        return f"{row['sql_prompt']} The answer is {row['id']}."

    return dict(
        [
            metric("exact_match", field("sql"), accuracy_score),
            metric("accuracy", field("domain"), accuracy_score),
            metric("macro_f1", field("domain"), partial(f1_score, average="macro")),
            metric("set_match", tags, lambda *columns: accuracy_score(*_sets(*columns))),
            metric("set_f1", tags, lambda *columns: f1_score(*_sets(*columns), average="samples")),
            metric("json_match", record, each(lambda *texts: json.loads(texts[0]) == json.loads(texts[1]))),
            metric(
                "number_match",
                solution,
                each(lambda *texts: math_verify.verify(*map(math_verify.parse, texts))),
            ),
            metric("token_f1", field("sql_explanation"), each(_token_f1)),
            metric("rouge_l", field("sql_explanation"), each(RougeScorer(["rougeL"]).score)),
            metric("sql_match", field("sql"), each(lambda *texts: _parsed(texts[0]) == _parsed(texts[1]))),
            metric("sql_execution", field("sql"), lambda *columns: list(map(_same_rows, tables, *columns))),
        ]
    )


def _sets(*columns: list[str]) -> list:
    lists = [[text.split(", ") for text in column] for column in columns]
    return list(map(MultiLabelBinarizer().fit(lists[0]).transform, lists))


def _token_f1(reference: str, answer: str) -> float:
    wanted, given = (Counter(text.lower().split()) for text in (reference, answer))
    return 2 * (wanted & given).total() / (wanted.total() + given.total())


def _parsed(query: str) -> object:
    with suppress(sqlglot.errors.SqlglotError):
        return sqlglot.parse(query)


def _same_rows(tables: str, *queries: str) -> bool:
    """Compare what the queries return and leave in the tables. What SQLite refuses is translated."""

    def run(database: sqlite3.Connection, script: str) -> Counter:
        found = Counter()
        for statement in filter(str.strip, script.split(";")):
            try:
                found.update(database.execute(statement))
            except sqlite3.Error:
                found.update(database.execute(sqlglot.transpile(statement, "postgres", "sqlite")[0]))
        return found

    def rows(query: str) -> object:
        with (
            closing(sqlite3.connect(":memory:")) as database,
            suppress(sqlite3.Error, sqlglot.errors.SqlglotError),
        ):
            run(database, tables)
            return run(database, query), sorted(database.iterdump())

    return rows(queries[0]) == rows(queries[1])


def _fit_and_answer(reference: Reference, lesson: Lesson, out: Path) -> None:
    out.mkdir()
    reference.fit(lesson, reference.default_model, Path(), out)
    reference.load(out)([Query(text, text) for text in lesson.texts[::3]])


def _tfidf(lesson: Lesson) -> None:
    words, characters = (
        TfidfVectorizer(ngram_range=(1, 2)),
        TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5)),
    )
    pipeline = make_pipeline(make_union(words, characters), LinearSVC())
    pipeline.fit(lesson.texts, lesson.answers).predict(lesson.texts[::3])


def _embedding(lesson: Lesson) -> None:
    encoder = SentenceTransformer(EMBEDDING.default_model, device="cpu")
    classifier = LogisticRegression(C=30, max_iter=1000).fit(encoder.encode(lesson.texts), lesson.answers)
    classifier.predict(encoder.encode(lesson.texts[::3]))


class _Ties(BaseHTTPRequestHandler):
    """A judge that takes its time, and can serve many calls at once."""

    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["Content-Length"]))
        time.sleep(_REPLY_SECONDS)
        message = {"role": "assistant", "content": '{"reason": "", "better": "tie"}'}
        body = json.dumps({"choices": [{"index": 0, "message": message, "finish_reason": "stop"}]}).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(body)


def _judge() -> Judge:
    server = ThreadingHTTPServer(("127.0.0.1", 0), _Ties)
    server.socket.listen(64)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return Judge(endpoint=f"http://127.0.0.1:{server.server_port}/v1", model="ties")


def _ask_in_turn(pairs: list[Pair]) -> None:
    client = openai.OpenAI(base_url=_judge().endpoint, api_key="none")
    for pair in pairs:
        for texts in (pair, pair[::-1]):
            client.chat.completions.create(model="ties", messages=[{"role": "user", "content": str(texts)}])
