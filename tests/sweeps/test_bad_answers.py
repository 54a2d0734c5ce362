"""Answers that the rows mark as bad are never trained as good, by a drafted sweep or a written one."""

import json
import shlex
from contextlib import ExitStack

import pytest

from sweeps.config.sweep_file import read_sweep
from sweeps.drafting.preferences import holds_preferences, read_preferences
from trainables.data.finetune.splits import SampleReader, make_splits
from trainables.data.spec import DataSpec
from trainables.errors import InputError

SPEC = DataSpec(train="rows.jsonl")
ALPACA, PLAIN = ("instruction", "output"), ("prompt", "completion")


def marked(name, good, bad, fields=ALPACA, *, shared=True, answers=("{} left.", "Get lost, {}.")):
    """Every other answer is bad. With `shared`, each prompt has one of either kind."""
    return [
        {fields[0]: f"Item {n // 2 if shared else n}?", fields[1]: answers[n % 2].format(n), name: value}
        for n, value in enumerate([good, bad] * 10)
    ]


def listed(*outputs):
    return [{"instruction": f"Item {n}?", "output": output} for n, output in enumerate(outputs * 10)]


@pytest.fixture
def learnt(tmp_path):
    """The answers that fine-tuning would train on."""

    def answers(rows, spec=SPEC):
        (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        with ExitStack() as stack:
            splits = make_splits(SampleReader(spec), tmp_path, tmp_path, stack)
            return sorted(sample.completion for split in splits.values() for _, _, sample in split)

    return answers


@pytest.mark.parametrize(
    "rows",
    [
        marked("label", True, False),
        marked("label", "True", "False", shared=False),
        marked("label", "desirable", "undesirable", PLAIN),
        marked("label", 1, -1, PLAIN, answers=("yes", "dunno")),
        marked("Label", 1.0, 0.0),
        marked("isGood", True, False, shared=False),
        marked("is_bad", "no", "yes", shared=False),
        marked("rejected", False, True),
        marked("feedback", "thumbs_up", "thumbs_down", shared=False),
        marked("outcome", "helpful", "not helpful"),
    ],
)
def test_a_clear_mark_gives_kto_and_stops_fine_tuning(learnt, tmp_path, rows):
    assert holds_preferences(rows, SPEC)
    found = read_preferences(tmp_path, rows, SPEC)
    assert [(bool(one.chosen), bool(one.rejected)) for one in found] == [(True, False), (False, True)] * 10
    with pytest.raises(InputError, match=r"rows\.jsonl: .* marks some answers as bad"):
        learnt(rows)


@pytest.mark.parametrize(
    "rows",
    [
        marked("label", 1, 0, shared=False),
        marked("checked by hand", True, False),
        marked("rating", 5, 1),
        marked("status", "approved", "rejected", shared=False),
    ],
)
def test_a_doubtful_mark_is_asked_about_and_each_reply_works(learnt, tmp_path, rows):
    with pytest.raises(InputError, match="may mark") as asked:
        holds_preferences(rows, SPEC)
    sweep = {"model": "any/model", "data": {"train": "rows.jsonl"}, "arms": {"any": {}}}
    kto, good, every = (
        read_sweep(sweep, shlex.split(line.split("  ")[1])).sweep.data_spec.model_copy(update={"eval": 0.1})
        for line in str(asked.value).splitlines()[1:]
    )
    outputs = [row["output"] for row in rows]
    assert [one.chosen.completion for one in read_preferences(tmp_path, rows, kto) if one.chosen] == outputs[
        ::2
    ]
    assert learnt(rows, good) == sorted(outputs[::2])
    assert learnt(rows, every) == sorted(outputs)


@pytest.mark.parametrize(
    "rows",
    [
        marked("label", 1, 0, shared=False, answers=("spam", "not spam")),
        marked("label", True, False, shared=False, answers=("Yes.", "No.")),
        marked("is_correct", True, False, shared=False, answers=("Correct.", "Incorrect.")),
        marked("has_code", True, False, shared=False),
        marked("model", "small", "large"),
        marked("is_good", True, True),
        listed(["Paris", "France"], ["Rome"], []),
        listed(["red", "big"], ["red", "big", "old"]),
    ],
)
def test_a_field_that_judges_nothing_costs_no_row(learnt, rows):
    assert not holds_preferences(rows, SPEC)
    assert len(learnt(rows)) == len(rows)


def test_trls_label_drops_the_bad_rows_unless_they_are_a_class(learnt):
    rows = marked("label", True, False, PLAIN)
    assert learnt(rows) == sorted(row["completion"] for row in rows[::2])
    with pytest.raises(InputError, match=r"data\.good=all"):
        learnt(marked("label", True, False, PLAIN, shared=False, answers=("spam", "ham")))


def test_templates_hide_no_mark_and_data_good_must_name_a_field(learnt):
    rows, templates = marked("liked", 1, 0, ("ask", "said")), {"prompt": "{ask}", "completion": "{said}"}
    with pytest.raises(InputError, match='"liked" marks'):
        learnt(rows, DataSpec(train="rows.jsonl", **templates))
    with pytest.raises(InputError, match='no field "likde"'):
        learnt(rows, DataSpec(train="rows.jsonl", good={"likde": True}, **templates))


@pytest.mark.parametrize(
    ("rows", "is_clear"),
    [
        (listed(["Two left.", "Dunno."]), True),
        (listed(["Two left.", "Maybe.", "Dunno."]), True),
        (listed(["Paris", "France"]), False),
        (listed(["Boil it.", "Serve."], ["Peel it.", "Boil it.", "Serve."]), False),
    ],
)
def test_listed_answers_are_pairs_or_are_asked_about(learnt, rows, is_clear):
    with pytest.raises(InputError, match="from the best to the worst"):
        learnt(rows) if is_clear else holds_preferences(rows, SPEC)
    assert not is_clear or holds_preferences(rows, SPEC)
    whole = learnt(rows, DataSpec(train="rows.jsonl", good="all"))
    assert whole == sorted(json.dumps(row["output"]) for row in rows)
