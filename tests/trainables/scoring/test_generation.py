import pytest
import torch
from peft import LoraConfig, inject_adapter_in_model
from transformers import AutoConfig, AutoModelForCausalLM

from tests.jobs import LABELS, make_job
from tests.tiny import PACKED_ARCHITECTURES, SHAPES, tiny_tokenizer
from trainables.forward.paths import Reader, forward_for
from trainables.scoring import generation
from trainables.scoring.decoding import TokenBudget, reads_padding
from trainables.scoring.generation import generate, sample_text
from trainables.scoring.spec import MetricSpec
from trainables.training.loop import train
from trainables.training.trainer import Trainer
from trainables.training.trial_model import ModelCache

CONTEXT = 24
PROMPTS = [list(range(30 + length, 30 + 2 * length)) for length in (3, 1, 12, 7, 20, 7, 23, 2, 24, 30)]
OTHER_SHAPES = {
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 4},  # takes no positions
    "mamba": {"hidden_size": 32, "num_hidden_layers": 1},  # keeps no keys and values
}
ATTENDING = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
RECURRENT_SHAPES = {
    "falcon_mamba": OTHER_SHAPES["mamba"],
    "rwkv": {"hidden_size": 32, "num_hidden_layers": 2},
    "recurrent_gemma": ATTENDING | {"lru_width": 32, "num_hidden_layers": 3},
    "lfm2": ATTENDING | {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]},
    "qwen3_5_text": ATTENDING
    | {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]},
}


class Numbers:
    """Shows ids as they are, where a byte-level tokenizer would show many as the same character."""

    eos_token_id = 0

    def __len__(self):
        return 300

    def decode(self, ids, **_):
        return " ".join(map(str, ids))


def lively_model(architecture):
    """Weights large enough that the next token depends on the whole prompt."""
    shape = {**(SHAPES | OTHER_SHAPES | RECURRENT_SHAPES)[architecture], "max_position_embeddings": CONTEXT}
    shape.pop("n_positions", None)
    ends = {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": None}
    config = AutoConfig.for_model(architecture, vocab_size=300, initializer_range=0.3, **ends, **shape)
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(config).eval()


def one_at_a_time(model, prompt, stop_ids, max_new_tokens):
    ids = list(prompt)
    while len(ids) < min(CONTEXT, len(prompt) + max_new_tokens):
        token = model(torch.tensor([ids]), use_cache=False).logits[0, -1].argmax().item()
        if token in stop_ids:
            break
        ids.append(token)
    return Numbers().decode(ids[len(prompt) :])


@pytest.mark.parametrize("architecture", [*SHAPES, *OTHER_SHAPES])
@torch.no_grad()
def test_a_batch_gives_the_answers_of_one_row_at_a_time_without_a_cache(architecture):
    model = lively_model(architecture)
    model.generation_config.update(do_sample=True, repetition_penalty=5.0, min_new_tokens=6)
    stop_ids = list(range(0, 300, 7))
    expected = [one_at_a_time(model, prompt, stop_ids, 8) for prompt in PROMPTS]
    state = torch.get_rng_state()
    assert generate(model, Numbers(), PROMPTS, stop_ids, 8, batch_size=4) == expected
    assert torch.equal(torch.get_rng_state(), state)
    assert len({len(answer.split()) for answer in expected}) > 2


@pytest.mark.parametrize("architecture", RECURRENT_SHAPES)
@torch.no_grad()
def test_padding_changes_no_answer_of_a_recurrent_model(architecture):
    model = lively_model(architecture)
    for parameter in model.parameters():  # biases begin at zero
        parameter += 0.3 * torch.randn_like(parameter)
    expected = [one_at_a_time(model, prompt, [], 4) for prompt in PROMPTS[:4]]
    assert generate(model, Numbers(), PROMPTS[:4], [], 4, batch_size=4) == expected
    assert reads_padding(model) == (architecture not in ("lfm2", "qwen3_5_text"))


@pytest.mark.parametrize("architecture", PACKED_ARCHITECTURES)
@torch.no_grad()
def test_known_beginnings_and_packed_prompts_change_no_answer(architecture):
    model, stop_ids = lively_model(architecture), list(range(0, 300, 7))
    prompts = [*PROMPTS, PROMPTS[2][:9], [*PROMPTS[2][:8], 5, 6]]
    expected = [one_at_a_time(model, prompt, stop_ids, 8) for prompt in prompts]
    # These run on past a stop token, and past the limit.
    endless = [list(map(int, one_at_a_time(model, prompt, [], 10).split())) for prompt in prompts]
    reader = Reader(forward_for(model, torch.float32).cache_of)
    for known in (0, 2, 10):
        begun = [ids[: known + row % 2] for row, ids in enumerate(endless)]
        assert generate(model, Numbers(), prompts, stop_ids, 8, 4, begun=begun, reader=reader) == expected


@pytest.mark.parametrize("architecture", ["gpt2", "llama", "cohere"])
def test_a_trial_generates_only_the_answers_that_leave_the_reference(
    tiny_model, tmp_path, monkeypatch, architecture
):
    monkeypatch.setitem(LABELS, "parcel", LABELS["card"])  # so that a short run gets some answers right
    job = make_job(tiny_model(architecture), tmp_path, method="full", steps=40, batch_size=12, lr=1e-2)
    run, data = Trainer(job, ModelCache()), job.open_data()
    list(train(run))
    greedy, decoded = generation._greedy, []
    monkeypatch.setattr(generation, "_greedy", lambda *given: decoded.extend(given[2]) or greedy(*given))
    scores = run.evaluator.scores("eval", [MetricSpec(name="exact_match")])
    stock = AutoModelForCausalLM.from_pretrained(job.folder / "model")
    room = int(1.25 * max(scores.rows["eval_loss"].weights)) + 1
    for question, found in zip(data.questions("eval"), scores.predictions, strict=True):
        prompt = torch.tensor([question.prompt_ids])
        ids = stock.generate(prompt, do_sample=False, max_new_tokens=room, eos_token_id=data.stop_ids)
        assert found.prediction == run.trial_model.tokenizer.decode(
            ids[0, prompt.shape[1] :], skip_special_tokens=True
        )
    assert len(decoded) == scores.rows["exact_match"].totals.count(0) < len(scores.predictions)


@torch.no_grad()
def test_injected_adapters_take_part():
    model = lively_model("llama")
    before = generate(model, Numbers(), PROMPTS, [0], 4, batch_size=8)
    inject_adapter_in_model(LoraConfig(target_modules=["v_proj"], init_lora_weights=False), model).eval()
    after = generate(model, Numbers(), PROMPTS, [0], 4, batch_size=8)
    assert before != after == [one_at_a_time(model, prompt, [0], 4) for prompt in PROMPTS]


@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
def test_dora_answers_as_peft_does_without_rebuilding_its_matrices(architecture, monkeypatch):
    config = LoraConfig(target_modules="all-linear", use_dora=True, fan_in_fan_out=architecture == "gpt2")
    model = inject_adapter_in_model(config, lively_model(architecture)).eval()
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight += 0.2 * torch.randn_like(weight) * ("lora_" in name or "bias" in name)
        expected = [one_at_a_time(model, prompt, [], 4) for prompt in PROMPTS]
    monkeypatch.delattr("peft.tuners.lora.dora.DoraLinearLayer.forward")
    assert generate(model, Numbers(), PROMPTS, [], 4, batch_size=8) == expected


def test_a_batch_keeps_to_its_tokens_halves_when_they_do_not_fit_and_keeps_no_graph():
    model, passes = lively_model("llama"), []
    expected = generate(model, Numbers(), PROMPTS, [], 4, batch_size=1)

    def with_room_for_30_tokens(_, __, inputs):
        passes.append(inputs["input_ids"].numel())
        assert not torch.is_grad_enabled()
        if passes[-1] > 30:
            raise RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`")

    model.register_forward_pre_hook(with_room_for_30_tokens, with_kwargs=True)
    for budget in (small := TokenBudget(30), large := TokenBudget(1000)):
        assert generate(model, Numbers(), PROMPTS, [], 4, batch_size=8, budget=budget) == expected
    assert small.halvings == 0 < large.halvings
    with pytest.raises(RuntimeError, match="ALLOC_FAILED"):
        generate(model, Numbers(), PROMPTS, [], 4, batch_size=8, budget=TokenBudget(can_shrink=False))


def test_a_sample_slides_past_the_context_and_follows_its_own_seed_alone():
    model = lively_model("gpt2")
    state = torch.get_rng_state()
    first, again, other = (sample_text(model, Numbers(), PROMPTS[-1], 60, seed) for seed in (1, 1, 2))
    assert len(first.split()) == 60
    assert first == again != other
    assert torch.equal(torch.get_rng_state(), state)


def test_a_sample_needs_no_prompt():
    assert sample_text(lively_model("llama"), tiny_tokenizer(), [], 5, seed=0)
