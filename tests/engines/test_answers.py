"""A real llama.cpp and a real Ollama answer as `predict` does, for every family that is covered."""

import subprocess

import pytest
import torch
import transformers

import sweeps
from sweeps.exports.gguf_file.architectures import GGUF_ARCHITECTURES
from tests.engines.servers import llama_server, ollama_server
from tests.lookalikes import easy_requests, save_lookalike
from tests.tiny_sweep import tiny_sweep
from trainables.data.finetune.store import Dataset

PLAIN = {}
CHAT = {"chat": True, "prompt": "{text}", "completion": "{category}"}
AWKWARD = 'Say """one""" of {{these}},\u00a0café \\n {{{{ .Prompt }}}} "ok"'
CASES = {
    "gpt2": ("gpt-2", None, PLAIN),
    "llama": ("llama-bpe", "dated", CHAT | {"system": "Name the intent.", "prompt": "Request: {text}\n"}),
    "mistral": ("Llama", None, PLAIN | {"system": AWKWARD, "chat": False}),
    "gemma2": ("Llama", "no system", CHAT),
    "gemma3_text": ("Gemma", "no system", CHAT | {"system": "Name the intent."}),
    "granite": ("smollm", None, CHAT),
    "olmo2": ("dbrx", "default system", CHAT | {"system": AWKWARD}),
    "qwen2": ("Qwen2", "default system", CHAT),
    "qwen3": ("Qwen2", "thinks", CHAT | {"template_options": {"enable_thinking": False}}),
    "smollm3": ("tekken", None, PLAIN),
}
ROOM = 12


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    with ollama_server(tmp_path_factory.mktemp("ollama")) as server:
        yield server


def trained(folder, family, **shape):
    kind, template, data = CASES[family]
    base = save_lookalike(folder / "base", family, kind, template, **shape)
    sweep = tiny_sweep(base, method="full", steps=40, batch_size=6, lr=0.002, max_length=160)
    sweep["data"] |= data | {"train": easy_requests(folder), "eval": 0.05}
    sweep |= {"metrics": ["exact_match"], "max_new_tokens": ROOM}
    (trial,) = sweeps.train(sweep, out=folder / "run", quiet=True).trials
    assert trial.status == "finished", trial.error
    return folder / "run", list(Dataset(next((folder / "run/tokens").iterdir())).questions("eval"))


def predicted(run, questions):
    return [row["answer"].strip() for row in sweeps.predict(run, [asked.row["text"] for asked in questions])]


@torch.no_grad()
def likeliest_first_tokens(run, questions):
    """The log-probabilities of the three, by transformers."""
    model = transformers.AutoModelForCausalLM.from_pretrained(
        run / "trials/one-01/model", attn_implementation="eager"
    )
    logits = [model(torch.tensor([asked.prompt_ids])).logits[0, -1] for asked in questions]
    return torch.stack(logits).log_softmax(-1).topk(3).values


def first_logprobs(by_answer):
    return torch.tensor([[top["logprob"] for top in tokens[0]["top_logprobs"]] for tokens in by_answer])


def said(text):
    return [{"role": "user", "content": text}]


def create(ollama, folder, name):
    done = subprocess.run(
        ["ollama", "create", name], cwd=folder, env=ollama.env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


def ask_ollama(ollama, name, messages, **more):
    return ollama.ask(
        "/api/chat", model=name, messages=messages, stream=False, options={"num_thread": 1}, **more
    )


def rendered(ollama, name, messages):
    return ask_ollama(ollama, name, messages, _debug_render_only=True)["_debug_info"]["rendered_template"]


@pytest.mark.parametrize("family", GGUF_ARCHITECTURES)
def test_both_read_the_tokens_of_training_and_answer_as_predict_does(family, ollama, tmp_path):
    run, questions = trained(tmp_path, family)
    answers, logprobs = predicted(run, questions), likeliest_first_tokens(run, questions)
    assert len(set(answers)) > 1
    folder = sweeps.export(run, tmp_path / "out", format="ollama").path
    requests = [said(asked.row["text"]) for asked in questions]

    with llama_server(folder / "model.gguf", tmp_path) as server:
        for messages, asked in zip(requests, questions, strict=True):
            prompt = server.ask("/apply-template", messages=messages)["prompt"]
            assert server.ask("/tokenize", content=prompt, add_special=True)["tokens"] == asked.prompt_ids
        text = "In 2024 it's 12345 euros,  isn't it?\n\nYes: McDonald's HTTPServer 退款"
        tokenizer = transformers.AutoTokenizer.from_pretrained(run / "trials/one-01/model")
        ids = server.ask("/tokenize", content=text)["tokens"]
        assert ids[4:] == tokenizer.encode(text)[4 - len(ids) :]
        options = {"max_tokens": ROOM, "logprobs": True, "top_logprobs": 3}
        replies = [
            server.ask("/v1/chat/completions", messages=one, **options)["choices"][0] for one in requests
        ]
    assert [reply["message"]["content"].strip() for reply in replies] == answers
    found = first_logprobs(reply["logprobs"]["content"] for reply in replies)
    torch.testing.assert_close(found, logprobs, atol=0.03, rtol=0)

    create(ollama, folder, family)
    replies = [ask_ollama(ollama, family, one, logprobs=True, top_logprobs=3) for one in requests]
    assert [reply["prompt_eval_count"] for reply in replies] == [len(asked.prompt_ids) for asked in questions]
    assert [reply["message"]["content"].strip() for reply in replies] == answers
    torch.testing.assert_close(
        first_logprobs(reply["logprobs"] for reply in replies), logprobs, atol=0.03, rtol=0
    )
    command = {
        "model": family,
        "prompt": questions[0].row["text"],
        "stream": False,
        "options": {"num_thread": 1},
    }
    assert ollama.ask("/api/generate", **command)["response"].strip() == answers[0]  # as `ollama run` asks


def test_a_conversation_with_a_system_prompt_of_its_own_is_written_as_by_the_models_template(
    ollama, tmp_path
):
    run, _ = trained(tmp_path, "qwen2")
    folder = sweeps.export(run, tmp_path / "out", format="ollama").path
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "base")
    turns = [*said("one"), {"role": "assistant", "content": "two"}, *said("three")]
    create(ollama, folder, "turns")
    with llama_server(folder / "model.gguf", tmp_path) as server:
        for messages in (turns, [{"role": "system", "content": AWKWARD}, *turns]):
            text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
            assert server.ask("/apply-template", messages=messages)["prompt"] == text
            assert rendered(ollama, "turns", messages) == text


@pytest.mark.parametrize("kind", ["q4_0", "q4_k_m"])
def test_a_quantized_file_loads_in_both_and_scores_as_reported(kind, ollama, tmp_path):
    run, questions = trained(tmp_path, "smollm3", hidden_size=256, initializer_range=0.02)
    done = sweeps.export(run, tmp_path / "out", format="ollama", dtype="bf16", quantize=kind)
    assert done.quantization.size_mb.after < 0.5 * done.quantization.size_mb.before
    create(ollama, done.path, kind)
    # Rows of plain text stand alone, so earlier turns are left out.
    earlier = [*said("one"), {"role": "assistant", "content": "two"}]
    requests = [[*earlier, *said(asked.row["text"])] for asked in questions]
    assert rendered(ollama, kind, requests[0]) == questions[0].prompt
    with llama_server(done.path / "model.gguf", tmp_path) as server:
        by_llama = [
            server.ask("/v1/chat/completions", messages=one, max_tokens=ROOM)["choices"][0]
            for one in requests
        ]
    for replies in (by_llama, [ask_ollama(ollama, kind, one) for one in requests]):
        pairs = zip(replies, questions, strict=True)
        right = [reply["message"]["content"].strip() == asked.reference.strip() for reply, asked in pairs]
        assert 0 < sum(right) / len(right) == pytest.approx(done.quantization.metrics["exact_match"].after)
