"""Lists of sources, slices and samples, and `data.mapping`."""

import json

import pytest
from pydantic import ValidationError

from trainables.data.finetune.row_format import RowFormat
from trainables.data.finetune.splits import sources_of
from trainables.data.readers.mapping import for_questions
from trainables.data.readers.reading import Reading
from trainables.data.readers.sources import content_digest, read_rows
from trainables.data.spec import DataSpec, RowMapping
from trainables.errors import InputError


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps({"n": n}) + "\n" for n in range(37)))
    return tmp_path


def numbers(folder, **keys):
    source = DataSpec(train={"path": "rows.jsonl", **keys}).train
    return [row["n"] for _, row in read_rows(source, folder)]


@pytest.mark.parametrize("rows", [":80%", "80%:", "10%:50%", "-25%:", ":5", "-3:", "4:100"])
def test_a_slice_is_the_one_that_datasets_takes(folder, rows):
    from datasets import ReadInstruction

    (theirs,) = ReadInstruction.from_spec(f"train[{rows}]").to_absolute({"train": 37})
    assert numbers(folder, rows=rows) == list(range(theirs.from_, theirs.to))


def test_a_sample_repeats_rows_only_if_it_is_larger_than_its_source(folder):
    some = numbers(folder, sample="25%")
    assert len(set(some)) == 9
    assert some == numbers(folder, sample=9) != list(range(9))
    many = numbers(folder, sample=80)
    assert (len(many), {many.count(n) for n in range(37)}) == (80, {2, 3})
    with pytest.raises(InputError, match=r"37 rows, and rows.jsonl\[40:\] leaves none"):
        numbers(folder, rows="40:")


@pytest.mark.parametrize(
    "source", [[], {"rows": ":5"}, {"path": "a", "rows": "5"}, {"path": "a", "split": "x"}]
)
def test_a_source_that_means_nothing_is_refused(source):
    with pytest.raises(ValidationError):
        DataSpec(train=source)


def test_the_fingerprint_follows_the_slice_and_the_mapping_and_survives_storing(folder):
    specs = [
        DataSpec(train="rows.jsonl"),
        DataSpec(train=["rows.jsonl", "rows.jsonl"]),
        DataSpec(train={"path": "rows.jsonl", "rows": ":5"}),
        DataSpec(train="rows.jsonl", mapping={"fields": {"text": "{n}"}}),
        DataSpec(train="rows.jsonl", mapping={"fields": {"text": "{n}."}}),
    ]
    assert len({content_digest(sources_of(spec)["train"], folder) for spec in specs}) == len(specs)
    assert [DataSpec.model_validate_json(spec.model_dump_json()) for spec in specs] == specs
    assert "mapping" not in specs[0].model_dump()


def test_a_row_without_a_mapped_column_is_broken_at_its_line(folder):
    source = sources_of(DataSpec(train="rows.jsonl", mapping={"fields": {"text": "{body}"}}))["train"]
    with pytest.raises(InputError, match=r'rows.jsonl:1: no field "body".* This row has: n\.'):
        list(read_rows(source, folder))
    assert not list(read_rows(source, folder, reading := Reading(skip_broken=True)))
    assert reading.skipped == 37


def test_new_input_is_mapped_as_the_rows_were():
    fields = {"prompt": ["{ask} ({note})", "{ask}?"], "completion": "{said}"}
    mapping = for_questions(RowMapping(fields=fields, default_system="S"))
    rows = RowFormat(shape="prompt and completion", chat=True, mappings=(mapping,))
    rows = RowFormat.model_validate_json(rows.model_dump_json())
    for given, asked in (
        ({"ask": "Q", "note": "N"}, "Q (N)"),
        ("Q", "Q?"),
        ([{"role": "user", "content": "Q"}], "Q"),
    ):
        assert [turn["content"] for turn in rows.sample(given).turns[:-1]] == ["S", asked]
