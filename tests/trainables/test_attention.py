"""Packed attention and its dropout, against their formulas."""

import pytest
import torch

from trainables.forward import attention, layers, short_attention

CPU = torch.device("cpu")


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
            *by_head, visible, scale=options["scale"], enable_gqa=options.get("enable_gqa", False)
        ).transpose(0, 1)

    inputs = [torch.randn(1, heads, 14, 8) for heads in (4, 2, 2)]
    options = {"packed_rows": attention.PackedRows([5, 1, 8], CPU), "sliding_window": window, "scaling": 0.7}
    expected, _ = attention.packed_attention(None, *inputs, None, **options)
    monkeypatch.setattr(attention, "has_varlen_kernel", lambda _: True)
    monkeypatch.setattr(attention, "varlen_attn", formula)
    torch.testing.assert_close(attention.packed_attention(None, *inputs, None, **options)[0], expected)
    assert len(calls) == 1
