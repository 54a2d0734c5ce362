"""Nothing in a user's file is dropped or taken for something else without a word."""

import bz2
import datetime
import json
import zipfile

import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import sweeps
from tests.tiny import END, save_tiny_model
from trainables.data.finetune.conversations import tools_of, turns_of
from trainables.data.readers.reading import Reading
from trainables.data.readers.sources import read_rows
from trainables.errors import InputError

LABELLED = {"prompt": "{text}", "completion": " {category}"}
TABLE = pd.DataFrame({"text": ["café, please", "card"], "category": ["007", "NA"]})
ROWS = TABLE.to_dict("records")


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


@pytest.fixture
def shown(tmp_path, tiny_model):
    """What `sweepwright data` gives for a source: the examples' texts, what carries loss, and the notes."""

    def show(name, content=None, train=None, **data):
        if content is not None:
            text = content if isinstance(content, str) else "".join(json.dumps(row) + "\n" for row in content)
            (tmp_path / name).write_text(text)
        source = str(tmp_path / name)
        sweep = {"model": str(tiny_model().path), "data": {"train": source, "eval": source, **data}}
        found = sweeps.data(sweep | {"arms": {"lora": train or {}}}, rows=20)
        examples = found["splits"]["train"]["examples"]
        learnt = [example["supervised"].replace(END, "|") for example in examples]
        return [example["text"] for example in examples], learnt, " ".join(found["notes"])

    return show


def rows_of(path):
    reading = Reading()
    return [row for _, row in read_rows(path.name, path.parent, reading)], " ".join(reading.notes)


@pytest.mark.parametrize(
    "flag",
    [
        {"train": False},
        {"training": False},
        {"loss": False},
        {"loss_mask": 0},
        {"loss_weight": 0.0},
        {"masked": True},
    ],
)
def test_a_flagged_answer_is_context_only(shown, flag):
    (key,) = flag
    turns = [user("6 x 7?"), assistant("40", **flag), user("No."), assistant("42", **{key: not flag[key]})]
    (text,), learnt, notes = shown("a.jsonl", [{"messages": turns}])
    assert ("40" in text, learnt, "In the turns" in notes) == (True, [" 42|"], False)


def test_what_is_unused_in_any_row_or_turn_is_named(shown):
    thought = [{"type": "redacted_thinking", "data": "x"}, {"type": "text", "value": "A"}]
    rows = [
        {"messages": [user("Q"), assistant("A")]},
        {
            "messages": [user("Q"), assistant("A", reasoning_content="Hmm.", mood="glad", name=None)],
            "source": "web",
        },
        {"messages": [user("Q"), assistant(thought)]},
    ]
    _, learnt, notes = shown("a.jsonl", rows)
    assert learnt == [" A|"] * 3
    assert "not trained on: mood, parts of type redacted_thinking." in notes
    assert "Reasoning in the rows was dropped, where the chat template has no place for it." in notes
    assert "not trained on: source." in notes
    assert "not trained on: id." in shown("b.jsonl", [ROWS[0], ROWS[1] | {"id": 4}], **LABELLED)[2]


def test_each_way_of_writing_tool_calls_gives_the_same_turns():
    tides = [{"name": "tide", "arguments": {"town": town}} for town in ("Whitby", "Hull")]
    calls = [{"type": "function", "function": tide} for tide in tides]
    results = [{"role": "tool", "content": time} for time in ("06:40", "07:10")]
    expected = [user("When?"), assistant("Wait.", tool_calls=calls), *results, assistant("Early.")]
    uses = [{"type": "tool_use", "name": "tide", "input": tide["arguments"]} for tide in tides]
    blocks = [
        assistant([{"type": "text", "text": "Wait."}, *uses]),
        user([{"type": "tool_result", "content": [{"type": "text", "text": r["content"]}]} for r in results]),
    ]
    roles = [
        assistant("Wait."),
        *({"role": "tool_call", "content": json.dumps(tide)} for tide in tides),
        *(result | {"role": "tool_response"} for result in results),
    ]
    for middle in (blocks, roles):
        assert turns_of([user("When?"), *middle, assistant("Early.")], set()) == expected
    assert tools_of([{"name": "tide", "input_schema": {}}])[0]["function"] == {
        "name": "tide",
        "parameters": {},
    }


def test_each_call_in_parquet_keeps_its_own_arguments(tmp_path):
    calls = [[{"name": "tide", "arguments": given}] for given in ({"town": "Hull"}, {"day": 3})]
    rows = [{"messages": [assistant("", tool_calls=call)], "answer": {"a": 1, "b": None}} for call in calls]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    assert rows_of(tmp_path / "a.parquet")[0] == rows


@pytest.mark.parametrize("chat", [False, True])
def test_alpacas_history_is_the_conversation_so_far(shown, chat):
    rows = [
        {"instruction": "Q1", "output": "A1"},
        {"instruction": "Q2", "output": "A2", "history": [["Q1", "A1"]]},
    ]
    (first, second), learnt, _ = shown("a.jsonl", rows, chat=chat)
    assert second.startswith(first.partition(END)[0])
    assert [answer.strip() for answer in learnt] == ["A1|", "A2|"]


@pytest.mark.parametrize("fields", [("prompt", "completion"), ("prompt", "response"), ("input", "output")])
def test_turns_in_a_prompt_or_an_answer_are_a_conversation_however_they_were_saved(shown, fields):
    asked, said = [user("It's?")], [assistant("A")]
    pairs = [(asked, said), (asked, "A"), ("It's?", said), (json.dumps(asked), json.dumps(said))]
    expected, *_ = shown("clean.jsonl", [{"messages": asked + said}] * 4)
    assert shown("a.jsonl", [dict(zip(fields, pair, strict=True)) for pair in pairs])[0] == expected
    assert shown("a.csv", pd.DataFrame(pairs, columns=fields).to_csv(index=False))[0] == expected
    other_data = '[{"role": "admin"}]'
    assert shown("b.jsonl", [dict(zip(fields, ("Q", other_data), strict=True))])[0] == [f"Q{other_data}{END}"]


@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
def test_numbers_are_learnt_as_typed(shown, name):
    typed = ["1.10", "1e3", "true", "12345678901234567890.5", "2.5", "7"]
    rows = [f'{{"text": "a", "category": {number}}}' for number in typed]
    content = "\n".join(rows) if name == "a.jsonl" else f"[{','.join(rows)}]"
    assert shown(name, content, **LABELLED)[1] == [f" {number}|" for number in typed]


@pytest.mark.parametrize(
    "content",
    [
        TABLE.to_json(),
        TABLE.to_json(indent=2),
        TABLE.to_json(orient="table", index=False),
        json.dumps({"version": "1.1", "about": {"data": [{}]}, "data": ROWS}),
    ],
)
def test_a_json_document_that_holds_a_table_gives_its_rows(tmp_path, content):
    (tmp_path / "a.json").write_text(content)
    rows, notes = rows_of(tmp_path / "a.json")
    assert (rows, "a.json" in notes) == (ROWS, True)


def test_a_lone_row_with_a_list_of_examples_is_no_wrapper(shown):
    assert shown("a.jsonl", [{"prompt": "Q", "completion": "A", "examples": [{"text": "x"}]}])[1] == ["A|"]


def test_a_folder_gives_every_data_file_and_names_the_rest(tmp_path):
    folder = tmp_path / "data"
    (folder / ".git").mkdir(parents=True)
    for name in ("jan.csv", "license-renewals.csv", "notice-periods.csv.gz", "mar.csv.bz2", ".git/old.csv"):
        TABLE.to_csv(folder / name, index=False)
    TABLE.to_excel(folder / "feb.xlsx", index=False)
    with pa.CompressedOutputStream(folder / "apr.json.zst", "zstd") as file:
        file.write(json.dumps(ROWS).encode())
    for name in ("LICENSE-MIT.txt", "README.md", "may.ods", "~$feb.xlsx"):
        (folder / name).write_text("words")
    rows, notes = rows_of(folder)
    assert rows == ROWS * 6
    assert "Not read in the folder data: .git, LICENSE-MIT.txt, README.md, may.ods, ~$feb.xlsx." in notes


def test_a_file_added_to_a_folder_is_named_though_the_tokens_are_cached(shown, tmp_path):
    (tmp_path / "data").mkdir()
    TABLE.to_csv(tmp_path / "data/jan.csv", index=False)
    assert "Not read" not in shown("data", **LABELLED)[2]
    (tmp_path / "data/feb.xls").write_text("")
    assert "feb.xls" in shown("data", **LABELLED)[2]


def test_a_workbook_is_read_below_its_title_and_what_is_left_is_named(tmp_path):
    book = openpyxl.Workbook()
    cells = [0.1 + 0.2, 7, True, datetime.datetime(2026, 1, 2), "007", "a_x000D_\nb"]
    for row in [["Tickets"], [], ["text", "category"], *(["t", cell] for cell in cells), [], ["alone"]]:
        book.active.append(row)
    book.create_sheet("Old")
    book.save(tmp_path / "a.xlsx")
    rows, notes = rows_of(tmp_path / "a.xlsx")
    assert [row["category"] for row in rows] == ["0.3", "7", "TRUE", "2026-01-02", "007", "a\nb", ""]
    assert all(words in notes for words in ("in row 3", "and not: Old", "without their format"))
    book.active.append(["t", "#DIV/0!"])
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(InputError, match=r"a\.xlsx:12: a formula gave #DIV/0!"):
        rows_of(tmp_path / "a.xlsx")


def test_a_cover_sheet_is_passed_over(shown, tmp_path):
    with pd.ExcelWriter(tmp_path / "a.xlsx") as book:
        pd.DataFrame({"Exported on": ["Monday"]}).to_excel(book, sheet_name="About", index=False)
        TABLE.to_excel(book, sheet_name="Tickets", index=False)
    _, learnt, notes = shown("a.xlsx", **LABELLED)
    assert learnt == [" 007|", " NA|"]
    assert "the sheet Tickets was read, and not: About." in notes


def test_damaged_archives_are_refused_by_name(tmp_path):
    content = TABLE.to_csv().encode() * 50
    (tmp_path / "a.csv.bz2").write_bytes(bz2.compress(content)[:-20])
    (tmp_path / "a.csv.zst").write_bytes(pa.compress(content, "zstd", asbytes=True)[:-9])
    (tmp_path / "a.xlsx").write_bytes(content)
    zipfile.ZipFile(tmp_path / "b.xlsx", "w").close()
    for path in tmp_path.iterdir():
        with pytest.raises(InputError, match=f"{path.name} cannot be read"):
            rows_of(path)


BAD, GOOD = ({"messages": [user("Q"), assistant(said)], "label": said == "good"} for said in ("bad", "good"))


@pytest.mark.parametrize(
    ("name", "content", "settings", "learnt", "note"),
    [
        ("a.jsonl", [BAD, GOOD], {}, " good|", "preference data"),
        ("a.jsonl", [{"prompt": "Q", "completion": " No.", "label": False}], {}, " No.|", "on: label"),
        ("a.jsonl", [GOOD | {"chosen": "good", "rejected": "bad"}], {}, " good|", "chosen, rejected"),
        ("a.jsonl", [{"question": "Q", "answer": {"text": ["A"]}}], {}, ' {"text": ["A"]}|', "as JSON text"),
        ("a.txt", [{"a": 1}], {}, '"a": 1}|', "looks like JSON lines"),
        ("a.csv", "text,label,id\nxy,c,1", {}, "y|", 'data.completion: " {label}"'),
        ("a.csv", "a,b\nQ,A", {"prompt": "{{a}}", "completion": "{b}"}, "A|", "field, write {a}."),
        ("a.csv", "a,b\nQ,A", {"prompt": "{a}\\n", "completion": "{b}"}, "A|", "in double quotes"),
        ("a.csv", "text\nxy", {"train": {"steps": "2.000"}}, "y|", "which is 2. For 2 thousand, write 2000."),
    ],
)
def test_a_likely_mistake_gets_a_note(shown, name, content, settings, learnt, note):
    _, found, notes = shown(name, content, **settings)
    assert found == [learnt]
    assert note in notes


def test_braces_that_are_meant_get_no_note(shown):
    assert "braces" not in shown("a.csv", "a,b\nQ,A", prompt="{a}", completion='{{"b": {{{b}}}}}')[2]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "prompt,completion,\nhi, there,A,\n", r"a\.csv:2: the header has 2 cells"),
        (
            "a.csv",
            "prompt,completion\n\"[{'role': 'user'}\n {'role': 'user'}]\",A",
            "neither JSON nor a Python",
        ),
        ("a.jsonl", [{"prompt": "Q", "chosen": "A", "rejected": "B"}], "preference data"),
        (
            "a.jsonl",
            [{"messages": [*GOOD["messages"], user("Q")], "chosen": {}, "rejected": {}}],
            "preference data",
        ),
        ("a.jsonl", [{"messages": [user([{"type": "image_url"}]), assistant("A")]}], 'type "image_url"'),
    ],
)
def test_what_would_teach_the_wrong_text_is_refused(shown, name, content, message):
    with pytest.raises(InputError, match=message):
        shown(name, content)


def test_a_share_may_be_a_percentage_and_test_may_be_none(tmp_path, tiny_model):
    (tmp_path / "a.txt").write_text("words\n" * 20)
    data = {"train": str(tmp_path / "a.txt"), "eval": "25%", "test": "none"}
    splits = sweeps.data({"model": str(tiny_model().path), "data": data, "arms": {"lora": {}}})["splits"]
    assert {name: split["rows"] for name, split in splits.items()} == {"train": 15, "eval": 5}


def test_a_token_beyond_the_embedding_is_refused_before_training(tmp_path):
    model = save_tiny_model(tmp_path / "model")
    tokenizer = model.tokenizer()
    tokenizer.add_tokens([f"<new{n}>" for n in range(300)])
    tokenizer.save_pretrained(model.path)
    sweep = {
        "model": str(model.path),
        "data": {"train": str(tmp_path / "a.txt")},
        "arms": {"lora": {"steps": 1}},
    }
    (tmp_path / "a.txt").write_text("a <new299>\n" * 9)
    with pytest.raises(InputError, match=f"larger than its embedding: .* id {len(tokenizer) - 1},"):
        sweeps.train(sweep, out=tmp_path / "run", quiet=True)
    (tmp_path / "a.txt").write_text("no new token\n" * 9)
    assert sweeps.train(sweep, out=tmp_path / "run", quiet=True).trials[0].status == "finished"
