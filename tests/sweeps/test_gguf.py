"""What needs no server. tests/engines asks llama.cpp and Ollama."""

import json
from datetime import datetime

import gguf
import pytest
import torch
import transformers

import sweeps
from tests.compatibility.families import save_model
from tests.lookalikes import easy_requests, save_lookalike
from tests.sweeps.test_exporting import loss_by_labels
from tests.tiny import SHAPES, save_tiny_model
from tests.tiny_sweep import tiny_sweep
from trainables.data.finetune.store import Dataset


def trained(base, folder, data=(), steps=1, **more):
    sweep = tiny_sweep(base, method="full", steps=steps, lr=0.002, max_length=256) | more
    sweep["data"] = {"train": easy_requests(folder), "eval": 0.05} | dict(
        data or {"completion": " {category}", "prompt": "{text}"}
    )
    (trial,) = sweeps.train(sweep, out=folder / "run", quiet=True).trials
    assert trial.status == "finished", trial.error
    return folder / "run", Dataset(next((folder / "run/tokens").iterdir())).questions("eval")


def sent(run, file, text):
    """The ids that a server makes of a message, by the file's template and its word on the BOS."""
    fields = gguf.GGUFReader(file).fields
    tokenizer = transformers.AutoTokenizer.from_pretrained(run / "trials/one-01/model")
    options = {"chat_template": fields["tokenizer.chat_template"].contents(), "add_generation_prompt": True}
    prompt = tokenizer.apply_chat_template([{"role": "user", "content": text}], tokenize=False, **options)
    bos = [tokenizer.bos_token_id] * fields["tokenizer.ggml.add_bos_token"].contents()
    return bos + tokenizer.encode(prompt, add_special_tokens=False)


@pytest.mark.parametrize("name", ["gemma3", "llama3_2", "mistral_v2v3", "qwen2_5", "qwen3"])
def test_the_template_writes_the_prompts_of_training_on_a_later_day_too(
    name, public_data, tmp_path, monkeypatch
):
    template = (public_data / "templates" / f"{name}.jinja").read_text()
    base = save_lookalike(tmp_path / "base", "llama", "llama-bpe", template, max_position_embeddings=512)
    data = {"system": "Name it.", "prompt": "Request: {text}\n", "completion": "{category}"}
    run, questions = trained(base, tmp_path, data | {"template_options": {"enable_thinking": False}})
    later = type("Later", (), {"now": lambda: datetime(2040, 1, 1)})
    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", later)
    file = sweeps.export(run, tmp_path / "one.gguf", format="gguf").path
    assert sent(run, file, questions[0].row["text"]) == questions[0].prompt_ids


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"instruction": "Add {}", "output": "no", "system": "Be brief."}, "instruction"),
        ({"question": "Why {}?", "answer": "so"}, "question"),
        ({"prompt": "Count to {}:", "completion": " no"}, "prompt"),
    ],
)
def test_rows_of_a_known_shape_get_the_text_that_training_put_around_them(row, message, tmp_path):
    rows = (json.dumps(row | {message: row[message].format(number)}) for number in range(40))
    (tmp_path / "rows.jsonl").write_text("\n".join(rows))
    base = save_lookalike(tmp_path / "base", "llama", "llama-bpe")
    run, questions = trained(base, tmp_path, {"train": str(tmp_path / "rows.jsonl")})
    done = sweeps.export(run, tmp_path / "out", format="ollama")
    assert not done.notes
    assert sent(run, done.path / "model.gguf", questions[0].row[message]) == questions[0].prompt_ids
    assert "PARAMETER repeat_penalty 1\n" in (done.path / "Modelfile").read_text()


def test_a_model_that_sees_images_is_exported_without_its_tower(tmp_path):
    as_published = {"query_pre_attn_scalar": 16, "layer_types": None, "final_logit_softcapping": None}
    base = save_model(tmp_path / "base", "gemma3", text_config=SHAPES["gemma3_text"] | as_published)
    run, _ = trained(base, tmp_path)
    done = sweeps.export(run, tmp_path / "model.gguf", format="gguf")
    assert done.check.loss == pytest.approx(done.check.trial_loss, abs=1e-4)
    parts = {tensor.name.split(".")[0] for tensor in gguf.GGUFReader(done.path).tensors}
    assert parts == {"token_embd", "blk", "output_norm"}


def test_the_cost_of_a_quantization_is_that_of_the_rounded_weights(tmp_path, monkeypatch):
    base = save_lookalike(tmp_path / "base", "qwen2", "Qwen2")
    run, questions = trained(base, tmp_path, steps=25, metrics=["exact_match"], max_new_tokens=4)
    done = sweeps.export(run, tmp_path / "out", format="gguf", quantize="Q4_0")
    (trial,), cost = sweeps.load_results(run).trials, done.quantization
    model = transformers.AutoModelForCausalLM.from_pretrained(run / "trials/one-01/model")
    for weight in model.parameters():
        if weight.ndim == 2:
            kind = gguf.GGMLQuantizationType["Q8_0" if weight is model.lm_head.weight else "Q4_0"]
            weight.data = torch.from_numpy(gguf.dequantize(gguf.quantize(weight.data.numpy(), kind), kind))
    tokenizer, right = base.tokenizer(), []
    for asked in questions:
        ids = model.generate(torch.tensor([asked.prompt_ids]), max_new_tokens=4)[0, len(asked.prompt_ids) :]
        right.append(tokenizer.decode(ids, skip_special_tokens=True).strip() == asked.reference.strip())
    assert 0 < cost.metrics["exact_match"].before == pytest.approx(trial.metrics["exact_match"])
    assert cost.metrics["exact_match"].after == pytest.approx(sum(right) / len(right))
    loss = cost.metrics["eval_loss"]
    assert loss.after == pytest.approx(loss_by_labels(model, run), abs=1e-3)
    assert loss.after != pytest.approx(loss.before, abs=3e-3)
    assert cost.describe() in (done.path / "README.md").read_text()
    exact = cost.metrics["exact_match"]
    assert exact.lost.low < exact.lost.mean == pytest.approx(exact.before - exact.after)
    assert loss.lost.mean == pytest.approx(loss.after - loss.before)

    monkeypatch.setattr("sweeps.exports.quantization_cost.ANSWER_SECONDS", 0)
    slow = sweeps.export(run, tmp_path / "slow", format="gguf", quantize="Q4_0").quantization
    assert (list(slow.metrics), "The cost in exact_match is unknown" in slow.describe()) == (
        ["eval_loss"],
        True,
    )


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("phi", {}, "whose family is phi. It covers gemma2"),
        ("llama", {"hidden_act": "gelu"}, "its hidden_act is gelu"),
        ("qwen2", {"rope_scaling": {"rope_type": "yarn", "factor": 2.0}}, "its rope_type, yarn"),
    ],
)
def test_what_llama_cpp_would_compute_otherwise_is_refused_by_name(family, changes, message, tmp_path):
    run, _ = trained(save_tiny_model(tmp_path / "base", family, **changes), tmp_path)
    with pytest.raises(sweeps.InputError, match=message):
        sweeps.export(run, tmp_path / "out", format="ollama")
    assert not list(tmp_path.glob("*out*"))


def test_a_token_that_swallows_the_templates_white_space_is_refused(tmp_path):
    base = save_lookalike(tmp_path / "base", "llama", "llama-bpe", "default system")
    content = json.loads((file := base.path / "tokenizer.json").read_text())
    content["added_tokens"][-1]["rstrip"] = True
    file.write_text(json.dumps(content))
    run, _ = trained(base, tmp_path, {"prompt": "{text}", "completion": "{category}", "chat": True})
    with pytest.raises(sweeps.InputError, match="swallows the white space"):
        sweeps.export(run, tmp_path / "out", format="gguf")


def test_an_unknown_tokenizer_and_a_quantization_that_cannot_be_made_are_refused(tmp_path, monkeypatch):
    base = save_tiny_model(tmp_path / "base")
    content = json.loads((file := base.path / "tokenizer.json").read_text())
    content["pre_tokenizer"]["use_regex"] = False
    file.write_text(json.dumps(content))
    run, _ = trained(base, tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    refusals = {
        None: "this model's tokenizer",
        "q4": "Choose from: q8_0",
        "q4_k_m": "llama-quantize on the PATH",
    }
    for kind, message in refusals.items():
        with pytest.raises(sweeps.InputError, match=message):
            sweeps.export(run, tmp_path / "out", format="gguf", quantize=kind)
