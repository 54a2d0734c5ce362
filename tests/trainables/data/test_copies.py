"""Near-copies and groups stay in one split."""

import json
import random

import pytest

from trainables.data.finetune.copies import near_digest
from trainables.errors import InputError

TEMPLATES = {"prompt": "{text}:", "completion": " {label}"}
WORDS = ["parcel", "money", "card", "help", "please", "zebra", "order"]


def texts(count):
    chance = random.Random(0)
    return [f"{n} " + " ".join(chance.choices(WORDS, k=3)) for n in range(count)]


def held_out(data, split):
    return [question.row for question in data.questions(split)]


def trained(data, decoded):
    return [decoded(data, example)[0] for example in data.training(256, "completion")]


def given(tmp_path, rows):
    (tmp_path / "given.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return "given.jsonl"


@pytest.mark.parametrize(
    ("one", "other", "is_copy"),
    [
        ("Where is my card?", " where  is my card ", True),
        ("can't log-in", "CAN\N{RIGHT SINGLE QUOTATION MARK}T LOG IN!", True),
        ("caf\u00e9\u200b", "cafe\u0301", True),
        ("order 12.", "order 12", True),
        ("2 * 2", "2*2", True),
        ("1.5", "15", False),
        ("2 * 2", "2 / 2", False),
        ("add -5", "add 5", False),
        ("a < b", "a > b", False),
    ],
)
def test_what_counts_as_a_near_copy(one, other, is_copy):
    assert (near_digest(one) == near_digest(other)) == is_copy


@pytest.mark.parametrize("chat", [False, True])
def test_near_copies_with_any_answers_stay_in_one_split(prepared, decoded, chat):
    chance = random.Random(1)
    spellings = (str, "{} ".format, lambda text: text.upper().replace(" ", "  ") + "?")
    rows = [
        {"text": spell(text), "label": chance.choice("abcd")} for text in texts(60) for spell in spellings
    ]
    data = prepared(rows, eval=0.2, test=0.2, chat=chat, **TEMPLATES)
    numbers = [{row["text"].split()[0] for row in held_out(data, split)} for split in ("eval", "test")]
    learnt = {text.removeprefix("User: ").split()[0] for text in trained(data, decoded)}
    assert [len(one) for one in (*numbers, learnt)] == [12, 12, 36]
    assert len(learnt.union(*numbers)) == 60


def test_the_answers_tell_apart_the_rows_of_a_prompt_that_fills_the_file(prepared):
    rows = [{"text": "Write a poem", "label": poem + end} for poem in texts(50) for end in ("", ".")]
    data = prepared(rows, eval=0.2, **TEMPLATES)
    assert (data.count("eval"), data.count("train"), data.trained_on) == (20, 80, [])
    assert len({row["label"].rstrip(".") for row in held_out(data, "eval")}) == 10


@pytest.mark.parametrize("all_thank", [False, True])
def test_a_group_stays_in_one_split(prepared, decoded, all_thank):
    rows = [{"text": text, "label": "a", "Customer": n // 4} for n, text in enumerate(texts(80))]
    rows += [{"text": "thanks", "label": "b", "Customer": n} for n in range(20) if all_thank]
    data = prepared(rows, eval=0.2, test=0.2, group="customer", **TEMPLATES)
    groups = [{row["Customer"] for row in held_out(data, split)} for split in ("eval", "test")]
    learnt = {int(text.split()[0]) // 4 for text in trained(data, decoded) if text[0].isdigit()}
    assert [len(one) for one in (*groups, learnt)] == [4, 4, 12]
    assert len(learnt.union(*groups)) == 20
    assert data.count("eval") == 16


def test_a_group_that_no_row_has_is_refused(prepared):
    with pytest.raises(InputError, match=r'data\.group: the rows have no field "custmer". They have: text'):
        prepared([{"text": text, "label": "a"} for text in texts(9)], group="custmer", **TEMPLATES)


def test_given_rows_that_are_trained_on_are_left_out_and_counted(prepared, tmp_path):
    rows = [{"text": text, "label": "a", "user": n} for n, text in enumerate(texts(20))]
    copies = [rows[0], rows[1] | {"text": rows[1]["text"].upper(), "label": "b", "user": 99}]
    others = [{"text": "new", "label": "a", "user": 2}, {"text": "newer", "label": "a", "user": 77}]
    data = prepared(rows, eval=given(tmp_path, copies + others), group="user", **TEMPLATES)
    assert held_out(data, "eval") == others[1:]
    assert data.held_out_notes == [
        f"Dropped 1 eval row: the train split has the same {what}."
        for what in ("prompt and answer", "prompt", "user")
    ]


def test_a_smoke_test_on_near_copies_keeps_its_rows_and_is_known_for_one(prepared, tmp_path):
    rows = [{"text": text, "label": "a"} for text in texts(10)]
    data = prepared(rows, eval=given(tmp_path, [r | {"text": r["text"] + "!"} for r in rows]), **TEMPLATES)
    assert (data.count("eval"), data.trained_on) == (10, ["eval"])


def test_exact_copies_alone_are_kept_together_on_request(prepared, tmp_path):
    rows = [{"text": text, "label": "a"} for text in texts(10)]
    held = [rows[0], rows[1] | {"text": rows[1]["text"].upper()}]
    assert (
        held_out(prepared(rows, eval=given(tmp_path, held), copies="exact", **TEMPLATES), "eval") == held[1:]
    )
