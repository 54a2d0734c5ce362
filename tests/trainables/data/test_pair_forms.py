"""Pairs and conversations in other tools' forms, and text that has been through a template already."""

import json

import pytest

from tests.compatibility.templates import save_tokenizer
from trainables.data.finetune.shapes import Cells, Chat, Plain
from trainables.data.finetune.splits import SampleReader
from trainables.data.finetune.tokens import Encoder
from trainables.data.preference.shapes import PreferenceReader
from trainables.data.readers.reading import BrokenRow, Recipe
from trainables.data.spec import DataSpec
from trainables.errors import InputError
from trainables.models.source import ModelSource
from trainables.tasks import TASKS

ROLES = {"S": "system", "U": "user", "A": "assistant"}
TOOLS = [{"type": "function", "function": {"name": "look"}}]


def turns(text):
    """`U:Hi A:Hello` is a user's turn and the assistant's."""
    return [{"role": ROLES[word[0]], "content": word[2:]} for word in text.split()]


def written(sample):
    """As `turns` takes it, with a star before each answer that carries loss."""
    if isinstance(sample, Plain):
        return f"{sample.prompt}*{sample.completion}"
    return " ".join(
        ("*" if turn["role"] == "assistant" and "weight" not in turn else "")
        + f"{turn['role'][0].upper()}:{turn['content']}"
        for turn in sample.turns
    )


def read(row, reader=PreferenceReader, **settings):
    reader = reader(DataSpec(train="-", **settings))
    reader.begin("rows:1", row)
    found = reader.read(cells := Cells(row))
    assert cells.used >= row.keys()
    return found


def whole(start, wrap=lambda turns: turns):
    return {"chosen": wrap(turns(f"{start} A:blue")), "rejected": wrap(turns(f"{start} A:green"))}


WORDS, LONG = {"chosen": "blue", "rejected": "green"}, "U:Hi A:Hello U:Sky?"
GOOD, BAD = turns("U:Sky? A:blue"), turns("U:Sky? A:green")
PAIRS = {
    "swift": ({"messages": turns(f"{LONG} A:blue"), "rejected_response": "green"}, LONG),
    "swift, whole": ({"system": "Kind", "messages": GOOD, "rejected_messages": BAD}, "S:Kind U:Sky?"),
    "swift, one system turn": (
        {"messages": turns("S:Kind") + GOOD, "rejected_messages": BAD},
        "S:Kind U:Sky?",
    ),
    "swift, text": ({"question": "Sky?", "response": "blue", "rejected_response": "green"}, "U:Sky?"),
    "OpenAI": (
        {"input": {"messages": turns(LONG)}, "preferred_output": GOOD[1:], "non_preferred_output": BAD[1:]},
        LONG,
    ),
    "other names": ({"question": "Sky?", "goodAnswer": "blue", "badAnswer": "green"}, "U:Sky?"),
    "ranked": ({"instruction": "Sky?", "output": ["blue", "grey", "green"]}, "U:Sky?"),
    "system in the prompt": ({"prompt": turns("S:Kind U:Sky?"), **whole("U:Sky?")}, "S:Kind U:Sky?"),
    "system in the answers": ({"prompt": turns(LONG), **whole("S:Kind U:Sky?")}, f"S:Kind {LONG}"),
    "only a system": ({"prompt": turns("S:Kind"), **whole(LONG)}, f"S:Kind {LONG}"),
    "history": ({"prompt": turns("U:Hi A:Hello"), **whole("U:Sky?")}, LONG),
    "history and question": ({"prompt": turns(LONG), **whole("U:Sky?")}, LONG),
    "history as messages": ({"messages": turns("U:Hi A:Hello"), **whole("U:Sky?")}, LONG),
    "history, then text": ({"messages": turns("U:Hi A:Hello"), "prompt": "Sky?", **WORDS}, LONG),
    "the last question": ({"prompt": "Sky?", **whole(LONG)}, LONG),
    "the last question, and all": (
        {"prompt": "Sky?", "messages": turns(f"{LONG} A:blue"), **whole(LONG)},
        LONG,
    ),
    "JSON objects": (whole(LONG, lambda own: json.dumps({"messages": own, "tools": []})), LONG),
    "printed objects": (whole(LONG, lambda own: repr({"messages": own, "system": "Kind"})), f"S:Kind {LONG}"),
    "JSON turns": (whole(LONG, lambda own: list(map(json.dumps, own))), LONG),
}


@pytest.mark.parametrize(("row", "prompt"), PAIRS.values(), ids=PAIRS)
def test_every_turn_of_a_pair_is_kept_once(row, prompt):
    assert list(map(written, read(row, chat=True))) == [f"{prompt} *A:blue", f"{prompt} *A:green"]


def test_conversations_may_part_before_their_last_answer():
    row = {"messages": turns("U:a A:b U:c A:d"), "rejected_messages": turns("U:a A:x U:c A:y")}
    assert list(map(written, read(row))) == ["U:a *A:b U:c *A:d", "U:a *A:x U:c *A:y"]


def test_tools_that_lie_beside_the_turns_are_kept():
    judged = read(whole(LONG, lambda own: json.dumps({"messages": own, "tools": TOOLS})))
    assert [sample.tools for sample in judged] == [TOOLS, TOOLS]


@pytest.mark.parametrize(("prompt", "start"), [("U:Sea?", "U:Sky?"), ("S:Rude U:Sky?", "S:Kind U:Sky?")])
def test_a_prompt_that_contradicts_its_answers_is_refused(prompt, start):
    with pytest.raises(BrokenRow, match="another"):
        read({"prompt": turns(prompt), **whole(start)})


@pytest.mark.parametrize(
    ("prompt", "more", "settings", "chosen"),
    [
        ("Ready", {}, {"chat": True}, "U:Ready *A:Ready?"),
        ("Ready", {"system": "Mend"}, {}, "Mend\n\nReady*Ready?"),
        ("Ready", {}, {}, "Ready*?"),
        ("Human: Hi\nAssistant:", {}, {"chat": True}, "U:Human: Hi\nAssistant: *A:?"),
    ],
)
def test_an_answer_keeps_the_words_of_its_prompt_unless_it_continues_them(prompt, more, settings, chosen):
    row = {"prompt": prompt, "chosen": f"{prompt}?", "rejected": f"{prompt}.", **more}
    assert written(read(row, **settings).chosen) == chosen


@pytest.mark.parametrize(
    "row",
    [
        {"text": json.dumps({"messages": GOOD})},
        {"record": json.dumps(GOOD)},
        {"conversation": json.dumps({"messages": GOOD})},
        {"prompt": GOOD[:1], "completion": GOOD},
        {"input": {"messages": GOOD[:1]}, "output": json.dumps(GOOD[1])},
        {"instruction": json.dumps(GOOD[:1]), "output": "blue"},
        {"question": "Sky?", "answer": json.dumps(GOOD[1:])},
    ],
)
def test_fine_tuning_reads_turns_wherever_they_are_stored(row):
    assert written(read(row, SampleReader)) == "U:Sky? *A:blue"


def test_an_answer_in_json_that_only_looks_like_a_turn_stays_text():
    answer = json.dumps({"role": "developer", "text": "Five years of Go."})
    assert read({"prompt": "CV:", "completion": answer}, SampleReader) == Plain("CV:", answer)


def test_fine_tuning_refuses_the_json_of_a_conversation_and_openais_pairs():
    with pytest.raises(BrokenRow, match='Rename its field to "messages"'):
        read({"log": json.dumps(GOOD)}, SampleReader, completion="{log}")
    with pytest.raises(InputError, match=r"task: preference.*\{preferred_output\}"):
        read(PAIRS["OpenAI"][0], SampleReader)


def encoder(folder, content="{{ m.content }}", opening=""):
    template = (
        "{% for m in messages %}<|{{ m.role }}|>" + content + "<|end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|assistant|>" + opening + "{% endif %}"
    )
    save_tokenizer(folder, template, ["<|eos|>", "<|end|>"])
    return Encoder(ModelSource(name="any", path=folder), (notes := []).append, 99, {}), notes


def test_an_answer_that_spells_its_end_token_gets_no_second(tmp_path):
    own, _ = encoder(tmp_path)
    for typed, end in (("<|eos|>\n", "<|eos|>"), ("<|end|>\n", "<|end|>"), ("<|end|>\n<|eos|>", "<|end|>")):
        (answer,) = own.answers(Plain("Sky?", f"blue{typed}"))
        assert (answer.text, answer.reference) == (f"blue{end}", "blue")
        said = {"role": "assistant", "content": f"blue{typed}"}
        _, last = own.answers(Chat([GOOD[0], said] * 2, []))
        assert last.prompt + last.text + "\n" == own.tokenizer.apply_chat_template(GOOD * 2, tokenize=False)


@pytest.mark.parametrize(("task", "prompts"), [("preference", False), ("finetune", True)])
def test_a_stored_sweep_can_name_the_tokens_that_it_began_with(tmp_path, tokenizer_model, task, prompts):
    rows = [{"prompt": f"Q{n}", "completion": "blue", **WORDS} for n in range(4)]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    given = DataSpec(train="rows.json"), tmp_path, {"any": tokenizer_model()}, 64
    folder = TASKS[task].prepare(*given, prompts=prompts)["any"]
    assert TASKS[task].folder_names(*given, Recipe(), prompts=prompts) == {"any": folder.name}


TAGS = "{# <think> #}{{ m.content }}"
FIELD = "{{ '<think>\\n' + m.reasoning + '\\n</think>\\n' if m.reasoning }}{{ m.content }}"


@pytest.mark.parametrize(
    ("content", "opening", "answer", "note"),
    [
        (TAGS, "", {"reasoning": "Hm."}, "no place for a reasoning field"),
        (TAGS, "", {"content": "<think>Hm.</think>blue"}, None),
        (FIELD, "", {"reasoning": "Hm."}, None),
        (FIELD, "", {"content": "<think>\nHm.\n</think>\nblue"}, None),
        (FIELD, "", {"content": "<think>Hm.</think>blue"}, r'spacing: "<think>\n…\n</think>\n"'),
        ("{{ m.content }}", "Sure: ", {}, "otherwise than the prompt"),
    ],
)
def test_a_note_says_where_the_text_is_not_the_templates_own(tmp_path, content, opening, answer, note):
    own, notes = encoder(tmp_path, content, opening)
    given = [GOOD[0], GOOD[1] | answer]
    (found,) = own.answers(Chat(given, []))
    is_own = own.tokenizer.apply_chat_template(given, tokenize=False).startswith(found.prompt + found.text)
    assert is_own == (note is None)
    assert [note in text for text in notes] == ([True] if note else [])
