import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from tests.tiny import END, tiny_tokenizer
from trainables.data.finetune.chat.template import Template
from trainables.data.finetune.shapes import Chat
from trainables.data.finetune.tokens import Encoder
from trainables.errors import InputError

OPENING = "{% if add_generation_prompt %}[assistant]\n{% endif %}"


def template(body, before=""):
    turn = "{{ '[' + m.role + ']\\n' }}" + body + "{{ eos_token + '\\n' }}"
    return before + "{% for m in messages %}" + turn + "{% endfor %}" + OPENING


BARE = template("{{ m.content }}")
WITH_TOOLS = template(
    "{{ m.content }}{% for call in m.tool_calls %}CALL {{ call.function.name }}"
    "{{ call.function.arguments | tojson }}{% endfor %}",
    before="{% if tools %}{{ tools | tojson }}{% endif %}",
)
TOOL = {"name": "land", "parameters": {"type": "object", "properties": {"where": {"type": "string"}}}}
CALLING = {
    "messages": [
        {"role": "user", "content": "Down"},
        {
            "role": "assistant",
            "tool_calls": [{"function": {"name": "land", "arguments": '{"where": "home"}'}}],
        },
        {"role": "tool", "content": "landed"},
        {"role": "assistant", "content": "Done"},
    ],
    "tools": [{"type": "function", "function": TOOL}],
}


def talk(*contents):
    return [{"role": ("user", "assistant")[n % 2], "content": content} for n, content in enumerate(contents)]


def sentencepiece():
    """Puts BOS and a space before every text, as Llama 2's does."""
    pieces = ["<unk>", "<s>", "</s>", *"▁\nabc[]useritn:UA", "▁a", "▁b", "ab"]
    merges = [("▁", "a"), ("▁", "b"), ("a", "b")]
    tokenizer = Tokenizer(models.BPE({piece: n for n, piece in enumerate(pieces)}, merges, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.decoder = decoders.Metaspace(prepend_scheme="first")
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>")


def test_no_token_spans_the_prompt_and_the_answer(prepared, decoded):
    tokenizer = tiny_tokenizer()
    prompt_ids = tokenizer.encode("my ref")
    assert tokenizer.encode("my refund")[: len(prompt_ids)] != prompt_ids
    data = prepared([{"prompt": "my ref", "completion": "und"}])
    (example,) = data.training(256, "completion")
    assert data.questions("eval")[0].prompt_ids == prompt_ids == example.ids[: len(prompt_ids)].tolist()
    assert decoded(data, example) == (f"my refund{END}", f"und{END}")
    assert data.stop_ids == [tokenizer.pad_token_id] == [example.ids[-1]]


@pytest.mark.parametrize(
    ("prompt", "completion", "tokens"),
    [("a\n", "b", "<s> ▁a \n b </s>"), ("a", " b", "<s> ▁a ▁b </s>"), ("<s>c", "b", "<s> c b </s>")],
)
def test_a_sentencepiece_row_has_one_bos_and_gains_no_space(
    prepared, tokenizer_model, prompt, completion, tokens
):
    data = prepared([{"prompt": prompt, "completion": completion}], tokenizer_model(sentencepiece()))
    assert sentencepiece().convert_ids_to_tokens(data.scoring("eval", 256)[0].ids.tolist()) == tokens.split(
        " "
    )


@pytest.mark.parametrize("chat_template", [template("{{ m.content }}", before="{{ bos_token }}"), None])
def test_a_conversation_has_the_ids_that_the_saved_tokenizer_gives_it(
    prepared, tokenizer_model, chat_template
):
    turns = talk("a", "b a", "c", "a")
    data = prepared([{"messages": turns}], tokenizer_model(sentencepiece(), chat_template))
    saved, ids = AutoTokenizer.from_pretrained(data.tokenizer_dir), data.scoring("eval", 256)[0].ids.tolist()
    assert ids == saved.apply_chat_template(turns)["input_ids"]
    assert ids.count(saved.bos_token_id) == 1
    opened = saved.apply_chat_template(turns[:-1], add_generation_prompt=True)["input_ids"]
    assert data.questions("eval")[0].prompt_ids == opened
    assert ("plain default" in " ".join(data.notes)) == (chat_template is None)


CONTENT = st.text(st.sampled_from(list("a é\n[]{}😀")), max_size=6).map(
    lambda text: text[:2] + "a" + text[2:]
)


@pytest.mark.parametrize("content", ["m.content", "m.content | trim"])
def test_masks_equal_those_from_generation_markers(tokenizer_model, content):
    encoder = Encoder(tokenizer_model(chat_template=template(f"{{{{ {content} }}}}")), print, 256, {})
    marked = template(f"{{{{ {content} }}}}").replace(
        f"{{{{ {content} }}}}{{{{ eos_token + '\\n' }}}}",
        "{% if m.role == 'assistant' and m.weight != 0 %}"
        "{% generation %}{{ X + eos_token }}{% endgeneration %}"
        "{% else %}{{ X + eos_token }}{% endif %}{{ '\\n' }}".replace("X", f"({content})"),
    )

    @settings(
        derandomize=True,
        max_examples=60,
        deadline=None,
        database=None,
        suppress_health_check=[HealthCheck.too_slow],
    )
    @given(st.lists(CONTENT, min_size=2, max_size=7), st.booleans())
    def check(contents, first_is_muted):
        turns = talk(*(text.lstrip("\n") if content == "m.content" else text for text in contents))
        if first_is_muted and len(turns) > 3:
            turns[1]["weight"] = 0
        chat = Chat(turns, [])
        ((tokens,),) = encoder.encode([chat], [encoder.answers(chat)])
        expected = encoder.tokenizer.apply_chat_template(
            turns, chat_template=marked, return_assistant_tokens_mask=True
        )
        assert tokens.ids == expected["input_ids"]
        mask = [int(any(start <= n < end for start, end in tokens.spans)) for n in range(len(tokens.ids))]
        assert mask == expected["assistant_masks"]

    check()


def test_plain_turns_get_all_that_transformers_gives_a_template():
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = {
        "default": "{{ [eos_token, tools, documents, add_generation_prompt, messages] | tojson }}"
        "{% if messages | length > 3 %}{{ raise_exception('too long') }}{% endif %}",
        "tool_use": "Tools",
    }
    found, turns = Template(tokenizer, False, {}, print), talk("é", "b", "c")
    for opening in (False, True):
        expected = tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=opening)
        assert found.render(turns, opening=opening) == expected
    assert found.tried(turns * 2) == ""
    tokenizer.chat_template = "Replaced"
    assert found.render(turns) == "Replaced"


def test_a_tokenizers_own_way_to_render_is_kept():
    class Shouting(PreTrainedTokenizerFast):
        def apply_chat_template(self, *arguments, **options):
            return super().apply_chat_template(*arguments, **options).replace("quiet", "LOUD")

    tokenizer = Shouting(tokenizer_object=tiny_tokenizer().backend_tokenizer, eos_token=END)
    assert "LOUD" in Template(tokenizer, False, {}, print).render(talk("quiet"))


def test_an_answer_keeps_its_indent_and_a_turn_weighted_zero_carries_no_loss(
    prepared, decoded, tokenizer_model
):
    turns = talk("q", "bad", "q", "\n  good ")
    turns[1]["weight"] = 0
    data = prepared([{"messages": turns}], tokenizer_model(chat_template=BARE))
    assert decoded(data, data.scoring("eval", 256)[0])[1] == f"\n  good {END}"


def test_a_template_that_rewrites_earlier_answers_gives_an_example_for_each(
    prepared, decoded, tokenizer_model
):
    forgetful = template("{{ m.content if loop.last else m.content.split('</think>')[-1] }}")
    rows = [{"messages": talk("q", "<think>1</think>one", "q", "<think>2</think>two")}]
    data = prepared(rows, tokenizer_model(chat_template=forgetful))
    first, second = (decoded(data, example) for example in data.scoring("eval", 256))
    assert (first[1], second[1]) == (f"<think>1</think>one{END}", f"<think>2</think>two{END}")
    assert f"[assistant]\none{END}" in second[0]
    assert "Split 1 eval row into 2 examples" in " ".join(data.notes)


def test_an_answer_ends_with_the_templates_own_token(prepared, decoded, tokenizer_model):
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["<turn>"], special_tokens=True)
    data = prepared(
        [{"messages": talk("q", "a")}], tokenizer_model(tokenizer, BARE.replace("eos_token", "'<turn>'"))
    )
    assert decoded(data, data.scoring("eval", 256)[0])[1] == "a<turn>"
    assert data.stop_ids == tokenizer.convert_tokens_to_ids([END, "<turn>"])


def test_an_end_token_is_added_when_the_template_has_none(prepared, decoded, tokenizer_model):
    data = prepared(
        [{"messages": talk("q", "a")}], tokenizer_model(chat_template=BARE.replace("eos_token", "''"))
    )
    assert decoded(data, data.scoring("eval", 256)[0])[1] == f"a{END}"


def test_tool_calls_carry_loss_in_the_templates_own_form(prepared, decoded, tokenizer_model):
    data = prepared([CALLING], tokenizer_model(chat_template=WITH_TOOLS))
    text, supervised = decoded(data, data.scoring("eval", 256)[0])
    assert supervised == f'CALL land{{"where": "home"}}{END}Done{END}'
    assert '"type": "string"' in text


def test_tool_calls_carry_loss_when_the_template_ignores_them(prepared, decoded, tokenizer_model):
    data = prepared([CALLING], tokenizer_model(chat_template=BARE))
    text, supervised = decoded(data, data.scoring("eval", 256)[0])
    assert supervised == f'{{"name": "land", "arguments": {{"where": "home"}}}}{END}Done{END}'
    assert text.startswith("[system]\nTools: land(where)")
    assert "[tool]\nlanded" in text
    assert sum("The chat template ignores tool" in note for note in data.notes) == 2


def test_a_tool_list_that_leaves_no_room_is_left_out_and_counted(prepared, decoded, tokenizer_model):
    data = prepared([CALLING], tokenizer_model(chat_template=WITH_TOOLS), max_length=100)
    assert decoded(data, data.scoring("eval", 100)[0])[0].startswith("[user]")
    assert "Left the tool list out of 1 eval row, to make room for the answer." in data.notes


def test_a_template_without_a_system_turn_gets_it_in_the_first_user_turn(prepared, tokenizer_model):
    strict = "{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}"
    strict += "{{ raise_exception('alternate') }}{% endif %}"
    model = tokenizer_model(chat_template=template(strict + "{{ m.content }}"))
    data = prepared([{"messages": talk("q", "a"), "system": "S"}], model)
    assert data.questions("eval")[0].prompt.startswith("[user]\nS\n\nq")
    rows = [{"messages": talk("q", "a")}, {"messages": talk("q", "a")[::-1]}]
    with pytest.raises(InputError, match=r"rows\.jsonl:2: .*refuses this conversation: alternate"):
        prepared(rows, model)
    assert "Dropped 1 eval row: broken." in prepared(rows, model, skip_broken=True).notes


def test_a_special_token_in_the_rows_is_noted(prepared):
    assert f"The text {END} occurs" in " ".join(prepared([{"prompt": f"a{END}", "completion": "b"}]).notes)


def test_an_id_past_16_bits_is_stored_whole(prepared, tokenizer_model):
    tokenizer = Tokenizer(models.WordLevel({"a": 0, END: 1} | {f"w{n}": n for n in range(2, 65_537)}, "a"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    model = tokenizer_model(PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=END))
    data = prepared([{"prompt": "a", "completion": " w65536"}], model)
    assert data.scoring("eval", 256)[0].ids.tolist() == [0, 65_536, 1]
