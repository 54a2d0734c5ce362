import numpy as np
import pytest
import torch

from tests.tiny import PACKED_ARCHITECTURES, SHAPES
from tests.trainables.scoring.test_generation import OTHER_SHAPES, PROMPTS, RECURRENT_SHAPES, lively_model
from trainables.errors import InputError
from trainables.forward.paths import Reader, forward_for
from trainables.scoring import label_beam, label_choice
from trainables.scoring.decoding import TokenBudget
from trainables.scoring.label_choice import NEGLIGIBLE, label_probabilities
from trainables.scoring.labels import Labels


def labels_of(ids):
    return Labels(names=list(map(str, ids)), ids=ids, ends=[0, 9], by_beam=True)


# All begin alike, and some are the beginning of another.
FEW = labels_of([[4], [4, 5], [4, 5, 6, 7], [4, 8], [4, 6, 5]])
MANY = labels_of(
    [[a, *rest] for a in range(10, 21) for rest in ([], [1], [2], [1, 2], [1, 3], [3, 3, 3], [4])]
)


@torch.no_grad()
def one_pass_each(model, prompt, labels):
    logs = []
    for ids in labels.ids:
        steps = (
            model(torch.tensor([prompt + ids]), use_cache=False).logits[0, len(prompt) - 1 :].log_softmax(-1)
        )
        logs.append(steps[range(len(ids)), ids].sum() + steps[-1, labels.ends].logsumexp(0))
    return dict(zip(labels.names, torch.stack(logs).softmax(0).tolist(), strict=True))


@pytest.mark.parametrize("architecture", [*SHAPES, *OTHER_SHAPES, *RECURRENT_SHAPES])
def test_probabilities_are_those_of_a_plain_pass_for_each_label(architecture):
    model, prompts = lively_model(architecture), PROMPTS[:3]
    expected = [one_pass_each(model, prompt, FEW) for prompt in prompts]
    packs = architecture in PACKED_ARCHITECTURES
    for reader in [None, *([Reader(forward_for(model, torch.float32).cache_of)] if packs else [])]:
        found = label_probabilities(model, prompts, FEW, 4, reader=reader)
        assert found == [pytest.approx(row, rel=2e-3) for row in expected]
        assert all(list(row.values()) == sorted(row.values(), reverse=True) for row in found)


@pytest.mark.parametrize("sureness", [0, 8, 20])
def test_of_many_labels_only_the_negligible_go_unread_and_each_prompt_is_read_once(sureness):
    model, prompts, read = lively_model("llama"), [PROMPTS[2], PROMPTS[4]], []
    model.lm_head.bias = torch.nn.Parameter(
        torch.zeros(300).index_fill(0, torch.tensor([0, 1, 12]), sureness)
    )
    expected = [one_pass_each(model, prompt, MANY) for prompt in prompts]
    model.model.embed_tokens.register_forward_pre_hook(lambda _, ids: read.extend(ids[0].flatten().tolist()))
    found = label_probabilities(model, prompts, MANY, 4)
    assert found == [pytest.approx(row, abs=NEGLIGIBLE) for row in expected]
    assert [next(iter(row)) for row in found] == [max(row, key=row.get) for row in expected]
    assert sum(token >= 30 for token in read) == sum(map(len, prompts))
    if sureness == 20:
        assert sum(token < 30 for token in read) < sum(map(len, MANY.ids)) * len(prompts) / 2


@pytest.mark.parametrize("architecture", ["gpt2", "llama", *RECURRENT_SHAPES])
def test_a_beam_that_drops_nothing_gives_every_labels_probability(architecture, monkeypatch):
    monkeypatch.setattr(label_beam, "WIDTH", len(MANY.ids))
    monkeypatch.setattr(label_beam, "_LEAST_SHARE", 1e-30)
    model = lively_model(architecture)
    found = label_probabilities(model, PROMPTS[1:3], MANY, 4, is_whole=False)
    assert found == [pytest.approx(one_pass_each(model, prompt, MANY), rel=2e-3) for prompt in PROMPTS[1:3]]


@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
def test_behind_a_long_prompt_a_beams_branches_share_one_row(architecture, monkeypatch):
    model, rows = lively_model(architecture), []
    reader = Reader(forward_for(model, torch.float32).cache_of)
    copied = label_probabilities(model, PROMPTS[1:5], MANY, 4, is_whole=False)
    monkeypatch.setattr(label_choice, "LONG_PROMPT", 1)
    model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: rows.append(len(ids[0])))
    shared = label_probabilities(model, PROMPTS[1:5], MANY, 4, reader=reader, is_whole=False)
    assert shared == [pytest.approx(row, rel=2e-3) for row in copied]
    assert max(rows) == 4


def test_a_beam_finds_a_taught_models_label_and_confidence_in_a_few_tokens():
    model, prompts, read = lively_model("llama"), PROMPTS[:5], []
    # Each prompt is taught three labels, the first most often, and the last in another branch.
    taught = [[MANY.ids[n] for n in (7 * row + 3, 7 * row + 3, 7 * row + 4, 70 - row)] for row in range(5)]
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(40):
        for prompt, answers in zip(prompts, taught, strict=True):
            for ids in answers:
                labels = torch.tensor([[-100] * len(prompt) + [*ids, 0]])
                model(torch.tensor([[*prompt, *ids, 0]]), labels=labels).loss.mul(len(ids) + 1).backward()
        optimizer.step()
        optimizer.zero_grad()
    expected = [one_pass_each(model, prompt, MANY) for prompt in prompts]
    model.model.embed_tokens.register_forward_pre_hook(lambda _, ids: read.extend(ids[0].flatten().tolist()))
    found = label_probabilities(model, prompts, MANY, 4, is_whole=False)
    for row, whole, answers in zip(found, expected, taught, strict=True):
        assert next(iter(row)) == max(whole, key=whole.get) == str(answers[0])
        assert row == pytest.approx({label: whole[label] for label in row}, abs=0.01)
    assert len(read) - sum(map(len, prompts)) <= len(prompts) * label_beam.WIDTH * 4


def test_a_rows_labels_are_read_as_one_tree_in_one_pass():
    model, shapes = lively_model("llama"), []
    reader = Reader(forward_for(model, torch.float32).cache_of)
    expected = [one_pass_each(model, prompt, MANY) for prompt in PROMPTS[1:4]]
    found = label_probabilities(model, PROMPTS[1:4], MANY, 4, reader=reader)
    assert found == [pytest.approx(row, abs=NEGLIGIBLE) for row in expected]
    model.model.embed_tokens.register_forward_pre_hook(lambda _, ids: shapes.append(ids[0].shape))
    label_probabilities(model, PROMPTS[1:4], FEW, 4, reader=reader)
    assert len(shapes) == 3  # the prompts, their last tokens, and the labels
    assert shapes[-1] == (3, 6)  # after the 4 that all begin with: 5, 5 6, 5 6 7, 8, 6 and 6 5


def test_passes_halve_when_they_do_not_fit():
    model, budget = lively_model("llama"), TokenBudget(1000)
    expected = label_probabilities(model, PROMPTS[:4], FEW, 4)

    def with_room_for_3_rows(_, ids):
        if len(ids[0]) > 3:
            raise MemoryError

    model.model.embed_tokens.register_forward_pre_hook(with_room_for_3_rows)
    found = label_probabilities(model, PROMPTS[:4], FEW, 4, budget=budget)
    assert budget.halvings
    assert np.allclose(*([list(row.values()) for row in rows] for rows in (found, expected)), atol=1e-5)


def test_a_label_must_fit_behind_the_prompt():
    with pytest.raises(InputError, match="23 tokens and a label of 4 do not fit"):
        label_probabilities(lively_model("gpt2"), [PROMPTS[6]], FEW, 4)
