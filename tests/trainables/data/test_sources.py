import csv
import datetime
import gzip
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trainables.data.readers.reading import MAX_NESTING, MAX_ROW_CHARACTERS, Reading
from trainables.data.readers.sources import content_digest, read_rows, resolve_files
from trainables.data.spec import HubSource
from trainables.errors import InputError

ROWS = [
    {"text": "Café charged £5, twice", "label": "NA"},
    {"text": 'It said "no"; why?\nTell me', "label": "007"},
    {"text": "{label} 100%", "label": "null"},
]
SEEDED = settings(derandomize=True, max_examples=60, deadline=None, database=None)


def table(rows=ROWS, delimiter=","):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), delimiter=delimiter, lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def lines(rows=ROWS):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def read(folder, name, content, reading=None):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return [row for _, row in read_rows(name, folder, reading)]


CLEAN = {
    "a.csv": table(),
    "a.tsv": table(delimiter="\t"),
    "a.jsonl": lines(),
    "a.json": json.dumps(ROWS, indent=2, ensure_ascii=False),
}
SAVED = {
    "clean": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "windows-1252": lambda text: text.encode("cp1252"),
    "blank lines": lambda text: f"\n\n{text}\n \n".encode(),
    "gzip": lambda text: gzip.compress(text.encode("utf-16")),
}


@pytest.mark.parametrize("name", CLEAN)
@pytest.mark.parametrize("saved", SAVED)
def test_a_file_gives_the_same_rows_however_it_was_saved(tmp_path, name, saved):
    assert read(tmp_path, name + ".gz" * (saved == "gzip"), SAVED[saved](CLEAN[name])) == ROWS


@pytest.mark.parametrize(
    ("name", "content", "note"),
    [
        ("a.csv", table(delimiter=";"), "semicolons"),
        ("a.csv", "sep=;\n" + table(delimiter=";"), "semicolons"),
        ("a.csv", "Requests\n\n" + table(), "header of a.csv is on line 3"),
        ("a.csv", "Requests;\n;\n" + table(delimiter=";") + ";\n", "header of a.csv is on line 3"),
        ("a.csv", "Exported,May\n" + table(), "header of a.csv is on line 2"),
        ("a.csv", table(ROWS[:1]) + table(ROWS[1:]), "repeats its header"),
        ("a.csv", table().replace("text,", "text, ").replace(",NA", ", NA"), "a space after each"),
        ("a.csv", table().encode("cp1252"), "Windows-1252"),
        ("a.json", json.dumps({"data": ROWS, "version": 2}), '"version" of a.json was not read'),
    ],
)
def test_what_is_inferred_about_a_file_is_noted(tmp_path, name, content, note):
    reading = Reading(expects=lambda names: {"text", "label"} <= set(names))
    assert read(tmp_path, name, content, reading) == ROWS
    assert note in " ".join(reading.notes)


def test_the_layout_of_json_is_taken_from_its_content(tmp_path):
    assert read(tmp_path, "a.json", lines()) == ROWS
    assert read(tmp_path, "a.jsonl", json.dumps(ROWS)) == ROWS
    assert read(tmp_path, "a.jsonl", "\n".join(json.dumps(row, indent=1) for row in ROWS)) == ROWS


def test_bare_quotation_marks_in_tsv_are_text(tmp_path):
    rows = read(tmp_path, "a.tsv", 'text\tlabel\n"Hi" she said\ta\n"open\tb\nlast\tc\n')
    assert [row["text"] for row in rows] == ['"Hi" she said', '"open', "last"]


def test_a_column_may_mix_types_and_nan_is_null(tmp_path):
    assert read(tmp_path, "a.jsonl", '{"a": 1}\n{"a": [""]}\n{"a": NaN}') == [
        {"a": 1},
        {"a": [""]},
        {"a": None},
    ]


def test_an_array_as_python_and_people_write_it_is_read_like_lines(tmp_path):
    row = f'{{"a": [NaN, Infinity, -Infinity, 1e999, -1, 0.1, {10**30}], "b": ": NaN, -Infinity,]"}}'
    expected = {"a": [None, None, None, None, -1, 0.1, 10**30], "b": ": NaN, -Infinity,]"}
    assert read(tmp_path, "a.jsonl", row) == [expected]
    assert read(tmp_path, "a.json", f"[{row},\n{row},\n]\n\ufeff[{row}]") == [expected] * 3
    assert [location[-2:] for location, _ in read_rows("a.json", tmp_path)] == [":1", ":2", ":4"]
    assert read(tmp_path, "a.json", " \n") == []


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16-le", "utf-16-be", "utf-16", "utf-32"])
@pytest.mark.parametrize("at", [2**16 - 1, 2**16, 200_000 - 1, 10**6])
def test_an_encoding_is_found_wherever_the_first_accent_lies(tmp_path, encoding, at):
    texts = ["x" * at + "é €", "Größe " * 50_000]
    assert read(tmp_path, "a.txt", "\n".join(texts).encode(encoding)) == [{"text": text} for text in texts]


@SEEDED
@given(st.text(st.sampled_from("ab é€£±привет荷😀\x1b\x07"), min_size=1, max_size=12), st.integers(0, 3))
def test_utf_8_is_never_taken_for_another_encoding(tmp_path_factory, text, shift):
    for row in (f"a{text}.", "a" * shift + f"{text}." * 60_000):
        assert read(tmp_path_factory.getbasetemp(), "any.txt", row) == [{"text": row}]


def test_plain_text_has_a_row_for_each_line_with_text(tmp_path):
    assert read(tmp_path, "a.txt", " one\r\n\r\ntwo") == [{"text": " one"}, {"text": "two"}]


def test_an_encoding_that_cannot_be_inferred_can_be_named(tmp_path):
    content = ("text\nhello\n" + "привет").encode("cp1251")
    with pytest.raises(InputError, match=r"a\.csv:3: .*data\.encoding"):
        read(tmp_path, "a.csv", content)
    assert read(tmp_path, "a.csv", content, Reading("cp1251"))[1] == {"text": "привет"}


def nested(depth):
    return '{"a":' * depth + "1" + "}" * depth


LONG = "x" * MAX_ROW_CHARACTERS
REFUSED = {
    "broken line": ("a.jsonl", '{"a": 1}\n\n{"a": \n', ":3: this is not valid JSON"),
    "not an object": ("a.jsonl", '{"a": 1}\n"b"\n', ":2: a row must be an object"),
    "repeated field": ("a.jsonl", '{"a": 1, "a": 2}', ':1: the field "a" is given twice'),
    "half a character": ("a.jsonl", '{"a": "\\ud83d"}', ":1: .*half of a character"),
    "long number": ("a.jsonl", '{"a": ' + "1" * 5000 + "}", ":1: a number is too long"),
    "missing comma": ("a.json", '[\n{"a": 1}\n{"a": 2}]', ":3: this is not valid JSON"),
    "repeated field in an array": ("a.json", '[\n{"a": 1, "a": 2}]', ':2: the field "a" is given twice'),
    "half a character in an array": ("a.json", '[{"a": "\\ud83d"}]', ":1: .*half of a character"),
    "two commas": ("a.json", '[{"a": 1},,\n{"a": 2}]', ":1: this is not valid JSON"),
    "cut array": ("a.json", '[{"a": 1},\n{"a": 2}', ":2: .*end of the file"),
    "fence": ("a.json", '```json\n[{"a": 1}]\n```', ":1: .*code fence"),
    "extra cell": ("a.csv", 'a,b\n"1\n1",2\n1,2\n1,2,3\n', ":5: the header has 2 cells and this row has 3"),
    "missing cell": ("a.csv", "a,b\n1,2\n1\n", ":3: the header has 2 cells and this row has 1"),
    "open quote": ("a.csv", 'a,b\n1,2\n1,"2\n3,4\n', ":3: a quoted cell is not closed"),
    "repeated column": ("a.csv", "a,a\n1,2\n", ':1: the header has "a" twice'),
    "two encodings": ("a.csv", "a\né\n".encode() + "é\n".encode("cp1252"), ":3: .*two encodings"),
    "cut gzip": ("a.csv.gz", gzip.compress(table().encode())[:-12], "cannot be read"),
    "workbook": ("a.csv", b"PK\x03\x04\x14\x00", "workbook"),
    "not parquet": ("a.parquet", "a,b\n", "cannot be read as Parquet"),
    "other format": ("a.ods", "a", "in no format that can be read"),
    "deep": ("a.jsonl", nested(MAX_NESTING + 1), ":1: .*nested more than 64"),
    "very deep": ("a.json", "[" * 100_000, ":1: .*nested more than 64"),
    "long line": ("a.jsonl", f'{{"a": "{LONG}"}}', ":1: .*over the limit"),
    "long element": ("a.json", f'[\n{{"a": "{LONG}"}}]', ":2: .*over the limit"),
    "long cell": ("a.csv", 'a,b\n1,"' + ("x" * 999 + "\n") * 5001 + '"', ":2: .*over the limit"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_file_that_cannot_be_read_is_refused_with_the_place_and_cause(tmp_path, case):
    name, content, message = REFUSED[case]
    with pytest.raises(InputError, match=message):
        read(tmp_path, name, content)


def test_a_row_at_the_limits_is_read(tmp_path):
    assert read(tmp_path, "a.jsonl", nested(MAX_NESTING)) == [json.loads(nested(MAX_NESTING))]
    assert read(tmp_path, "a.json", f'[{{"a":"{LONG[8:]}"}}]') == [{"a": LONG[8:]}]


def test_broken_lines_are_skipped_when_asked_and_counted(tmp_path):
    reading = Reading(skip_broken=True)
    assert read(tmp_path, "a.jsonl", '{"a":\n' + lines() + "oops\n", reading) == ROWS
    assert reading.skipped == 2
    assert "a.jsonl:1" in reading.notes[0]


CELLS = st.text(st.sampled_from(list('ab ,;\t"\n{}%é\u2028😀|\\')), max_size=8)


@SEEDED
@given(st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=6), st.sampled_from(",;\t"), st.booleans())
def test_any_table_that_the_csv_module_writes_is_read_back(tmp_path_factory, cells, delimiter, hinted):
    rows = [{"text": text + ".", "label": label} for text, label in cells]
    reading = Reading(expects=lambda names: hinted and {"text", "label"} <= set(names))
    assert read(tmp_path_factory.getbasetemp(), "any.csv", table(rows, delimiter), reading) == rows


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | CELLS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(CELLS, inner, max_size=3),
    max_leaves=6,
)


@SEEDED
@given(st.lists(st.dictionaries(CELLS, VALUES, max_size=3), max_size=4), st.integers(0, 80), st.booleans())
def test_json_is_read_back_wherever_the_window_ends(tmp_path_factory, rows, shift, escaped):
    rows = [{"padding": "x" * (2**16 - 20 - shift)}, *rows]
    folder = tmp_path_factory.getbasetemp()
    assert read(folder, "any.json", json.dumps(rows, ensure_ascii=escaped)) == rows
    assert read(folder, "any.jsonl", lines(rows)) == rows


@SEEDED
@given(st.sampled_from(list(CLEAN)), st.integers(0, 150), st.integers(0, 5), st.binary(max_size=3))
def test_a_damaged_file_is_read_or_refused_and_never_crashes(tmp_path_factory, name, at, lost, added):
    content = CLEAN[name].encode()
    try:
        rows = read(tmp_path_factory.getbasetemp(), name, content[:at] + added + content[at + lost :])
    except InputError as error:
        rows = [{"refused": str(error).index(name)}]
    assert json.loads(json.dumps(rows, ensure_ascii=False).encode()) == rows


def test_parquet_rows_come_in_the_types_of_json(tmp_path):
    columns = {"day": [datetime.date(2024, 1, 2)], "score": [float("nan")], "tags": [["a"]], "raw": [b"b"]}
    pq.write_table(pa.table(columns), tmp_path / "a.snappy.parquet")
    ((location, row),) = read_rows("a.snappy.parquet", tmp_path)
    assert location.endswith("a.snappy.parquet:row 1")
    assert row == {"day": "2024-01-02", "score": None, "tags": ["a"], "raw": "b"}


def test_a_folder_or_glob_gives_its_data_files_in_order(tmp_path):
    for name in ("d/b.jsonl", "d/a.csv", "d/deep/c.txt", "d/README.txt", "d/.cache/e.json", "d/f.png"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    assert [path.name for path in resolve_files("d", tmp_path)] == ["a.csv", "b.jsonl", "c.txt"]
    assert resolve_files("d/*.jsonl", tmp_path) == [tmp_path / "d/b.jsonl"]
    assert resolve_files(f"{tmp_path}/**/c.*", tmp_path / "elsewhere") == [tmp_path / "d/deep/c.txt"]


def test_a_mistyped_path_is_not_taken_for_a_hub_name(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/train.csv").touch()
    assert resolve_files("owner/name", tmp_path) is None
    for source in ("data/trian", "dta/train.csv", "train", "data/*.json"):
        with pytest.raises(InputError, match="no such file"):
            resolve_files(source, tmp_path)
    with pytest.raises(InputError, match=r"Did you mean train\.csv"):
        resolve_files("data/trian.csv", tmp_path)


def test_a_saved_data_set_gives_the_split_that_is_asked_for_with_named_classes(tmp_path):
    import datasets

    features = datasets.Features(
        text=datasets.Value("string"), label=datasets.ClassLabel(names=["no", "yes"])
    )
    parts = {
        name: datasets.Dataset.from_list([{"text": name, "label": 1}], features)
        for name in ("train", "validation")
    }
    datasets.DatasetDict(parts).save_to_disk(tmp_path / "saved")
    parts["train"].to_parquet(tmp_path / "a.parquet")
    assert resolve_files("saved", tmp_path) is None
    assert [row for _, row in read_rows("saved", tmp_path, split="eval")] == [
        {"text": "validation", "label": "yes"}
    ]
    assert [row for _, row in read_rows("a.parquet", tmp_path)] == [{"text": "train", "label": "yes"}]
    assert content_digest("saved/train", tmp_path) == content_digest("saved", tmp_path)
    assert content_digest("saved", tmp_path, "eval") != content_digest("saved", tmp_path)
    with pytest.raises(InputError, match=r"no split test.*train, validation"):
        list(read_rows("saved", tmp_path, split="test"))


def test_a_hub_source_chooses_a_configuration_and_a_split(tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    (tmp_path / "set").mkdir()
    configs = ""
    for name, rows in (("one", ROWS[:1]), ("two", ROWS[1:])):
        (tmp_path / f"set/{name}.jsonl").write_text(lines(rows), encoding="utf-8")
        configs += f"- config_name: {name}\n  data_files:\n  - split: extra\n    path: {name}.jsonl\n"
    (tmp_path / "set/README.md").write_text(f"---\nconfigs:\n{configs}---\n")
    source = HubSource(hub="set", config="two", split="extra")
    assert [row for _, row in read_rows(source, tmp_path)] == ROWS[1:]
    with pytest.raises(InputError, match="three"):
        list(read_rows(HubSource(hub="set", config="three"), tmp_path))
