"""The tuned loop computes what a plain padded transformers loop does."""

import copy

import numpy as np
import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from tests.jobs import finish, make_job, padded_batch
from tests.tiny import SHAPES
from trainables import attention, fused_lora, head_loss, layers, passes, short_attention
from trainables.batches import Part, rows_of_step
from trainables.examples import Example
from trainables.forward import PACKED_ARCHITECTURES, forward_for
from trainables.learner import Shelf, import_peft
from trainables.prefixes import Sharing
from trainables.run import Run

CPU = torch.device("cpu")


def started(job):
    run = Run(job, Shelf())
    for name, weight in run.weights().items():
        if "lora_B" in name:  # zero at first, which would leave A without a gradient
            weight.normal_(std=0.05, generator=torch.Generator().manual_seed(1))
    return run


def first_step(run):
    parts = run.next_parts()
    targets = sum(len(part.targets) for part in parts)
    loss = sum(run.backward(part, targets) for part in parts)
    return loss, {name: parameter.grad for name, parameter in run.learner.trainable.items()}


def plain_model(job, weights):
    model = transformers.AutoModelForCausalLM.from_pretrained(job.source.path, attn_implementation="eager")
    if job.settings.method == "lora":
        peft = import_peft()
        conv = job.source.config().model_type == "gpt2"
        peft.get_peft_model(
            model, peft.LoraConfig(r=4, lora_alpha=32, target_modules="all-linear", fan_in_fan_out=conv)
        )
    assert not model.load_state_dict(copy.deepcopy(weights), strict=False).unexpected_keys
    return model.eval()


def test_every_packed_architecture_is_among_those_tested():
    assert set(PACKED_ARCHITECTURES) < set(SHAPES)


@pytest.mark.parametrize("method", ["full", "lora"])
@pytest.mark.parametrize("architecture", SHAPES)
def test_loss_and_gradients_equal_a_padded_transformers_step(
    tiny_model, tmp_path, monkeypatch, architecture, method
):
    monkeypatch.setitem(passes.CHUNK_LOGITS, "cpu", 320 * 2)  # several chunks
    monkeypatch.setattr(short_attention, "QUERY_TILE", 5)
    job = make_job(
        tiny_model(architecture), tmp_path, method=method, dropout=0, batch_size=5, micro_batch_size=3
    )
    run = started(job)
    assert run.forward.name == ("padded" if architecture == "granite" else "packed")
    plain = plain_model(job, run.weights())
    expected = plain(**padded_batch([run.rows[row] for row in rows_of_step(1, len(run.rows), 5, 0)])).loss
    expected.backward()

    loss, gradients = first_step(run)

    torch.testing.assert_close(loss, expected.detach())
    wanted = {name: parameter.grad for name, parameter in plain.named_parameters() if parameter.requires_grad}
    torch.testing.assert_close(gradients, wanted, rtol=1e-4, atol=2e-6)


@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
def test_a_whole_run_follows_a_plain_loop_with_adamw_and_clipping(tiny_model, tmp_path, architecture):
    settings = {
        "method": "full",
        "dropout": 0,
        "schedule": "constant",
        "warmup": 0,
        "clip": 0.5,
        "weight_decay": 0.1,
    }
    job = make_job(
        tiny_model(architecture), tmp_path, steps=12, batch_size=5, **settings
    )  # a short batch at step 10
    rows = Run(job, Shelf()).rows
    plain = plain_model(job, {})
    groups = [
        {"params": [p for p in plain.parameters() if p.ndim == dimensions], "weight_decay": decay}
        for dimensions, decay in ((2, 0.1), (1, 0.0))
    ]
    optimizer, expected = torch.optim.AdamW(groups, lr=3e-3), {}
    for step in range(1, 13):
        loss = plain(**padded_batch([rows[row] for row in rows_of_step(step, len(rows), 5, 0)])).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
        expected[step] = loss.item()

    assert finish(job)[1] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("change", [{"micro_batch_size": 1}, {"gradient_checkpointing": True}], ids=str)
@pytest.mark.parametrize("method", ["full", "lora"])
def test_saving_memory_leaves_the_gradients_unchanged(tiny_model, tmp_path, method, change):
    usual, saving = (
        first_step(started(make_job(tiny_model("llama"), tmp_path, method=method, **extra)))
        for extra in ({}, change)
    )
    torch.testing.assert_close(saving, usual, rtol=1e-4, atol=2e-6)


def test_gradient_checkpointing_keeps_fewer_activations(tiny_model, tmp_path):
    def kept_bytes(checkpointing):
        run, sizes = (
            started(make_job(tiny_model("llama"), tmp_path, gradient_checkpointing=checkpointing)),
            [],
        )
        hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.nbytes) or t, lambda t: t)
        with hooks, run.forward.active():
            run.forward.summed_loss(run.next_parts()[0])
        return sum(sizes)

    assert kept_bytes(True) < kept_bytes(False) / 3


@pytest.mark.parametrize("architecture", PACKED_ARCHITECTURES)
def test_a_packed_row_does_not_see_its_neighbours(tiny_model, tmp_path, architecture):
    run = started(make_job(tiny_model(architecture), tmp_path, dropout=0))
    with run.forward.active():
        alone = run.forward.token_losses(Part.of([run.rows[0]], CPU))
        behind = run.forward.token_losses(Part.of([run.rows[1], run.rows[2], run.rows[0]], CPU))
    torch.testing.assert_close(behind[-len(alone) :], alone)


@pytest.mark.parametrize("options", [{}, {"sliding_window": 3}, {"softcap": 0.5}], ids=str)
def test_the_one_call_attention_of_gpus_equals_the_row_by_row_one(options):
    torch.manual_seed(0)
    inputs = [torch.randn(1, heads, 14, 8, requires_grad=True) for heads in (4, 2, 2)]
    found = []
    for one_call in (False, True):
        rows = attention.PackedRows([5, 1, 8], CPU, one_call=one_call)
        output, _ = attention.packed_attention(None, *inputs, None, packed_rows=rows, **options)
        found.append([output, *torch.autograd.grad(output.square().sum(), inputs)])
    torch.testing.assert_close(*found)


def branching_rows():
    """Rows that part late or early, repeat another with other loss, lie inside another, or stand alone."""
    stem = list(range(10, 22))
    texts = [[*stem, 1, 2, 3], [*stem, 1, 4], [*stem, 1, 4], stem[:7], [5, *stem], [*stem[:3], 6, 7, 8], stem]
    starts = [1, 1, 9, 2, 4, 1, 11]
    return [Example(np.array(ids), np.arange(len(ids)) >= at) for ids, at in zip(texts, starts, strict=True)]


@pytest.mark.parametrize("short_row", [0, 384], ids=["long", "short"])
@pytest.mark.parametrize("method", ["full", "lora"])
@pytest.mark.parametrize("architecture", PACKED_ARCHITECTURES)
def test_rows_that_begin_alike_are_computed_once_to_the_same_effect(
    tiny_model, tmp_path, monkeypatch, architecture, method, short_row
):
    monkeypatch.setattr(attention, "SHORT_ROW", short_row)
    job = make_job(tiny_model(architecture), tmp_path, method=method, dropout=0, gradient_checkpointing=True)
    run, batch = started(job), padded_batch(branching_rows())
    plain, part, looked_up = plain_model(job, run.weights()), Part.of(branching_rows(), CPU), []
    output = plain(**batch)
    output.loss.backward()
    run.learner.model.get_input_embeddings().register_forward_pre_hook(
        lambda _, ids: looked_up.append(ids[0])
    )

    loss = run.backward(part, len(part.targets))

    assert looked_up[0].numel() == 14 + 12 + 2
    torch.testing.assert_close(loss, output.loss.detach())
    found = {name: parameter.grad for name, parameter in run.learner.trainable.items()}
    wanted = {name: parameter.grad for name, parameter in plain.named_parameters() if parameter.requires_grad}
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=2e-6)
    logits = output.logits[:, :-1][batch["labels"][:, 1:] >= 0]
    with run.forward.active():
        losses = run.forward.token_losses(part)
    torch.testing.assert_close(
        losses, torch.nn.functional.cross_entropy(logits, part.targets, reduction="none")
    )


@pytest.mark.parametrize(
    ("architecture", "noise"), [("gpt2", "dropout"), ("llama", "dropout"), ("llama", "adapter_dropout")]
)
def test_under_dropout_equal_rows_get_noise_of_their_own(tiny_model, tmp_path, architecture, noise):
    run = started(make_job(tiny_model(architecture), tmp_path, **{noise: 0.3}))
    with run.forward.active():
        first, second = run.forward.token_losses(Part.of([run.rows[0]] * 2, CPU)).chunk(2)
    assert not torch.allclose(first, second)


@pytest.mark.parametrize("rate", [0.1, 0.75])
def test_dropout_drops_its_share_independently_and_keeps_the_mean(rate):
    torch.manual_seed(0)
    output = layers.Dropout(rate)(torch.ones(400_001))
    assert output.unique().tolist() == pytest.approx([0, 1 / (1 - rate)])
    dropped = (output[:-1] == 0).view(-1, 4).float()  # the four values of one draw
    expected = torch.full((4, 4), rate**2).fill_diagonal_(rate)
    torch.testing.assert_close(dropped.T @ dropped / len(dropped), expected, atol=0.005, rtol=0)


def test_attention_with_dropout_equals_the_formula_with_the_same_noise(monkeypatch):
    torch.manual_seed(0)
    noise = layers.dropout_noise(torch.empty(3, 9, 9), 0.3)
    monkeypatch.setattr(short_attention, "dropout_noise", lambda like, rate: noise)
    query, key, value = inputs = [torch.randn(1, 3, 9, 8, requires_grad=True) for _ in range(3)]
    scores = query @ key.mT / 8**0.5 + torch.full((9, 9), -torch.inf).triu(1)
    expected = ((scores.softmax(-1) * noise) @ value).transpose(1, 2)
    rows = attention.PackedRows([9], CPU)
    output, _ = attention.packed_attention(None, *inputs, None, packed_rows=rows, dropout=0.3)
    torch.testing.assert_close(
        *([x, *torch.autograd.grad(x.square().sum(), inputs)] for x in (output, expected))
    )


@pytest.mark.parametrize("window", [None, 3])
def test_the_variable_length_kernel_is_asked_for_the_same_attention(monkeypatch, window):
    """The kernel needs a GPU. Here torch checks the arguments, and its documented formula stands in."""
    kernel, calls = attention.varlen_attn, []

    def formula(query, key, value, starts, key_starts, *longest, **options):
        calls.append(
            kernel(*(t.to("meta") for t in (query, key, value, starts, key_starts)), *longest, **options)
        )
        assert (starts.dtype, longest) == (torch.int32, (8, 8))
        places, (left, right) = torch.arange(len(query)), options["window_size"]
        row, back = torch.bucketize(places, starts, right=True), places[:, None] - places
        visible = (row[:, None] == row) & (back >= -right) & ((back <= left) | (left < 0))
        by_head = (tensor.transpose(0, 1) for tensor in (query, key, value))
        return torch.nn.functional.scaled_dot_product_attention(
            *by_head, visible, scale=options["scale"], enable_gqa=options["enable_gqa"]
        ).transpose(0, 1)

    inputs = [torch.randn(1, heads, 14, 8) for heads in (4, 2, 2)]
    options = {"packed_rows": attention.PackedRows([5, 1, 8], CPU), "sliding_window": window, "scaling": 0.7}
    expected, _ = attention.packed_attention(None, *inputs, None, **options)
    monkeypatch.setattr(attention, "has_varlen_kernel", lambda _: True)
    monkeypatch.setattr(attention, "varlen_attn", formula)
    torch.testing.assert_close(attention.packed_attention(None, *inputs, None, **options)[0], expected)
    assert len(calls) == 1


@pytest.mark.parametrize("architecture", PACKED_ARCHITECTURES)
def test_a_pass_as_a_gpu_takes_it_reads_no_value_from_a_tensor(
    tiny_model, tmp_path, monkeypatch, architecture
):
    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            assert not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operator.tags)
            return operator(*args, **kwargs or {})

    run = started(make_job(tiny_model(architecture), tmp_path))
    run.learner.model.config.pad_token_id = 0
    monkeypatch.setattr(Sharing, "of", lambda *_: None)
    monkeypatch.setitem(attention.PackedRows.__init__.__kwdefaults__, "one_call", True)
    (part,) = run.next_parts()
    with Watching():
        loss = run.backward(part, 1)
    assert loss > 0


@pytest.mark.parametrize("quantization", ["nf4", "figquant"])
def test_the_fused_adapter_on_a_quantized_base_equals_pefts(tiny_model, tmp_path, monkeypatch, quantization):
    job = make_job(tiny_model("llama"), tmp_path, quantization=quantization)
    run = started(job)
    assert len(fused_lora.fusable_layers(run.learner.model)) == 14
    fused = first_step(run)
    monkeypatch.setattr(fused_lora, "fusable_layers", lambda _: [])
    torch.testing.assert_close(fused, first_step(started(job)), rtol=1e-4, atol=2e-6)


@pytest.mark.parametrize(
    "settings",
    [{}, {"quantization": "nf4"}, {"gradient_checkpointing": True}, {"precision": "bf16"}],
    ids=str,
)
@pytest.mark.parametrize("architecture", ["gpt2", "qwen2"])
def test_fused_dora_equals_pefts(tiny_model, tmp_path, monkeypatch, architecture, settings):
    def step(**more):
        job = make_job(tiny_model(architecture), tmp_path, method="dora", dropout=0, **settings | more)
        run, chance = started(job), torch.Generator().manual_seed(2)
        for name, weight in run.learner.model.named_parameters():
            if name.endswith("base_layer.bias") or "lora_A" in name:
                weight.detach().copy_(0.1 * torch.randn(weight.shape, generator=chance))
        loss, gradients = first_step(run)
        flat = torch.cat([gradient.flatten() for gradient in gradients.values()])
        return len(fused_lora.fusable_layers(run.learner.model)), loss, flat

    layers_fused, loss, gradient = step()
    monkeypatch.setattr(fused_lora, "fusable_layers", lambda _: [])
    _, exact_loss, exact = step(precision="fp32")
    tolerance = 0.03 if "precision" in settings else 1e-4
    assert layers_fused == {"gpt2": 8, "qwen2": 14}[architecture]
    assert loss.item() == pytest.approx(exact_loss.item(), rel=tolerance / 10)
    assert (gradient - exact).norm() < tolerance * exact.norm()


def test_rows_that_begin_alike_share_a_pass_unless_dropout_is_on(tiny_model, tmp_path):
    def passes_of(dropout):
        run = started(make_job(tiny_model("gpt2"), tmp_path, dropout=dropout, micro_batch_size=2))
        beginnings = dict(zip(rows_of_step(1, 4, 4, 0), (5, 6, 5, 6), strict=True))
        run.rows = [Example(np.array([beginnings[row], 7, 8]), np.ones(3, dtype=bool)) for row in range(4)]
        return [part.ids[::2].tolist() for part in run.next_parts()]

    assert passes_of(0) == [[5, 5], [6, 6]]
    assert passes_of(0.1) == [[5, 6], [5, 6]]


@pytest.mark.parametrize("method", ["full", "lora"])
def test_a_deep_copy_learns_apart_from_its_original(tiny_model, tmp_path, method):
    run = started(make_job(tiny_model("llama"), tmp_path, method=method))
    _, expected = first_step(run)
    run.learner.model.zero_grad()
    run.step = 0
    other, (part,) = forward_for(copy.deepcopy(run.learner.model), torch.float32), run.next_parts()
    with other.active():
        (other.summed_loss(part) / len(part.targets)).backward()
    torch.testing.assert_close({name: other.model.get_parameter(name).grad for name in expected}, expected)
    assert all(parameter.grad is None for parameter in run.learner.model.parameters())


def test_a_tie_is_not_the_likeliest_token():
    hidden, weight = torch.tensor([[0.0], [1.0], [1.0]]), torch.tensor([[1.0], [2.0]])
    scores = head_loss.token_scores(hidden, weight, torch.tensor([1, 1, 0]), None, torch.float32)
    assert scores.likeliest.tolist() == [False, True, False]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_the_heads_16_bit_gradient_adds_up_over_chunks_and_pieces(monkeypatch, dtype):
    monkeypatch.setitem(passes.CHUNK_LOGITS, "cpu", 100)
    monkeypatch.setattr(head_loss, "CACHED_WEIGHTS", 8 * 7)
    torch.manual_seed(0)
    inputs = [(0.5 * torch.randn(rows, 8)).requires_grad_() for rows in (20, 50)]
    targets, counts = torch.randint(50, (20,)), torch.randint(1, 4, (20,))
    exact = (
        torch.nn.functional.cross_entropy(inputs[0] @ inputs[1].T, targets, reduction="none") @ counts.float()
    )
    found = head_loss.summed_loss(*inputs, targets, None, dtype, counts)
    torch.testing.assert_close(*(torch.autograd.grad(x, inputs) for x in (found, exact)), atol=0.05, rtol=0)


def test_a_tied_heads_gradient_is_not_copied_to_take_the_embeddings(tiny_model, tmp_path, monkeypatch):
    add_product, addresses = head_loss._add_product, []

    def noting_the_address(*arguments):
        total = add_product(*arguments)
        addresses.append(total.data_ptr())
        return total

    monkeypatch.setattr(head_loss, "_add_product", noting_the_address)
    run = started(make_job(tiny_model("gpt2"), tmp_path, method="full"))
    first_step(run)
    assert run.learner.model.get_input_embeddings().weight.grad.data_ptr() == addresses[-1]


def test_bf16_losses_survive_logits_far_from_zero():
    torch.manual_seed(0)
    hidden, weight = torch.randn(64, 32).bfloat16(), (0.3 * torch.randn(500, 32)).bfloat16()
    hidden[:, 0], weight[:, 0] = -100, 1  # as in GPT-2
    targets = torch.randint(500, (64,))
    exact = torch.nn.functional.cross_entropy(hidden.double() @ weight.double().T, targets, reduction="none")
    found = head_loss.token_scores(hidden, weight, targets, None, torch.bfloat16).losses
    torch.testing.assert_close(found.double(), exact, atol=0.02, rtol=0)


def test_the_heads_gradient_does_not_overflow_in_fp16():
    hidden, weight = torch.full((600, 4), 200.0), torch.zeros(10, 4, requires_grad=True)
    head_loss.summed_loss(hidden, weight, torch.zeros(600, dtype=torch.long), None, torch.float16).backward()
    torch.testing.assert_close(weight.grad[0], torch.full((4,), -0.9 * 600 * 200), rtol=2e-3, atol=0)


@pytest.mark.parametrize("method", ["full", "lora"])
def test_flops_agree_with_torchs_own_count_of_the_linear_layers(tiny_model, tmp_path, method):
    run = started(make_job(tiny_model("llama"), tmp_path, method=method, loss_on="all"))
    part = Part.of([run.rows[0]], CPU)  # one row with loss throughout, so that no work is saved
    in_place = {torch.ops.aten.addmm_: lambda _, left, right, **__: 2 * left.numel() * right[1]}
    with FlopCounterMode(display=False, custom_mapping=in_place) as counter:
        run.backward(part, 1)
    products = sum(n for op, n in counter.get_flop_counts()["Global"].items() if "bmm" not in str(op))
    ours = run.flops.per_token * len(part.ids) + run.flops.per_target * len(part.targets)
    # Under a frozen embedding, autograd skips the gradient into the first block's q, k and v.
    assert ours == (products if method == "full" else pytest.approx(products, rel=0.07))


def test_compiling_the_stand_in_layers_leaves_the_gradients_unchanged(tiny_model, tmp_path):
    found = []
    for backend in ("eager", "compile"):
        run = started(make_job(tiny_model("llama"), tmp_path, backend=backend))
        found.append((*first_step(run), run.backend.products))
        run.close()
    torch.testing.assert_close(*found, rtol=1e-4, atol=2e-6)
