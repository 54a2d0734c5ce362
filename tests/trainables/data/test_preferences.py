import json

import pytest

from trainables.data.preference.prepare import prepare_preferences
from trainables.data.preference.shapes import EQUAL, common_start
from trainables.data.preference.store import EQUAL_ONCE_CUT, PreferenceData
from trainables.data.spec import DataSpec
from trainables.errors import InputError

TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)


def user(text):
    return {"role": "user", "content": text}


def said(text):
    return {"role": "assistant", "content": text}


def pairs(count, first=0):
    return [
        {"prompt": f"Q{n}:", "chosen": f" yes {n}", "rejected": " no"} for n in range(first, first + count)
    ]


@pytest.fixture
def preferences(tmp_path, tokenizer_model):
    model = tokenizer_model(chat_template=TEMPLATE)

    def prepare(rows, held_out=None, max_length=128, **settings):
        for name, own in (("train", rows), ("eval", held_out or pairs(2, 900))):
            (tmp_path / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in own))
        spec = DataSpec(**{"train": "train.jsonl", "eval": "eval.jsonl", **settings})
        return PreferenceData(*prepare_preferences(spec, tmp_path, [model], max_length))

    prepare.eos = model.tokenizer().eos_token
    return prepare


ASKED, EARLIER = "[user]Sky?$[assistant]", "[user]Hi$[assistant]Hello$[user]Sky?$[assistant]"
BEFORE = [user("Hi"), said("Hello"), user("Sky?")]
WORDS = {"chosen": "blue", "rejected": "green"}
TURNS = {"chosen": [said("blue")], "rejected": [said("green")]}
WHOLE = {"chosen": [*BEFORE, said("blue")], "rejected": [*BEFORE, said("green")]}
ALPACA = "### Instruction:\nSky?\n\n### Response:\n"
FORMS = {
    "text": ({"prompt": "Sky?", **WORDS}, "Sky?"),
    "other letter case": ({"Prompt": "Sky?", "Chosen": "blue", "Rejected": "green"}, "Sky?"),
    "answers that repeat the prompt": (
        {"prompt": "Sky?", "chosen": "Sky?blue", "rejected": "Sky?green"},
        "Sky?",
    ),
    "messages": ({"prompt": BEFORE, **TURNS}, EARLIER),
    "messages, then text": ({"prompt": BEFORE, **WORDS}, EARLIER),
    "text, then messages": ({"prompt": "Sky?", **TURNS}, ASKED),
    "common start": (WHOLE, EARLIER),
    "UltraFeedback": ({"prompt": "Hi", "messages": WHOLE["chosen"], **WHOLE}, EARLIER),
    "ShareGPT": (
        {
            "conversations": [{"from": "human", "value": "Sky?"}],
            "chosen": {"from": "gpt", "value": "blue"},
            "rejected": {"from": "gpt", "value": "green"},
        },
        ASKED,
    ),
    "Alpaca": ({"instruction": "Sky?", "input": "", **WORDS}, ALPACA),
    "Alpaca with two outputs": ({"instruction": "Sky?", "output": ["blue", "green"]}, ALPACA),
    "Orca": ({"system": "Be brief", "question": "Sky?", **WORDS}, "[system]Be brief$" + ASKED),
}


@pytest.mark.parametrize(("row", "prompt"), FORMS.values(), ids=FORMS)
def test_each_form_gives_one_prompt_and_loss_on_its_two_answers(preferences, decoded, row, prompt):
    data, eos = preferences([row]), preferences.eos
    (pair,) = data.preferences("train", 128)
    for example, answer in zip(pair.answers, ("blue", "green"), strict=True):
        assert decoded(data, example) == (prompt.replace("$", eos) + answer + eos, answer + eos)
    assert (pair.chosen.ids[: pair.prompt_length] == pair.rejected.ids[: pair.prompt_length]).all()
    assert not any("not trained on" in note for note in data.notes)


@pytest.mark.parametrize(
    ("chosen", "rejected", "start"),
    [
        ("The sky is blue.", "The sky is green.", "The sky is"),
        ("The sky is grey.", "The sky is green.", "The sky is"),
        ("The sky is blue", "The sky is blue and red", "The sky is"),
        (
            "\n\nHuman: Sky?\n\nAssistant: It is blue",
            "\n\nHuman: Sky?\n\nAssistant: It is red",
            "\n\nHuman: Sky?\n\nAssistant:",
        ),
        ("12+3=15", "12+3=9", "12+3="),
        ("天空是蓝色的", "天空是绿色的", "天空是"),
    ],
)
def test_a_prompt_is_the_common_start_in_whole_words(preferences, decoded, chosen, rejected, start):
    assert common_start(chosen, rejected) == start
    data = preferences([{"chosen": chosen, "rejected": rejected}])
    whole, learnt = decoded(data, data.preferences("train", 128)[0].rejected)
    assert (whole, learnt) == (rejected + preferences.eos, rejected[len(start) :] + preferences.eos)


@pytest.mark.parametrize("answers", [("card_arrival", "card_linking"), ("перевод", "перерыв")])
def test_answers_that_share_only_part_of_a_word_have_no_prompt(preferences, answers):
    with pytest.raises(InputError, match="no prompt"):
        preferences([dict(zip(("chosen", "rejected"), answers, strict=True))])


@pytest.mark.parametrize(
    ("names", "templates"),
    [
        (("chosen", "rejected"), {"completion": " {chosen}"}),
        (("better", "worse"), {"completion": " {better}", "rejected": " {worse}"}),
    ],
)
def test_templates_make_both_answers(preferences, decoded, names, templates):
    rows = [{"q": q, names[0]: "blue", names[1]: "green"} for q in ("Sky", "Sea")]
    data = preferences(rows[:1], rows[1:], prompt="{q}?", **templates)
    texts = [decoded(data, one)[0] for one in data.preferences("train", 128)[0].answers]
    assert texts == [f"Sky? {answer}{preferences.eos}" for answer in ("blue", "green")]


def test_a_label_judges_the_last_answer(preferences, decoded):
    rows = [
        {"messages": [*BEFORE, said("green")], "label": False},
        {"messages": [*BEFORE, said("blue")], "label": "TRUE"},
        {"messages": [*BEFORE, said("red")], "label": 0},
    ]
    data = preferences(rows)
    found = [
        (row.chosen is not None, decoded(data, *row.answers)[1].removesuffix(preferences.eos))
        for row in data.preferences("train", 128)
    ]
    assert found == [(False, "green"), (True, "blue"), (False, "red")]
    assert (data.is_paired("train"), data.is_paired("eval")) == (False, True)
    assert len(data.training(128, "completion")) == 1
    shown = data.describe(3, 128, "completion")["splits"]["train"]["examples"]
    assert [(one["side"], one["supervised"][:3]) for one in shown] == [
        ("false", "gre"),
        ("true", "blu"),
        ("false", "red"),
    ]


def test_pairs_that_are_equal_or_equal_once_cut_are_counted_and_dropped(preferences):
    def late(number, words):
        return {"prompt": f"L{number}", "chosen": " a" * words + " b", "rejected": " a" * words + " c"}

    rows = [*pairs(3), {"prompt": "E", "chosen": "a", "rejected": "a"}, late(0, 200), late(1, 30)]
    data = preferences(rows, [*pairs(1, 900), late(2, 200)])
    whole, short = (data.describe(0, length, "completion")["splits"] for length in (128, 20))
    assert (whole["train"]["rows"], whole["train"]["dropped"]) == (4, {EQUAL: 1, EQUAL_ONCE_CUT: 1})
    assert (short["train"]["rows"], short["train"]["dropped"]) == (3, {EQUAL: 1, EQUAL_ONCE_CUT: 2})
    assert whole["eval"]["dropped"] == {EQUAL_ONCE_CUT: 1}
    assert len(data.training(20, "completion")) == len(data.preferences("train", 20)) == 3


def test_a_prompt_never_lands_in_two_splits(preferences):
    rows = [row | {"rejected": f" no {copy}"} for copy in range(4) for row in pairs(20)]
    shares = preferences(rows, eval=0.2, test=0.2)
    files = preferences(pairs(10), pairs(10, 5), test="eval.jsonl", limit={"eval": 2})
    for data, counts in ((shares, [48, 16, 16]), (files, [10, 2, 3])):
        prompts = [
            [row.chosen.ids[: row.prompt_length].tobytes() for row in data.preferences(split, 128)]
            for split in data.splits
        ]
        assert list(map(len, prompts)) == counts
        assert len(set().union(*prompts)) == sum(len(set(own)) for own in prompts)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (
            [{"prompt": "a", "completion": "b"}],
            "train.jsonl:1: task: preference needs the fields chosen and rej",
        ),
        ([{"prompt": "a", "completion": "b", "label": 3}], "train.jsonl:1: the label is 3"),
        ([{"prompt": "a", "completion": "b", "label": True}], "rows of the train split are labelled true"),
        ([*pairs(1), {"prompt": "a", "chosen": "b"}], 'train.jsonl:2: no field "rejected"'),
        ([{"query": "Sky?", "chosen": "It is blue", "rejected": "I cannot"}], 'prompt: "{query}"'),
        (pairs(2, 900), "No row of the eval split is left: the train split has the same prompt"),
        ([{"prompt": "a " * 300, **WORDS}], "every prompt fills max_length"),
    ],
)
def test_rows_that_cannot_serve_are_refused(preferences, rows, message):
    with pytest.raises(InputError, match=message):
        preferences(rows)
