"""Checks a published chat template against what transformers itself renders for each answer."""

import json
import re
import tempfile
from itertools import groupby
from pathlib import Path

from jinja2 import TemplateError
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from tests.tiny import WORDS
from trainables.data.finetune.prepare import prepare_data
from trainables.data.finetune.store import Dataset
from trainables.data.spec import DataSpec
from trainables.models.source import ModelSource

# As each model's generation_config.json has them, the tokenizer's end token first.
STOPS = {
    "cohere2": ["<|END_OF_TURN_TOKEN|>"],
    "deepseekv3": ["<｜end▁of▁sentence｜>"],  # noqa: RUF001
    "gemma3": ["<eos>", "<end_of_turn>"],
    "gemma4": ["<eos>", "<turn|>", "<|tool_response>"],
    "glm4moe": ["<|endoftext|>", "<|user|>", "<|observation|>"],
    "gptoss": ["<|return|>", "<|endoftext|>", "<|call|>"],
    "llama3_2": ["<|eot_id|>", "<|end_of_text|>", "<|eom_id|>"],
    "mistral_v2v3": ["</s>"],
    "phi3": ["<|endoftext|>", "<|assistant|>", "<|end|>"],
    "qwen2_5": ["<|im_end|>", "<|endoftext|>"],
    "qwen3": ["<|im_end|>", "<|endoftext|>"],
    "qwen3_5_think": ["<|im_end|>", "<|endoftext|>"],
}
_SPECIAL = re.compile(
    r"<[|\uff5c][^<>\s'\"]+>|<[^<>\s'\"]+\|>|</?(?:think|tool_call|\w+_of_\w+)>|\[/?[A-Z_]{4,}\]"
)
_TOWN = {
    "type": "object",
    "properties": {"town": {"type": "string", "description": "A"}},
    "required": ["town"],
}
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "High tide", "parameters": _TOWN}}]


def user(number):
    return {"role": "user", "content": f"Asked{number}?"}


def said(number, **more):
    return {"role": "assistant", "content": f"Said{number}."} | more


def called(*numbers, **more):
    functions = {n: {"name": "tide", "arguments": {"town": f"Town{n}"}} for n in numbers}
    calls = [{"id": f"call{n:05}", "type": "function", "function": functions[n]} for n in numbers]
    return {"role": "assistant", "content": "", "tool_calls": calls} | more


def returned(number):
    return {
        "role": "tool",
        "name": "tide",
        "tool_call_id": f"call{number:05}",
        "content": f"Returned{number}",
    }


def thought(number):
    return dict.fromkeys(("reasoning_content", "reasoning", "thinking"), f"Thought{number}.")


CONVERSATIONS = {
    "one answer": [user(1), said(1)],
    "a system prompt": [{"role": "system", "content": "Asked0."}, user(1), said(1), user(2), said(2)],
    "three answers": [user(1), said(1), user(2), said(2), user(3), said(3), user(4)],
    "an answer without loss": [user(1), said(1, weight=0), user(2), said(2)],
    "a call at the end": [user(1), called(1)],
    "calls and chat": [user(1), called(1), returned(1), said(1), user(2), called(2), returned(2), said(2)],
    "calls in a row": [user(1), called(1), returned(1), called(2), returned(2), said(1)],
    "calls together": [user(1), called(1, 2), returned(1), returned(2), said(1)],
    "words beside a call": [user(1), called(1, content="Said0."), returned(1), said(1)],
    "reasoning": [user(1), said(1, **thought(1)), user(2), said(2, **thought(2))],
    "inline reasoning": [user(1), said(1, content="<think>\nThought1.\n</think>\n\nSaid1.")],
    "reasoning and a call": [user(1), called(1, **thought(1)), returned(1), said(1, **thought(2))],
}
# After these notes a server is sent other turns than the row's.
_ADAPTED = ("ignores tool", "has no tool turn", "has no system turn", "made in turn")


def save_tokenizer(folder, template, stops):
    """Joins line breaks into one token, as real ones do: that is where a prompt's ids can change."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=330, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(["\n\n"] * 50 + [WORDS] * 4, trainer)
    tokenizer.add_special_tokens(sorted({"<s>", *stops, *_SPECIAL.findall(template)}))
    fast = PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token=stops[0], chat_template=template
    )
    fast.save_pretrained(folder)
    (folder / "generation_config.json").write_text(
        json.dumps({"eos_token_id": fast.convert_tokens_to_ids(stops)})
    )
    return fast


def prepare(folder, rows, max_length=20_000, **settings):
    """`rows` is a file or a list. `folder` holds the tokenizer."""
    with tempfile.TemporaryDirectory() as scratch:
        if isinstance(rows, list):
            (Path(scratch) / "rows.json").write_text(json.dumps(rows))
        source = "rows.json" if isinstance(rows, list) else str(rows)
        spec = DataSpec(**{"train": source, "eval": source} | settings)
        model = ModelSource(name=folder.name, path=folder)
        return Dataset(prepare_data(spec, Path(scratch), [model], max_length)[0])


def answers_in(examples):
    """For each stretch that carries loss, the ids before it and its own."""
    for example in examples:
        start, ids = 0, example.ids.tolist()
        for supervised, run in groupby(example.supervised):
            end = start + len(list(run))
            if supervised:
                yield ids[:start], ids[start:end]
            start = end


def rendered(tokenizer, turns, tools, **options):
    def as_text(call):
        return call | {
            "function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}
        }

    texts = [
        t | {"tool_calls": list(map(as_text, t["tool_calls"]))} if "tool_calls" in t else t for t in turns
    ]
    for given in (turns, texts):
        try:
            text = tokenizer.apply_chat_template(given, tools=tools, tokenize=False, **options)
        except (TemplateError, TypeError):
            continue
        if "{'town'" not in text:
            return text
    return ""


def faults(folder, tokenizer, turns, options, stops=None):
    """What is wrong with how `turns` are trained. Without `stops`, our own stop tokens are believed."""
    tools = TOOLS if any("tool_calls" in turn for turn in turns) else None
    data = prepare(folder, [{"messages": turns, "tools": tools}], template_options=options)
    notes, found = " ".join(data.notes), list(answers_in(data.scoring("eval", 0)))
    stop_ids = tokenizer.convert_tokens_to_ids(stops) if stops else data.stop_ids
    learnt = "".join(tokenizer.decode(ids) for _, ids in found)
    answers = [n for n, turn in enumerate(turns) if turn["role"] == "assistant" and turn.get("weight") != 0]
    wanted = set(re.findall(r"(?:Said|Town|Thought)\d", str([turns[n] for n in answers])))
    excused = ["Thought"] * ("Reasoning in the rows was dropped" in notes) + ["Said0"] * (
        "words beside" in notes
    )
    for word in sorted(wanted | set(re.findall(r"(?:Said|Asked|Returned)\d", str(turns)))):
        if learnt.count(word) != (word in wanted) and not (
            word.startswith(tuple(excused)) and word not in learnt
        ):
            yield f"{word} carries loss {learnt.count(word)} times"
    for _, ids in found:
        if [token in stop_ids for token in ids] != [False] * (len(ids) - 1) + [True]:
            yield f"the model would stop elsewhere in {tokenizer.decode(ids)!r}"
    (question,) = data.questions("eval")
    if "tool_calls" not in turns[answers[-1]] and not re.fullmatch(r"Said\d\.", question.reference):
        yield f"the reference is {question.reference!r}"
    if (
        data.frame.answer(question.prompt, tokenizer.decode(found[-1][1][:-1])).strip()
        != question.reference.strip()
    ):
        yield "a model that had learnt the answer would not match its reference"
    if any(note in notes for note in _ADAPTED):
        return
    for index, (before, ids) in zip(answers, found, strict=True):
        sent = turns[:index]
        if data.thinking == "off":  # then the model wrote none for a client to send back
            sent = [{key: value for key, value in turn.items() if key not in thought(0)} for turn in sent]
        prompt = rendered(tokenizer, sent, tools, add_generation_prompt=True, **options)
        if before != tokenizer.encode(prompt, add_special_tokens=False):
            yield f"turn {index + 1} follows {tokenizer.decode(before)[-200:]!r}, not {prompt[-200:]!r}"
        following = [returned(int(c["id"][4:])) for c in turns[index].get("tool_calls", [])] or [user(9)]
        own = [rendered(tokenizer, turns[: index + 1] + more, tools, **options) for more in ([], following)]
        text = tokenizer.decode(ids)
        has_place = (
            "reasoning" in turns[index] and own[0].startswith(prompt) and "Thought" in own[0][len(prompt) :]
        )
        if has_place and "Thought" not in text:
            switched_off = data.thinking == "off" and "enable_thinking" in tokenizer.chat_template
            if not switched_off:
                yield f"turn {index + 1} lost reasoning that the template has a place for"
        moved = "Thought" in str(turns[index]) or "do not close it" in notes
        if not moved and not any(text in whole for whole in own):
            yield f"{text!r} is not the template's own text"


def check_template(folder, template, stops, *, believes_stops=False):
    """The faults over all conversations, in each thinking mode that the template has."""
    tokenizer = save_tokenizer(folder, template, stops)
    modes = [{}, *({"enable_thinking": on} for on in (True, False) if "enable_thinking" in template)]
    return [
        f"{name} {options or ''}: {fault}"
        for options in modes
        for name, turns in CONVERSATIONS.items()
        for fault in faults(folder, tokenizer, turns, options, None if believes_stops else stops)
    ]


def check_published(name, folder, public_data):
    """Raises if anything is wrong. Returns what the table says of it."""
    template = (public_data / "templates" / f"{name}.jinja").read_text(encoding="utf-8")
    assert check_template(folder, template, STOPS[name]) == []
    data = prepare(folder, public_data / "chat/glaive_toolcall_en_demo.json", eval=0.01)
    splits = data.describe(0, 20_000, "completion")["splits"].values()
    assert sum(split["rows"] for split in splits) == 300
    on = {"enable_thinking": True} if "enable_thinking" in template else {}
    trained = [
        "was dropped" not in " ".join(prepare(folder, [{"messages": turns}], template_options=on).notes)
        for turns in (CONVERSATIONS["reasoning"], [user(1), called(1, **thought(1))])
    ]
    return {
        "tool calls": "as JSON lines" if "ignores tool calls" in " ".join(data.notes) else "its own syntax",
        "thinking by default": data.thinking or "",
        "reasoning is trained": "yes" if trained[0] else "before calls only" if trained[1] else "no",
        "examples from 300 tool rows": str(sum(split["pieces"] for split in splits)),
    }
