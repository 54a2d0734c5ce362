import gc
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import torch
from peft import IA3Config, LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from torch.multiprocessing.reductions import StorageWeakRef
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from tests.tiny import save_tiny_model
from trainables.capabilities import set_gradient_checkpointing
from trainables.errors import InputError
from trainables.models.quantization.base import dequantized, load_base, weights_digest
from trainables.models.quantization.cache import quantized_weights
from trainables.models.quantization.layer import block_layers, dense_weight
from trainables.models.quantization.spec import Quantization
from trainables.models.source import ModelSource

pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out")

CPU = torch.device("cpu")
IDS = torch.arange(3, 43).view(2, 20)
NF4 = Quantization(format="nf4")
FIGQUANT = Quantization(format="figquant")
FAST = Quantization(format="figquant", figquant_mode="fast")
BITSANDBYTES = [
    NF4,
    Quantization(format="nf4", double_quantization=False),
    Quantization(format="fp4"),
    Quantization(format="int8"),
]
QUANTIZED = [NF4, Quantization(format="int8"), FIGQUANT, FAST]
METHODS = {
    "lora": lambda: LoraConfig(target_modules="all-linear"),
    "rslora": lambda: LoraConfig(target_modules="all-linear", use_rslora=True),
    "dora": lambda: LoraConfig(target_modules="all-linear", use_dora=True),
    "ia3": IA3Config,
}


def label(value):
    if isinstance(value, Quantization):
        return "-".join(str(option) for option in value.model_dump(exclude_none=True).values())
    return str(value)


def adapted(model, method="lora"):
    """The model with adapters that already change its output."""
    wrapped = get_peft_model(model, METHODS[method]())
    torch.manual_seed(1)
    for weight in wrapped.parameters():
        if weight.requires_grad:
            weight.data = torch.randn(weight.shape) * 0.05 + (method == "ia3")
    return wrapped


def gradients(model, autocast=None):
    model.train().zero_grad()
    torch.manual_seed(2)
    with torch.autocast("cpu", autocast, enabled=autocast is not None):
        model(IDS, labels=IDS, use_cache=False).loss.backward()
    return [weight.grad for weight in model.parameters() if weight.requires_grad]


@torch.no_grad()
def logits(model):
    return model.eval()(IDS).logits


def stock(source, quantization, dtype):
    config = BitsAndBytesConfig(load_in_8bit=True)
    if quantization.format != "int8":
        config = BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type=quantization.format,
            bnb_4bit_use_double_quant=quantization.double_quantization,
            bnb_4bit_compute_dtype=dtype,
        )
    model = AutoModelForCausalLM.from_pretrained(
        source.path, dtype=dtype, quantization_config=config, device_map="cpu"
    )
    for layer in model.modules():
        layer.support_avx512bf16_for_cpu = False  # its lossy repacking for inference
    return model


@pytest.mark.parametrize("quantization", BITSANDBYTES, ids=label)
@pytest.mark.parametrize(
    ("architecture", "dtype"), [("gpt2", torch.float32), ("gpt2", torch.bfloat16), ("qwen2", torch.bfloat16)]
)
def test_stock_libraries_give_the_same_logits(tiny_model, tmp_path, architecture, quantization, dtype):
    source = tiny_model(architecture)
    ours = adapted(load_base(source, quantization, dtype, CPU).model)
    ours.save_pretrained(tmp_path)
    theirs = PeftModel.from_pretrained(stock(source, quantization, dtype), tmp_path)
    assert torch.equal(logits(ours), logits(theirs))
    kinds = [{type(layer) for layer in m.modules() if hasattr(layer, "lora_A")} for m in (ours, theirs)]
    assert kinds[0] == kinds[1]


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("quantization", QUANTIZED, ids=label)
@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
def test_gradients_equal_those_on_the_dequantized_model(tiny_model, architecture, quantization, method):
    source = tiny_model(architecture)
    quantized = adapted(load_base(source, quantization, torch.float32, CPU).model, method)
    dense = adapted(dequantized(source, quantization, torch.float32), method)
    torch.testing.assert_close(gradients(quantized), gradients(dense), atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("quantization", QUANTIZED, ids=label)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=label)
def test_evaluating_checkpointing_and_unloading_change_nothing(tiny_model, quantization, dtype):
    model = load_base(tiny_model(), quantization, dtype, CPU).model
    digest, untouched = weights_digest(model), logits(model)
    autocast = None if dtype == torch.float32 else dtype
    # peft's IA3 for bitsandbytes cannot be unloaded.
    for method in ("dora", "ia3", "lora") if quantization.format == "figquant" else ("dora", "lora"):
        wrapped = adapted(model, method)
        before = gradients(wrapped, autocast)
        assert all(gradient.dtype == torch.float32 and gradient.any() for gradient in before)
        logits(wrapped)
        set_gradient_checkpointing(model, True)
        torch.testing.assert_close(gradients(wrapped, autocast), before, atol=0, rtol=0)
        set_gradient_checkpointing(model, False)
        assert weights_digest(wrapped) == digest
        model = wrapped.unload()
        assert weights_digest(model) == digest
        assert torch.equal(logits(model), untouched)


@pytest.mark.parametrize("quantization", QUANTIZED, ids=label)
def test_a_quantized_layer_lets_go_of_its_input(tiny_model, quantization):
    model = load_base(tiny_model("llama"), quantization, torch.float32, torch.device("cpu")).model.train()
    input = 2 * torch.randn(1, 5, 64, requires_grad=True)
    output, memory = model.model.layers[0].mlp.up_proj(input), StorageWeakRef(input.untyped_storage())
    del input
    assert output.requires_grad
    assert memory.expired()


@pytest.mark.parametrize("architecture", ["gpt2", "llama", "qwen2", "gemma2"])
def test_the_rest_of_the_model_is_that_of_from_pretrained(tiny_model, architecture):
    source = tiny_model(architecture)
    model = load_base(source, FIGQUANT, torch.bfloat16, CPU).model
    dense = dequantized(source, FIGQUANT, torch.bfloat16)
    torch.testing.assert_close(logits(model), logits(dense))
    tied = model.lm_head.weight is model.get_input_embeddings().weight
    assert tied == model.config.tie_word_embeddings
    assert not any(weight.requires_grad for weight in model.parameters())


@pytest.mark.parametrize("quantization", QUANTIZED, ids=label)
def test_the_digest_sees_a_change_in_any_stored_tensor(tiny_model, quantization):
    model = load_base(tiny_model(), quantization, torch.float32, CPU).model
    layer = model.transformer.h[1].mlp.c_fc
    digests = [weights_digest(model)]
    for tensor in (*layer.stored().values(), layer.bias, model.lm_head.weight):
        tensor.view(-1)[0] += 1
        digests.append(weights_digest(model))
    assert len(set(digests)) == len(digests)


@pytest.mark.parametrize(
    ("quantization", "bits"),
    [
        (Quantization(), 32),
        (BITSANDBYTES[1], 4 + 32 / 64 + 8 * 16 * 32 / 98304),
        (Quantization(format="int8"), 8 + 2 * 576 * 32 / 98304),
        (FIGQUANT, 4 + 32 / 128 + 8 * 16 * 32 / 98304),
        (FAST, 4 + 32 / 128 + 8 * 16 * 32 / 98304),
    ],
    ids=label,
)
def test_metrics_agree_with_arithmetic(tiny_model, quantization, bits):
    """The tiny GPT-2 has 8 block matrices, with 98,304 weights in 2 × 576 rows."""
    source = tiny_model()
    base = load_base(source, quantization, torch.float32, CPU)
    original = AutoModelForCausalLM.from_pretrained(source.path)
    errors = [
        (dense_weight(layer) - original.get_submodule(name).weight.T).square().mean()
        for name, layer in block_layers(base.model).items()
    ]
    held = (original.num_parameters() - 98304) * 4 + 98304 * (bits / 8 + 4 * (quantization == FAST))
    assert base.metrics == pytest.approx(
        {
            "weights_mb": held / 2**20,
            "serving_mb": ((original.num_parameters() - 98304) * 2 + 98304 * min(bits, 16) / 8) / 2**20,
            "bits_per_weight": bits,
            "quantization_error": torch.stack(errors).mean().item(),
        },
        rel=1e-4,
    )


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SWEEPWRIGHT_CACHE", str(tmp_path / "cache"))
    return lambda: sorted((tmp_path / "cache").rglob("weights.safetensors"))


def test_a_pinned_model_is_quantized_once_for_both_modes(tiny_model, tmp_path, cache):
    folder = shutil.copytree(tiny_model().path, tmp_path / "model")
    source = ModelSource(name="tiny", path=folder, revision="abc")
    first = load_base(source, FIGQUANT, torch.float32, CPU)
    (folder / "model.safetensors").unlink()
    second = load_base(source, FAST, torch.float32, CPU)
    assert torch.equal(logits(first.model), logits(second.model))
    assert len(cache()) == 1


def test_callers_at_the_same_time_share_one_copy(tiny_model, cache):
    source = tiny_model()

    def written(_):
        quantized_weights(source, NF4, torch.float32, CPU)
        return tuple(path.stat().st_ino for path in cache())

    with ThreadPoolExecutor(3) as pool:
        (files,) = set(pool.map(written, range(3)))
    assert len(files) == 1


def test_new_weights_in_the_same_folder_are_quantized_again(tmp_path, cache):
    source = save_tiny_model(tmp_path / "model")
    before = load_base(source, NF4, torch.float32, CPU).metrics["quantization_error"]
    file = source.path / "model.safetensors"
    save_file({name: 2 * weight for name, weight in load_file(file).items()}, file)
    after = load_base(source, NF4, torch.float32, CPU).metrics["quantization_error"]
    assert after == pytest.approx(4 * before)


def test_a_damaged_copy_is_named(tiny_model, cache):
    load_base(tiny_model(), NF4, torch.float32, CPU)
    cache()[0].write_bytes(b"cut short")
    with pytest.raises(InputError, match=r"is damaged.*Delete this folder"):
        load_base(tiny_model(), NF4, torch.float32, CPU)


def test_weights_that_overflow_the_type_are_refused(tmp_path):
    source = save_tiny_model(tmp_path, initializer_range=1e6)
    with pytest.raises(InputError, match=r"c_attn has weights that are not finite in torch\.float16"):
        load_base(source, FIGQUANT, torch.float16, CPU)


def test_a_checkpoint_that_is_already_quantized_is_refused(tiny_model, tmp_path):
    stock(tiny_model(), NF4, torch.float32).save_pretrained(tmp_path)
    with pytest.raises(InputError, match="already quantized"):
        load_base(ModelSource(name="small", path=tmp_path), Quantization(), torch.float32, CPU)


@pytest.mark.skipif(not psutil.LINUX, reason="reads the process's file mappings")
@pytest.mark.parametrize("quantization", [Quantization(), NF4], ids=label)
def test_loading_leaves_no_file_mapped_and_draws_no_random_numbers(tmp_path, cache, quantization):
    source = save_tiny_model(tmp_path / "model")
    state = torch.get_rng_state()
    gc.disable()
    try:
        base = load_base(source, quantization, torch.float32, CPU)
        assert str(tmp_path) not in Path("/proc/self/maps").read_text()
    finally:
        gc.enable()
    assert torch.equal(torch.get_rng_state(), state)
    assert logits(base.model).isfinite().all()


def test_dequantizing_leaves_the_checkpoint_alone(tiny_model):
    file = tiny_model().path / "model.safetensors"
    before = file.read_bytes()
    dequantized(tiny_model(), NF4, torch.float32)
    assert file.read_bytes() == before


def test_the_digest_sees_any_one_bit_and_two_weights_that_swap():
    model = torch.nn.Linear(1201, 1001, dtype=torch.bfloat16).requires_grad_(False)
    bits, seen = model.weight.view(-1).view(torch.int16), {weights_digest(model)}
    for place in (0, 3, 600_001, len(bits) - 1):
        for bit in (1, -(2**15)):
            bits[place] ^= bit
            seen.add(weights_digest(model))
    bits[[0, 4]] = bits[[4, 0]]
    assert len(seen | {weights_digest(model)}) == 10
