"""`init FILE` and `run FILE` for a data file."""

import csv
import json
import random
import re
import shlex
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml
from typer.testing import CliRunner

import sweeps
from sweeps.commands.cli import app
from sweeps.config.sweep_file import read_sweep
from sweeps.drafting.sources import read_or_draft
from sweeps.preflight.suited import kind_of
from sweeps.resources.placement import Machine
from tests.tiny import save_tiny_model
from trainables.data.readers.sources import read_rows
from trainables.data.templates import fields_of
from trainables.errors import InputError
from trainables.hardware.gpus import Gpu

ROWS = 60
_chance = random.Random(0)
_WORDS = ["where", "is", "my", "parcel", "card", "money", "order", "please", "help"]
KINDS = {
    "prose": lambda n: " ".join(_chance.choices(_WORDS, k=8)),
    "label": lambda n: ("refund", "shipping", "account")[n % 3],
    "level": lambda n: ("low", "high")[n % 2],
    "count": lambda n: str(n + 1),
    "code": lambda n: f"T-{1000 + 7 * n % 61}",
    "date": lambda n: f"2024-01-{n % 28 + 1:02d} 10:{n:02d}",
    "number": lambda n: str(n * 37 % 101),
    "same": lambda n: "web",
    "digit": lambda n: str(n % 3),
    "verdict": lambda n: f"Sent to {KINDS['label'](n)} on day {n}",
    "aliases": lambda n: [f"Item {n}", f"Thing {n}"],
    "chat": lambda n: [{"role": role, "content": KINDS["prose"](n)} for role in ("user", "assistant")],
}


def table(**kinds):
    return [{name: KINDS[kind](n) for name, kind in kinds.items()} for n in range(ROWS)]


def write_csv(path, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return path


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def drafted(rows, *flags):
    """The sweep that `init` writes for `rows`, given flags as they are typed."""
    Path("t.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    Path("sweep.yaml").unlink(missing_ok=True)
    said = CliRunner().invoke(app, ["init", "t.jsonl", *flags], catch_exceptions=False)
    assert said.exit_code == 0
    return yaml.safe_load(Path("sweep.yaml").read_text())


def seen(sweep):
    return fields_of(sweep["data"].get("prompt", "")), *fields_of(sweep["data"].get("completion", ""))


@pytest.mark.parametrize(
    ("kinds", "inputs", "answer"),
    [
        ({"id": "count", "text": "prose", "category": "label"}, ["text"], "category"),
        ({"team": "label", "ref": "code", "what they wrote": "prose"}, ["what they wrote"], "team"),
        ({"n": "count", "a": "prose", "customerId": "digit", "b": "label"}, ["a"], "b"),
        (
            {"subject": "prose", "body": "prose", "sent": "date", "queue": "label"},
            ["subject", "body"],
            "queue",
        ),
        ({"problem": "prose", "total": "number", "source": "same"}, ["problem"], "total"),
        ({"id": "count", "story": "prose", "created": "date"}, [], "story"),
        ({"text": "prose", "label": "digit", "label_text": "label"}, ["text"], "label_text"),
        ({"text": "prose", "intent": "label", "intent_id": "digit"}, ["text"], "intent"),
        ({"text": "prose", "label_id": "digit"}, ["text"], "label_id"),
    ],
)
def test_the_columns_are_told_by_their_names_and_values(kinds, inputs, answer):
    assert seen(drafted(table(**kinds))) == (inputs, answer)


@pytest.mark.parametrize(
    ("kinds", "message"),
    [
        (
            {"text": "prose", "category": "label", "priority": "level"},
            "the answer, among text, category, pri",
        ),
        ({"english": "prose", "french": "prose"}, "the answer, among english, french"),
        ({"text": "prose", "agent_note": "prose", "label": "label"}, "should see agent_note as well as text"),
        ({"ticket": "prose", "priority": "level", "label": "label"}, "should see priority as well"),
        ({"text": "prose", "comment": "verdict", "label": "label"}, "comment may give the answer away"),
        ({"text": "prose", "title": "digit", "label": "label"}, "title may give the answer away"),
        ({"question": "prose", "A": "prose", "B": "prose", "answer": "level"}, "should see A, B as well"),
        ({"question": "prose", "passage": "digit", "answer": "label"}, "should see passage as well"),
        ({"instruction": "prose", "output": "prose", "schema": "prose"}, "should see schema as well"),
        ({"messages": "chat", "documents": "prose"}, "has no place for documents"),
        ({"prompt": "prose", "chosen": "prose", "rejected": "prose", "rules": "prose"}, "no place for rules"),
        ({"text": "prose", "tokens": "number"}, "To train on text alone"),
        ({"text": "prose", "order": "code"}, "the answer, among text, order"),
        ({"question": "prose", "answer": "aliases"}, "--answer answer.0"),
    ],
)
def test_a_column_without_a_role_is_asked_about_and_each_offered_reply_works(kinds, message):
    rows = table(**kinds)
    with pytest.raises(InputError, match=message) as asked:
        drafted(rows)
    replies = re.findall(r": (--.*)", str(asked.value))
    assert replies
    for flags in map(shlex.split, replies):
        inputs = [name for flag, name in pairwise(flags) if flag == "--input"]
        assert seen(drafted(rows, *flags))[0] == inputs or not inputs


def test_a_copy_of_what_is_read_needs_no_question():
    rows = table(instruction="prose", output="prose", id="count")
    drafted([row | {"text": "### {instruction}\n### {output}".format(**row)} for row in rows])
    assert "'id' (an id); 'text' (a copy of what is used)" in Path("sweep.yaml").read_text()


def test_run_takes_the_replies_that_init_asks_for(tiny_model):
    data = write_csv(Path("t.csv"), table(text="prose", priority="level", source="prose", label="label"))
    file = read_or_draft(data, {"model": tiny_model().path, "ignore": ["priority", "source"]})
    assert fields_of(file.sweep.data.prompt) == ["text"]


def test_squad_trains_on_the_text_of_its_answers(tiny_model):
    rows = [
        {
            "context": f"It is in box {n}.",
            "question": f"Where is item {n}?",
            "answers": {"text": [f"box {n}"] if n else [], "answer_start": [9] if n else []},
        }
        for n in range(ROWS)
    ]
    with pytest.raises(InputError, match=r"--input context --input question --answer answers\.text\.0"):
        drafted(rows)
    drafted(rows, "--answer", "answers.text.0", "--model", str(tiny_model().path))
    shown = sweeps.data("sweep.yaml", rows=1)["splits"]["train"]["examples"][0]
    assert re.search(r"item (\d+)\?\nanswers: box \1<", tiny_model().tokenizer().decode(shown["ids"]))
    with pytest.raises(InputError, match='there is no "txt"'):
        drafted(rows, "--answer", "answers.txt")


def test_a_table_without_a_header_is_refused():
    with pytest.raises(InputError, match="no header"):
        drafted(table(**{"where is my card": "prose", "refund": "label"}))
    Path("t.txt").write_text("".join(f"{row['a']}\t{row['b']}\n" for row in table(a="label", b="prose")))
    with pytest.raises(InputError, match="no header"):
        sweeps.init("t.txt")
    assert sweeps.init("t.txt", ["data.completion={text}"], quiet=True)


@pytest.mark.parametrize(
    ("text", "first"),
    [
        ('Frage\tAntwort\r\nWo?\t"Hier,\nja"\r\nWer?\tIch\r\n', {"Frage": "Wo?", "Antwort": "Hier,\nja"}),
        ("\tCall me\r\n\tSome years ago\r\n", {"text": "\tCall me"}),
        ("ticket;team\r\nToo late;post\r\n", {"ticket": "Too late", "team": "post"}),
        ("Well, yes\r\nOh, no\r\n", {"text": "Well, yes"}),
    ],
)
def test_excels_unicode_text_is_a_table_and_prose_is_not(text, first):
    Path("t.txt").write_bytes(text.encode("utf-16"))
    assert next(read_rows("t.txt", Path()))[1] == first


def test_init_writes_no_sweep_that_cannot_read_its_rows():
    with pytest.raises(InputError, match=r'(?s)t\.jsonl:61: no field "output".*No sweep was written'):
        drafted([*table(instruction="prose", output="prose"), {"instruction": "Hello"}])
    config = {"base_model": "a/b", "learning_rate": 0.1, "datasets": [{"path": "t.jsonl", "type": "alpaca"}]}
    Path("theirs.yml").write_text(yaml.safe_dump(config))
    with pytest.raises(InputError, match=r"t\.jsonl:61"):
        sweeps.init("theirs.yml")
    assert not Path("sweep.yaml").exists()


@pytest.mark.parametrize(
    "answer",
    [
        lambda n: f"{n // 12}.{n % 12}",
        lambda n: f"{_WORDS[n % 9]} to {_WORDS[n // 9]}",
        lambda n: chr(0x1F600 + n),
    ],
    ids=["1.1 and 1.10", "a to b and b to a", "no words"],
)
def test_a_metric_that_fails_on_the_users_answers_does_not_rank(answer):
    rows = [{"question": KINDS["prose"](n), "answer": answer(n)} for n in range(ROWS)]
    assert drafted(rows)["search"]["objective"] == "exact_match"


def test_thousands_of_labels_are_labels_and_too_many_to_restrict():
    kind = kind_of([f"shelf {n % 2000}" for n in range(4000)])
    assert (kind.metrics[0], kind.labels) == ("accuracy", ())


@pytest.mark.parametrize(
    ("answer", "metric"),
    [
        (lambda n: str(n % 2), "accuracy"),
        (lambda n: json.dumps({"total": n}), "json_match"),
        (lambda n: f"{n * 1000.5:,}", "number_match"),
        (lambda n: f"SELECT a{n}\nFROM t;", "sql_match"),
        (lambda n: f"{n},99", "number_match"),
        (lambda n: f"We take the two broken cups from all {n + 2} of the cups.\n#### {n}", "number_match"),
        (lambda n: [f"{n}", rf"\frac{{{n}}}{{7}}", rf"{n}\sqrt{{2}}"][n % 3], "number_match"),
        (lambda n: f"2.{n}.1", "exact_match"),
        (lambda n: f"2031-{n % 12 + 1:02}-{n // 12 + 1:02}", "exact_match"),
        (lambda n: ["a", "a, b", "b, a", "c", "c, b", "b"][n % 6], "set_f1"),
        (lambda n: json.dumps([["a"], ["a", "b"], ["b"], []][n % 4]), "set_f1"),
        (lambda n: ["Arts, crafts", "Food", "Home, garden"][n % 3], "accuracy"),
        (lambda n: f"Person {n}", "token_f1"),
        (lambda n: f"Select reply {n} from the many that we have written for such a case.", "rouge_l"),
    ],
)
def test_the_metrics_suit_the_answers(answer, metric):
    assert kind_of([answer(n) for n in range(ROWS)]).metrics[0] == metric


def test_labels_that_look_like_one_are_named():
    assert kind_of(["refund", "account"] * 9 + ["Refund."]).alike_labels == ["Refund.", "refund"]


@pytest.mark.parametrize("has_template", [False, True])
def test_awkward_column_names_stay_text(tmp_path, has_template):
    model = (source := save_tiny_model(tmp_path / "model", "llama")).path
    if has_template:
        turns = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|end|>{% endfor %}"
        (model / "chat_template.jinja").write_text(turns + "{{ 'assistant: ' * add_generation_prompt }}")
    inputs, answer = ['Say "hi": #1 {x}', "a\\n\n- b\u2028é"], "*label} & no"
    rows = table(**{inputs[0]: "prose", inputs[1]: "prose", answer: "label"})
    data = write_csv(tmp_path / "2024: #no.csv", rows)
    (written,) = sweeps.init(data, model=model, inputs=inputs, answer=answer, to="sub", quiet=True)
    assert yaml.safe_load(written.read_text())["name"] == "2024: #no"
    shown = sweeps.data(written, rows=1)["splits"]["train"]["examples"][0]
    text = source.tokenizer().decode(shown["ids"])
    (row,) = [row for row in rows if row[inputs[0]] in text]
    assert all(f"{name}: {row[name]}" in text for name in inputs)
    assert answer in text
    assert text.endswith(f": {row[answer]}<|end|>")
    assert text.startswith("system: ") == has_template


def test_init_writes_the_sweep_that_run_takes_and_overwrites_nothing(tiny_model, tmp_path, capsys):
    model, data = (
        tiny_model().path,
        write_csv(tmp_path / "t.csv", table(id="count", text="prose", team="label")),
    )
    (written,) = sweeps.init("t.csv", ["search.trials=3"], model=model, to="mine")
    assert "The input is 'text', and the answer is 'team'." in capsys.readouterr().out
    sweep = read_sweep(written).sweep
    direct = read_or_draft(data, {"model": model, "search.trials": 3}).sweep
    assert sweep.data.train == "../t.csv"
    assert sweep.model_dump(exclude={"data": {"train"}}) == direct.model_dump(exclude={"data": {"train"}})
    assert (sweep.search.objective, sweep.labels) == (("accuracy",), "auto")
    splits = sweeps.data(written)["splits"]
    assert [split["rows"] for split in splits.values()] == [24, 12, 24]
    longest = max(split["lengths"]["max"] for split in splits.values())
    assert longest <= sweep.train["max_length"] < longest + 80

    assert sweeps.init("t.csv", ["search.trials=3"], model=model, to="mine") == [written]
    before = written.read_text()
    with pytest.raises(InputError, match="already exists"):
        sweeps.init("t.csv", model=model, to="mine")
    assert written.read_text() == before
    with pytest.raises(InputError, match="Name the model"):
        sweeps.run("t.csv")


@pytest.mark.parametrize(
    ("gibibytes", "arms"),
    [(12, ["qlora"]), (24, ["prompted", "lora", "qlora"]), (180, ["prompted", "lora", "qlora", "full"])],
)
def test_the_arms_are_those_that_fit_an_8b_model_on_the_card(tmp_path, monkeypatch, gibibytes, arms):
    model = save_tiny_model(tmp_path / "model", "llama").path
    shape = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "vocab_size": 128256}
    shape |= {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
    (model / "config.json").write_text(json.dumps(json.loads((model / "config.json").read_text()) | shape))
    card = Gpu(name="card", memory_mb=1024 * gibibytes, precision="bf16")
    monkeypatch.setattr(Machine, "here", lambda: Machine(["cuda", "cpu"], 8, 1, 2e5, lambda: card))
    data = write_csv(tmp_path / "t.csv", table(text="prose", team="label"))
    begun = SimpleNamespace(sweep=read_or_draft(data, {"model": model}).sweep, dropped={})
    assert list(begun.sweep.arms) == arms
    pairs = write_csv(tmp_path / "p.csv", table(prompt="prose", chosen="label", rejected="level"))
    of_losses = read_or_draft(pairs, {"model": model}).sweep
    assert (len(of_losses.arms), of_losses.train.get("quantization")) == (
        5,
        "nf4" if gibibytes == 12 else None,
    )
    card = card.model_copy(update={"memory_mb": 2048})
    with pytest.raises(InputError, match=r"(?s)cannot be trained here.*qlora is left out: it needs"):
        read_or_draft(data, {"model": model})
    assert read_or_draft(data, {"model": model}, lambda name: begun).sweep == begun.sweep


@pytest.mark.parametrize("column", ["text", "conversation"])
def test_a_known_name_with_a_label_beside_it_is_an_input(tmp_path, column):
    (written,) = sweeps.init(write_csv(tmp_path / "t.csv", table(**{column: "prose", "team": "label"})))
    data = yaml.safe_load(written.read_text())["data"]
    assert (data["prompt"], data["completion"]) == (f"{{{column}}}", "{team}")


def test_a_sweep_file_may_still_end_in_json(tmp_path):
    sweep = {"model": "m", "data": {"train": "t.csv"}, "arms": {"mine": {}}}
    (tmp_path / "s.json").write_text(json.dumps(sweep))
    assert list(read_or_draft("s.json", ()).sweep.arms) == ["mine"]


@pytest.mark.parametrize(
    ("file", "metrics"),
    [
        ("banking77/train.csv", ["accuracy", "macro_f1"]),
        ("alpaca/alpaca_data_1k.json", ["rouge_l"]),
        ("chat/drone_training.jsonl", []),
        ("tinyshakespeare/input.txt", []),
    ],
)
def test_public_files_need_no_flags(public_data, file, metrics):
    (written,) = sweeps.init(public_data / file, quiet=True)
    assert [metric.name for metric in read_sweep(written, ["model=m"]).sweep.metrics] == metrics
