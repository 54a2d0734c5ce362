"""Planning Llama 3 8B for a card that is not there."""

import json

import pytest
from transformers import Gemma3TextConfig, LlamaConfig, Qwen2Config, Qwen3_5TextConfig, Qwen3Config

import sweeps
from sweeps.config.sweep_file import read_sweep
from sweeps.folder.results import Trial
from sweeps.preflight.preparation import Site, prepare
from sweeps.resources.placement import Machine
from sweeps.scheduling.retries import what_fitted
from tests.shapes import LLAMA_8B
from tests.tiny import tiny_tokenizer
from tests.tiny_sweep import tiny_sweep
from trainables.hardware.gpus import Gpu
from trainables.models.source import ModelSource
from trainables.settings import nested


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    folder = tmp_path_factory.mktemp("8b")
    LlamaConfig(**LLAMA_8B).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    content = tiny_sweep(ModelSource(name="8b", path=folder), precision="auto", batch_size=128, rank=16)
    arms = {"full": {"method": "full"}, "lora": {}, "qlora": {"quantization": "nf4"}}
    return content | {"arms": arms, "resources": {}}


@pytest.mark.parametrize(
    ("card", "workers", "precision", "fitting"),
    [
        ("T4", 1, "fp16", {"qlora": "none"}),
        ("RTX 4090", 1, "bf16", {"lora": "none", "qlora": "none"}),
        ("H100", 1, "bf16", {"full": "none", "lora": "none", "qlora": "none"}),
        ("T4", 4, "fp16", {"lora": "fsdp", "qlora": "ddp"}),
        ("A100 80GB", 8, "bf16", {"full": "fsdp", "lora": "ddp", "qlora": "ddp"}),
    ],
)
def test_the_card_decides_what_fits_and_in_which_precision(sweep, card, workers, precision, fitting):
    plan = sweeps.plan(sweep, {"resources.gpu": card, "resources.workers": workers})
    arms = {name: arm for name, arm in plan["arms"].items() if arm["fits"]}
    assert (plan["precision"], {name: arm["parallel"] for name, arm in arms.items()}) == (precision, fitting)
    assert all(arm["predicted_memory_mb"] < plan["max_memory_mb"] for arm in arms.values())
    assert plan["gpu_hours"] == pytest.approx(workers * plan["seconds"] / 3600)


def test_the_time_is_never_better_than_the_cards_peak_allows(sweep):
    for card, tflops in (("L4", 121), ("H100", 989)):
        arm = sweeps.plan(sweep, {"resources.gpu": card})["arms"]["qlora"]
        assert 1 < arm["seconds_per_trial"] / (arm["flops_per_trial"] / tflops / 1e12) < 4


def test_qlora_is_as_much_slower_than_lora_as_in_torchtunes_runs(sweep):
    """Its README gives 3,083 and 2,413 tokens a second for Llama 3.1 8B on this card."""
    given = {"resources.gpu": "RTX 4090", "train.gradient_checkpointing": True, "train.micro_batch_size": 128}
    arms = sweeps.plan(sweep, given)["arms"]
    ratio = arms["qlora"]["seconds_per_trial"] / arms["lora"]["seconds_per_trial"]
    assert ratio == pytest.approx(3083 / 2413, rel=0.03)


def test_the_default_plan_for_20_000_chats_ships_a_model_that_has_seen_them_all(tmp_path):
    shape = {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36, "head_dim": 128}
    Qwen3Config(**shape, num_attention_heads=32, num_key_value_heads=8).save_pretrained(tmp_path / "qwen")
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
        "{% if add_generation_prompt %}assistant: {% endif %}"
    )
    tokenizer.save_pretrained(tmp_path / "qwen")
    with (tmp_path / "chats.jsonl").open("w") as file:
        for n in range(20_000):
            turns = {
                "user": f"{n} " + "my card " * (8 + n % 7),
                "assistant": f"{n} " + "we can " * (8 + n % 11),
            }
            print(json.dumps({"messages": [{"role": k, "content": v} for k, v in turns.items()]}), file=file)
    given = {"model": str(tmp_path / "qwen"), "resources.gpu": "RTX 4090", "resources.price": 0.4}
    plan = sweeps.plan(tmp_path / "chats.jsonl", given)
    expected, most = plan["expected"], plan["most"]
    assert (plan["rows"]["train"], plan["rows"]["left_out"]) == (16_000, 0)  # a fifth is held out
    assert plan["final_run"]["steps"] >= 16_000 / 8
    assert expected["parts"]["final_run"] >= expected["seconds"] / 3
    assert all(expected["parts"].values())
    assert expected["price"] == pytest.approx(0.4 * expected["seconds"] / 3600)
    assert expected["seconds"] < most["seconds"]
    assert most["parts"]["training"] == pytest.approx(plan["seconds"])


def test_a_card_does_not_go_with_the_cpu(sweep):
    with pytest.raises(sweeps.InputError, match="ask for no CUDA GPU"):
        sweeps.plan(sweep, ["resources.gpu=L4", "resources.device=cpu"])


@pytest.fixture(scope="module")
def on_80_gb():
    return Machine(["cuda"], 8, 1, 64_000, lambda: Gpu(name="H100", memory_mb=80_000, precision="bf16"))


def test_a_trial_starts_from_what_fitted_unless_it_is_much_smaller(sweep, on_80_gb):
    preparation = prepare(read_sweep(sweep), site=Site(planned_for=on_80_gb))
    (point,), fitted = preparation.coverages["lora"].points, {"micro_batch_size": 8}
    retried = Trial(id="lora-01", arm="lora", settings=nested(point), adjusted=fitted, status="finished")
    assert what_fitted(point | {"lr": 1e-4}, [retried], preparation.manifest) == fitted
    assert what_fitted(point | {"batch_size": 16}, [retried], preparation.manifest) == {}
    retried.status = "out_of_memory"
    assert what_fitted(point, [retried], preparation.manifest) == {}


@pytest.mark.parametrize(("optimizer", "reused"), [("adamw", True), ("paged_adamw", False)])
def test_a_worker_that_took_managed_memory_is_not_reused(sweep, on_80_gb, optimizer, reused):
    file = read_sweep(sweep, {"train.optimizer": optimizer})
    assert prepare(file, site=Site(planned_for=on_80_gb)).manifest.placement.reuses_workers == reused


QWEN_1_5B = {
    "hidden_size": 1536,
    "intermediate_size": 8960,
    "num_hidden_layers": 28,
    "num_attention_heads": 12,
    "num_key_value_heads": 2,
    "vocab_size": 151936,
    "tie_word_embeddings": True,
}


def sweep_on(config, folder, **train):
    config.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    content = tiny_sweep(ModelSource(name="absent", path=folder), precision="auto", **train)
    return content | {"resources": {}}


@pytest.mark.parametrize(("card", "weights"), [("RTX 4090", "bf16"), ("L40S", "fp32")])
def test_full_holds_its_weights_in_bf16_only_where_fp32_does_not_fit(tmp_path, card, weights):
    plan = sweeps.plan(sweep_on(Qwen2Config(**QWEN_1_5B), tmp_path, method="full"), {"resources.gpu": card})
    (arm,) = plan["arms"].values()
    assert (arm["fits"], arm["weight_precision"]) == (True, weights)
    assert arm["first_trial"].get("weight_precision", "fp32") == weights
    assert any("bf16 and rounds" in note for note in plan["notes"]) == (weights == "bf16")
    held = sum(arm["memory_mb"][part] for part in ("weights", "optimizer")) * 2**20
    assert held == pytest.approx(3 * 1_543_714_304 * {"bf16": 2, "fp32": 4}[weights])  # the published count


def test_auto_never_takes_fp16_for_a_family_that_overflows_it(tmp_path):
    sweep = sweep_on(Gemma3TextConfig(num_hidden_layers=2), tmp_path)
    on = {card: sweeps.plan(sweep, {"resources.gpu": card}) for card in ("T4", "L4")}
    assert [plan["arms"]["one"]["first_trial"]["precision"] for plan in on.values()] == ["fp32", "bf16"]


def test_a_few_long_rows_do_not_shrink_the_passes_of_the_short_ones(sweep, tmp_path):
    rows = [f"{n} {'zq ' * (300 if n % 50 == 0 else 15)},refund" for n in range(400)]
    (tmp_path / "rows.csv").write_text("\n".join(["text,category", *rows]))
    given = {"data.train": str(tmp_path / "rows.csv"), "train.max_length": 1024, "metrics": ["rouge_l"]}
    card = Machine(["cuda"], 16, 1, 1e6, lambda: Gpu(name="4090", memory_mb=24 * 1024, precision="bf16"))
    preparation = prepare(read_sweep(sweep, given), site=Site(planned_for=card))
    manifest, (point,) = preparation.manifest, preparation.coverages["lora"].points
    assert point["micro_batch_tokens"] > 8 * manifest.workload(point).mean_length
    # The cache of a token takes 128 KiB, and the weights leave over 5 GiB.
    assert 16_000 < manifest.job(point, tmp_path, "trial").generation_tokens < 5 * 2**13


def test_a_recurrent_model_without_its_kernels_is_told_of_them(tmp_path):
    sweep = sweep_on(Qwen3_5TextConfig(num_hidden_layers=4), tmp_path)
    assert any(
        "flash-linear-attention" in note for note in sweeps.plan(sweep, {"resources.gpu": "L4"})["notes"]
    )
