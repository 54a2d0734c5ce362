"""The chunked head and loss: ties, 16-bit arithmetic and tied weights."""

import pytest
import torch

from tests.jobs import first_step, make_job, started
from trainables.forward import head_loss, passes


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
    assert run.trial_model.model.get_input_embeddings().weight.grad.data_ptr() == addresses[-1]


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
