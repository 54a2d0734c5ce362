"""The tuned loop computes what a plain padded transformers loop does."""

import copy

import numpy as np
import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from tests.jobs import finish, first_step, make_job, padded_batch, started
from tests.tiny import PACKED_ARCHITECTURES, SHAPES
from trainables.data.examples import Example
from trainables.forward import attention, passes, short_attention
from trainables.forward.micro_batches import MicroBatch
from trainables.forward.paths import forward_for
from trainables.forward.prefixes import Sharing
from trainables.models.adapters import import_peft
from trainables.models.experts import experts_of
from trainables.training.schedules import rows_of_step
from trainables.training.trainer import Trainer
from trainables.training.trial_model import ModelCache

CPU = torch.device("cpu")


def assert_same_gradients(found, wanted, architecture):
    """Rounding grows with a tensor's largest entry, which in two families is large enough to matter."""
    # On Gemma 4, transformers' own eager and SDPA attention differ by 4e-4 of it.
    share = {"gemma4_text": 4e-4, "olmo2": 2e-5}.get(architecture, 0)
    assert found.keys() == wanted.keys()
    for name, gradient in wanted.items():
        slack = 2e-6 + share * gradient.abs().max().item()
        torch.testing.assert_close(found[name], gradient, rtol=1e-4, atol=slack, msg=f"{name}: {{}}".format)


def plain_model(job, weights):
    model = transformers.AutoModelForCausalLM.from_pretrained(job.source.path, attn_implementation="eager")
    if job.settings.method == "lora":
        peft = import_peft()
        conv = job.source.config().model_type == "gpt2"
        layers = [
            n
            for n, m in model.named_modules()
            if type(m).__name__ in ("Linear", "Conv1D") and not n.endswith(("lm_head", "expert_gate"))
        ]
        stacks = [name for name, weight in model.named_parameters() if weight.ndim == 3]
        options = {"target_modules": layers, "target_parameters": stacks, "fan_in_fan_out": conv}
        peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=32, **options))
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
    assert run.forward.name == ("padded" if architecture == "cohere" else "packed")
    plain = plain_model(job, run.weights())
    expected = plain(**padded_batch([run.rows[row] for row in rows_of_step(1, len(run.rows), 5, 0)])).loss
    expected.backward()

    loss, gradients = first_step(run)

    torch.testing.assert_close(loss, expected.detach())
    wanted = {name: parameter.grad for name, parameter in plain.named_parameters() if parameter.requires_grad}
    assert_same_gradients(gradients, wanted, architecture)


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
    rows = Trainer(job, ModelCache()).rows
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


@pytest.mark.parametrize(
    "change", [{"micro_batch_size": 1}, {"micro_batch_tokens": 40}, {"gradient_checkpointing": True}], ids=str
)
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
            run.forward.summed_loss(run.next_micro_batches()[0])
        return sum(sizes)

    assert kept_bytes(True) < kept_bytes(False) / 3


@pytest.mark.parametrize("architecture", PACKED_ARCHITECTURES)
def test_a_packed_row_does_not_see_its_neighbours(tiny_model, tmp_path, architecture):
    run = started(make_job(tiny_model(architecture), tmp_path, dropout=0))
    with run.forward.active():
        alone = run.forward.token_losses(MicroBatch.of([run.rows[0]], CPU))
        behind = run.forward.token_losses(MicroBatch.of([run.rows[1], run.rows[2], run.rows[0]], CPU))
    torch.testing.assert_close(behind[-len(alone) :], alone)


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
    plain, part, looked_up = plain_model(job, run.weights()), MicroBatch.of(branching_rows(), CPU), []
    output = plain(**batch)
    output.loss.backward()
    run.trial_model.model.get_input_embeddings().register_forward_pre_hook(
        lambda _, ids: looked_up.append(ids[0])
    )

    loss = run.stepper.backward(part, len(part.targets))

    assert looked_up[0].numel() == 14 + 12 + 2
    torch.testing.assert_close(loss, output.loss.detach())
    found = {name: parameter.grad for name, parameter in run.trial_model.trainable.items()}
    wanted = {name: parameter.grad for name, parameter in plain.named_parameters() if parameter.requires_grad}
    assert_same_gradients(found, wanted, architecture)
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
        first, second = run.forward.token_losses(MicroBatch.of([run.rows[0]] * 2, CPU)).chunk(2)
    assert not torch.allclose(first, second)


@pytest.mark.parametrize("architecture", PACKED_ARCHITECTURES)
def test_a_pass_as_a_gpu_takes_it_reads_no_value_from_a_tensor(
    tiny_model, tmp_path, monkeypatch, architecture
):
    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            # Experts gather by index. That is tagged for masks; whole numbers make nothing wait.
            if operator is torch.ops.aten.index.Tensor and experts_of(run.trial_model.model):
                assert all(index is None or index.dtype == torch.int64 for index in args[1])
                return operator(*args)
            assert not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operator.tags)
            return operator(*args, **kwargs or {})

    run = started(make_job(tiny_model(architecture), tmp_path))
    run.trial_model.model.config.pad_token_id = 0
    monkeypatch.setattr(Sharing, "of", lambda *_: None)
    monkeypatch.setitem(attention.PackedRows.__init__.__kwdefaults__, "one_call", True)
    (part,) = run.next_micro_batches()
    with Watching():
        loss = run.stepper.backward(part, 1)
    assert loss > 0


def test_rows_that_begin_alike_share_a_pass_unless_dropout_is_on(tiny_model, tmp_path):
    def passes_of(dropout):
        run = started(make_job(tiny_model("gpt2"), tmp_path, dropout=dropout, micro_batch_size=2))
        beginnings = dict(zip(rows_of_step(1, 4, 4, 0), (5, 6, 5, 6), strict=True))
        run.rows = [Example(np.array([beginnings[row], 7, 8]), np.ones(3, dtype=bool)) for row in range(4)]
        return [part.ids[::2].tolist() for part in run.next_micro_batches()]

    assert passes_of(0) == [[5, 5], [6, 6]]
    assert passes_of(0.1) == [[5, 6], [5, 6]]


@pytest.mark.parametrize("method", ["full", "lora"])
def test_a_deep_copy_learns_apart_from_its_original(tiny_model, tmp_path, method):
    run = started(make_job(tiny_model("llama"), tmp_path, method=method))
    _, expected = first_step(run)
    run.trial_model.model.zero_grad()
    run.step = 0
    other, (part,) = (
        forward_for(copy.deepcopy(run.trial_model.model), torch.float32),
        run.next_micro_batches(),
    )
    with other.active():
        (other.summed_loss(part) / len(part.targets)).backward()
    torch.testing.assert_close({name: other.model.get_parameter(name).grad for name in expected}, expected)
    assert all(parameter.grad is None for parameter in run.trial_model.model.parameters())


@pytest.mark.parametrize("method", ["full", "lora"])
def test_flops_agree_with_torchs_own_count_of_the_linear_layers(tiny_model, tmp_path, method):
    run = started(make_job(tiny_model("llama"), tmp_path, method=method, loss_on="all"))
    part = MicroBatch.of([run.rows[0]], CPU)  # one row with loss throughout, so that no work is saved
    in_place = {torch.ops.aten.addmm_: lambda _, left, right, **__: 2 * left.numel() * right[1]}
    with FlopCounterMode(display=False, custom_mapping=in_place) as counter:
        run.stepper.backward(part, 1)
    products = sum(n for op, n in counter.get_flop_counts()["Global"].items() if "bmm" not in str(op))
    ours = run.flops.per_token * len(part.ids) + run.flops.per_target * len(part.targets)
    # Under a frozen embedding, autograd skips the gradient into the first block's q, k and v.
    assert ours == (products if method == "full" else pytest.approx(products, rel=0.07))


def test_compiling_the_stand_in_layers_leaves_the_gradients_unchanged(tiny_model, tmp_path):
    found = []
    for backend in ("eager", "compile"):
        run = started(make_job(tiny_model("llama"), tmp_path, backend=backend))
        found.append((*first_step(run), run.stepper.backend.products))
        run.close()
    torch.testing.assert_close(*found, rtol=1e-4, atol=2e-6)
