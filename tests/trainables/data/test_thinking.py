"""Reasoning, template options and split conversations, on a template made for these tests."""

import json

import pytest
import sentencepiece
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig, LlamaTokenizer

import sweeps
from tests.commands import ROOT
from tests.compatibility.templates import answers_in, called, prepare, returned, said, save_tokenizer, user
from tests.tiny import save_tiny_model
from trainables.data.examples import AnswerFrame
from trainables.data.finetune.conversations import turns_of
from trainables.training.trial_files import read_scores

# Only the last answer keeps its reasoning, and a call ends in a token of its own.
TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|>"
    "{% if m.role == 'assistant' and loop.last %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}"
    "{{ '<|call|>' if m.tool_calls else '<|stop|>' }}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>"
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)
THOUGHTFUL = [user(1), said(1, reasoning="Hm."), user(2), said(2, reasoning="Ah.")]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("thinker")
    save_tiny_model(folder, "llama", vocab_size=400)
    save_tokenizer(folder, TEMPLATE, ["<|eos|>"])
    return folder


def learnt(data):
    tokenizer = AutoTokenizer.from_pretrained(data.tokenizer_dir)
    return [tokenizer.decode(ids) for _, ids in answers_in(data.scoring("eval", 0))]


@pytest.mark.parametrize(
    "answer",
    [
        *(said(1, **{key: "Hm."}) for key in ("reasoning_content", "reasoning", "thinking")),
        said(1, content=[{"type": "reasoning", "text": "Hm."}, {"type": "text", "text": "Said1."}]),
        said(1, content=[{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "Said1."}]),
        said(1, content="<think>\nHm.\n</think>\n\nSaid1."),
        said(1, content="Hm.\n</think>\nSaid1."),
    ],
)
def test_reasoning_is_trained_however_it_is_spelt_and_is_not_the_reference(model, answer):
    data = prepare(model, [{"messages": [user(1), answer]}])
    assert learnt(data) == ["<think>Hm.</think>Said1.<|stop|>"]
    assert (data.questions("eval")[0].reference, data.thinking) == ("Said1.", "on")
    assert data.scored_bytes("eval", 0).tolist() == [len("Hm.Said1.")]
    assert not any("dropped" in note or "not trained" in note for note in data.notes)


def test_with_thinking_off_reasoning_is_dropped_and_the_user_is_told(model):
    data = prepare(
        model, [{"messages": THOUGHTFUL}], template_options={"enable_thinking": False, "tone": "dry"}
    )
    assert learnt(data) == ["Said1.<|stop|>", "Said2.<|stop|>"]
    for told in ("Thinking is off", "dropped, where thinking is off", "does not read tone"):
        assert told in " ".join(data.notes)


def test_a_prompt_that_opens_reasoning_is_closed_before_the_answer(tmp_path):
    opening = (
        "{% for m in messages %}{{ m.content }}<|stop|>{% endfor %}{{ '<think>\\n' * add_generation_prompt }}"
    )
    # It knows no effort but high, so its default is the same as none, and still thinks.
    save_tokenizer(tmp_path, "{{ 'Hard.' if reasoning_effort == 'high' }}" + opening, ["<|stop|>"])
    data = prepare(tmp_path, [{"messages": [user(1), said(1, reasoning="Hm."), user(2), said(2)]}])
    assert learnt(data) == ["Hm.\n</think>\n\nSaid1.<|stop|>", "\n</think>\n\nSaid2.<|stop|>"]
    assert "do not close it" in " ".join(data.notes)


def test_a_template_that_reads_only_parts_is_given_parts(tmp_path):
    parts = (
        "{% for m in messages %}{% for part in m.content %}{{ part.text }}{% endfor %}<|stop|>{% endfor %}"
    )
    save_tokenizer(tmp_path, parts, ["<|stop|>"])
    assert learnt(prepare(tmp_path, [{"messages": [user(1), said(1)]}])) == ["Said1.<|stop|>"]
    save_tokenizer(tmp_path, parts.replace("part.text", "part.image"), ["<|stop|>"])
    with pytest.raises(sweeps.InputError, match="leaves out the text"):
        prepare(tmp_path, [{"messages": [user(1), said(1)]}])


@pytest.mark.parametrize(
    ("prompt", "text", "answer"),
    [
        ("Q", "<think>no</think>\n\nyes<end>", "yes"),
        ("Q<think>\n", "no</think>[final] yes", "yes"),
        ("Q<think>\n", "yes", ""),
        ("Q", "<think>yes", ""),
        ("Q<think></think>", " yes", " yes"),
        ("Q", "Write <think> and </think>.", "Write <think> and </think>."),
    ],
)
def test_metrics_see_the_answer_without_its_reasoning(prompt, text, answer):
    frame = AnswerFrame(
        reasoning_opens="<think>", reasoning_closes="</think>", opens="[final]", closes="<end>"
    )
    assert frame.answer(prompt, text) == answer
    assert AnswerFrame().answer(prompt, text) == text


def test_calls_get_ids_and_results_their_calls_when_the_template_needs_them(tmp_path):
    strict = (
        "{% for m in messages %}{% for call in m.tool_calls %}"
        "{{ raise_exception('nine') if call.id | length != 9 }}{{ call.id }}={{ call.function | tojson }}"
        "{% endfor %}{{ m.tool_call_id }}{{ m.content }}<|stop|>{% endfor %}"
    )
    save_tokenizer(tmp_path, strict, ["<|stop|>"])
    calling = called(1, 2)
    calling["tool_calls"][0].pop("id")
    calling["tool_calls"][1]["id"] = "call_of_another_length"
    second = returned(2) | {"tool_call_id": "call_of_another_length"}
    turns = [user(1), calling, second, {"role": "tool", "content": "Returned1"}, said(1)]
    prompt = prepare(tmp_path, [{"messages": turns}]).questions("eval")[0].prompt
    assert prompt.endswith("<|stop|>call00002Returned2<|stop|>call00001Returned1<|stop|>")
    assert prompt.index("call00001=") < prompt.index("Town1") < prompt.index("call00002=")


def test_a_conversation_far_past_max_length_is_cut_and_counted_as_one_row(model):
    turns = [turn for number in range(1000) for turn in (user(number), said(number))]
    data = prepare(model, [{"messages": turns}], max_length=100)
    described = data.describe(1, 100, "completion")["splits"]["eval"]
    assert (described["rows"], described["cut"]) == (1, 1)
    assert described["pieces"] == len(described["examples"]) == len(learnt(data)) > 1
    assert data.questions("eval")[0].reference == f"Said{described['pieces'] - 1}."


def test_a_call_with_reasoning_of_its_own_stays_a_turn():
    call = {"role": "tool_call", "content": json.dumps({"name": "tide"}), "reasoning": "Hm."}
    assert turns_of([user(1), said(1), call], set())[-1]["reasoning"] == "Hm."


def write_sweep(folder, model, data=""):
    rows = [THOUGHTFUL, [user(3), called(3), returned(3), said(3)], [user(4), said(4)]]
    (folder / "rows.jsonl").write_text("".join(json.dumps({"messages": row}) + "\n" for row in rows))
    (folder / "sweep.yaml").write_text(
        f"model: {model}\ndata: {{train: rows.jsonl, eval: rows.jsonl, {data}}}\nmetrics: [exact_match]\n"
        "arms: {only: {method: lora}}\ntrain: {steps: 2, batch_size: 5, max_length: 200, precision: fp32}\n"
    )
    return folder / "sweep.yaml"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("{enable_thinking: no}", "Write true or false"),
        ("{enable_thinking: }", "needs a value"),
        ("{messages: 1}", "is not an option"),
        ("{'a b': 1}", "cannot name a variable"),
        ("false", "template_options is 'false'"),
    ],
)
def test_a_wrong_option_is_refused_by_line(tmp_path, model, options, cause):
    with pytest.raises(sweeps.InputError, match=rf"sweep.yaml:2: .*{cause}"):
        sweeps.data(write_sweep(tmp_path, model, f"template_options: {options}"))


def test_an_option_stays_text_in_the_saved_template(tmp_path):
    save_tokenizer(tmp_path, "{{ tone }}" + TEMPLATE, ["<|eos|>"])
    tone = '" %}{{ 1 + 1 }} \\ é\n😀'
    data = prepare(tmp_path, [{"messages": [user(1), said(1)]}], template_options={"tone": tone})
    assert data.questions("eval")[0].prompt.startswith(tone + "<|user|>")


def test_pieces_are_scored_as_their_row_and_metrics_leave_out_reasoning(tmp_path, model):
    file, changes = (
        write_sweep(tmp_path, model),
        {"arms.only.method": "full", "train.lr": 0.01, "train.steps": 120},
    )
    (trial,) = sweeps.train(file, changes, out=tmp_path / "run", quiet=True).trials
    scores = read_scores(tmp_path / "run" / trial.folder, "eval")
    assert [row.prediction for row in scores.predictions] == ["Said2.", "Said3.", "Said4."]
    assert scores.predictions[0].generated == "<think>Ah.</think>Said2."
    assert trial.metrics["exact_match"] == 1

    stock, expected = AutoModelForCausalLM.from_pretrained(tmp_path / "run" / trial.model_dir), [0.0] * 3
    examples = sweeps.data(file)["splits"]["eval"]["examples"]
    assert [example["row"] for example in examples] == [0, 0, 1, 1, 2]
    for example in examples:
        ids, mask = torch.tensor([example["ids"]]), torch.tensor([example["mask"]])
        expected[example["row"]] += stock(ids, labels=ids.where(mask, -100)).loss.item() * mask.sum().item()
    assert scores.rows["eval_loss"].totals == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize("format", ["adapter", "merged"])
def test_an_export_thinks_and_stops_as_it_was_trained_to(tmp_path, model, format):
    file = write_sweep(tmp_path, model, "template_options: {enable_thinking: false}")
    sweeps.train(file, out=tmp_path / "run", quiet=True)
    exported = sweeps.export(tmp_path / "run", tmp_path / "out", format=format)
    assert exported.check.rows == 3
    tokenizer = AutoTokenizer.from_pretrained(exported.path)

    def prompt(**options):
        return tokenizer.apply_chat_template([user(1)], add_generation_prompt=True, tokenize=False, **options)

    assert prompt() == prompt(enable_thinking=True) + "<think></think>"
    stops = GenerationConfig.from_pretrained(exported.path).eos_token_id
    assert tokenizer.convert_ids_to_tokens(stops) == ["<|eos|>", "<|stop|>", "<|call|>"]
    assert stops == sweeps.data(file)["stop_ids"]
    card = (exported.path / "README.md").read_text()
    assert all(fact in card for fact in ("thinking: 'off'", "enable_thinking: false", "<|call|>"))


@pytest.mark.parametrize("legacy", [True, False])
@pytest.mark.parametrize("marks", [["[INST]", "[/INST]"], []], ids=["tokens", "text"])
def test_with_a_sentencepiece_model_each_prompt_has_the_ids_that_a_server_sends(tmp_path, marks, legacy):
    sentencepiece.SentencePieceTrainer.train(
        input=ROOT / "LICENSE",
        model_prefix=tmp_path / "tokenizer",
        model_type="bpe",
        vocab_size=600,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    tokenizer = LlamaTokenizer.from_pretrained(tmp_path, legacy=legacy, add_bos_token=True)
    tokenizer.add_tokens(marks, special_tokens=True)
    tokenizer.chat_template = (
        "{{ bos_token }}{% for m in messages %}"
        "{{ '[INST] ' + m.content + '[/INST]' if m.role == 'user' else ' ' + m.content + eos_token }}"
        "{% endfor %}"
    )
    tokenizer.save_pretrained(tmp_path)
    texts = ["the Work", "You may\n  copy é", "and then?", "License 😀", "or", "not"]
    turns = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
    data = prepare(tmp_path, [{"messages": turns}])
    saved, (example,) = AutoTokenizer.from_pretrained(tmp_path), data.scoring("eval", 0)
    assert example.ids.tolist() == saved.apply_chat_template(turns)["input_ids"]
    for index, (before, ids) in zip((1, 3, 5), answers_in([example]), strict=True):
        assert before == saved.apply_chat_template(turns[:index], add_generation_prompt=True)["input_ids"]
        assert saved.decode(ids).strip() == texts[index] + "</s>"
    own = sentencepiece.SentencePieceProcessor(model_file=str(tmp_path / "tokenizer.model"))
    assert example.ids[example.supervised][-1 - len(own.encode("not")) : -1].tolist() == own.encode("not")


def test_options_keep_their_types_from_python_the_command_line_and_a_stored_trial(tmp_path, model):
    file = write_sweep(tmp_path, model)
    for overrides in (
        ["data.template_options.enable_thinking=false"],
        ["data.template_options={enable_thinking: False}"],
        {"data.template_options.enable_thinking": False},
        {"data.template_options": {"enable_thinking": False}},
    ):
        assert sweeps.data(file, overrides)["thinking"] == "off"
    first = sweeps.train(file, overrides, out=tmp_path / "run", quiet=True).trials[0]
    again = sweeps.train(tmp_path / "run", out=tmp_path / "again", quiet=True).trials[0]
    assert again.metrics["eval_loss"] == pytest.approx(first.metrics["eval_loss"])
    with pytest.raises(sweeps.InputError, match="is for the chat template"):
        sweeps.data(file, overrides | {"data.completion": "Turns: {messages}"})


def test_inline_reasoning_that_the_template_cuts_off_is_put_back_with_the_users_spacing(tmp_path):
    cutting = (
        "{% for m in messages %}{{ m.content if m.tool_calls else m.content.split('</think>')[-1] }}"
        "{{ m.tool_calls | tojson if m.tool_calls }}<|stop|>{% endfor %}"
        "{{ '<think>\\n' * add_generation_prompt }}"
    )
    save_tokenizer(tmp_path, cutting, ["<|stop|>"])
    data = prepare(tmp_path, [{"messages": [user(1), said(1, content="<think>\nHm.\n</think>\n\nSaid1.")]}])
    assert learnt(data) == ["Hm.\n</think>\n\nSaid1.<|stop|>"]
