import pytest

from tests.compatibility.templates import STOPS, called, returned, said, save_tokenizer, thought, user
from trainables.data.finetune.row_format import RowFormat
from trainables.data.finetune.tokens import Encoder
from trainables.data.readers.reading import BrokenRow
from trainables.data.spec import DataSpec
from trainables.models.source import ModelSource

TEMPLATES = {"prompt": "Request: {text}\nIntent:", "completion": " {label}"}


def asked(data, settings, given):
    encoder = Encoder(ModelSource(name="saved", path=data.tokenizer_dir), lambda _: None, 10**6, {})
    return encoder.last_prompt(RowFormat.of(DataSpec(train="rows", **settings), data).sample(given))


@pytest.mark.parametrize(
    ("question", "answer", "settings", "others"),
    [
        ({"Text": "Hi"}, {"label": "a"}, TEMPLATES, ["Hi", [{"role": "user", "content": "Hi"}]]),
        ({"text": "Hi", "n": 7}, {"label": "a"}, TEMPLATES | {"system": "Desk {n}"}, []),
        ({"instruction": "Hi", "input": "there"}, {"output": "a"}, {}, []),
        ({"instruction": "Hi"}, {"response": "a"}, {"chat": True}, ["Hi"]),
        ({"prompt": "Hi"}, {"completion": "a"}, {}, ["Hi"]),
        ({"prompt": [user(1)]}, {"completion": [said(1)]}, {}, ["Asked1?", [user(1)]]),
        ({"question": "Asked1?"}, {"answer": "a"}, {"system": "Be brief."}, [{"messages": [user(1)]}]),
        ({"question": "Hi", "context": "there"}, {"answer": "a"}, {"chat": False}, []),
        ({"messages": [user(1)]}, {"messages": [user(1), said(1)]}, {"system": "Be brief."}, ["Asked1?"]),
    ],
)
def test_a_row_is_asked_as_in_the_sweep_with_or_without_its_answer(
    prepared, question, answer, settings, others
):
    data = prepared([question | answer], **settings)
    (stored,) = data.questions("eval")
    for given in (question, question | answer, dict.fromkeys(answer, "") | question, *others):
        assert asked(data, settings, given) == (stored.prompt, stored.prompt_ids)


@pytest.mark.parametrize("name", ["qwen3", "gemma3", "gptoss", "llama3_2", "qwen3_5_think"])
def test_a_conversation_is_asked_with_the_sweeps_template_options(prepared, tmp_path, public_data, name):
    save_tokenizer(tmp_path / "m", (public_data / "templates" / f"{name}.jinja").read_text(), STOPS[name])
    turns = [user(1), said(1, **thought(1)), user(2), called(1), returned(1), said(2)]
    settings = {"template_options": {"enable_thinking": False}}
    data = prepared([{"messages": turns}], ModelSource(name=name, path=tmp_path / "m"), 5000, **settings)
    (stored,) = data.questions("eval")
    assert asked(data, settings, turns[:-1]) == (stored.prompt, stored.prompt_ids)


@pytest.mark.parametrize(
    ("prompt", "given", "message"),
    [
        ("{text}", {"ticket": "Hi"}, "needs the fields: text. This row has: ticket"),
        ("{text}", {"text": ""}, "no prompt"),
        ("{text}", [user(1), said(1), user(2)], "one user message alone"),
        ("{text}", 7, "not a text, a row or a list"),
        ("{subject}: {body}", "Hi", r'a row such as \{"subject": "...", "body": "..."\}'),
    ],
)
def test_input_that_does_not_suit_the_model_is_named(prompt, given, message):
    with pytest.raises(BrokenRow, match=message):
        RowFormat(shape="templates", prompt=prompt).sample(given)
