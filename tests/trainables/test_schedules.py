import pytest
import torch
import transformers

from tests.jobs import make_job
from trainables.settings import Settings
from trainables.training.loop import run_trial
from trainables.training.pruning import Threshold
from trainables.training.schedules import lr_factor, warmup_steps


@pytest.mark.parametrize(
    ("ours", "theirs", "arguments"),
    [
        ({"schedule": "constant"}, "constant_with_warmup", {}),
        ({"schedule": "linear"}, "linear", {}),
        ({"schedule": "cosine"}, "cosine", {}),
        ({"schedule": "cosine", "final_lr_ratio": 0.1}, "cosine_with_min_lr", {"min_lr_rate": 0.1}),
        ({"schedule": "wsd"}, "warmup_stable_decay", {"num_decay_steps": 8, "decay_type": "linear"}),
    ],
)
def test_after_warmup_the_rate_is_that_of_transformers(ours, theirs, arguments):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    (factor,) = transformers.get_scheduler(theirs, optimizer, 10, 50, arguments).lr_lambdas
    found = [lr_factor(Settings(warmup=10, **ours), step, 50) for step in range(1, 51)]
    assert found[:10] == pytest.approx([step / 10 for step in range(1, 11)])
    assert found[10:] == pytest.approx([factor(step) for step in range(10, 50)])


def test_warmup_is_a_share_below_one_and_steps_from_there():
    assert [warmup_steps(Settings(warmup=warmup), 100) for warmup in (0, 0.07, 0.001, 1, 30)] == [
        0,
        7,
        1,
        1,
        30,
    ]


@pytest.mark.parametrize(("warmup", "pruned_at"), [(0, 4), (3, 6), (0.25, 12), (12, None)])
def test_a_hopeless_trial_gets_its_warmup_twice_over_and_is_never_pruned_at_the_end(
    tiny_model, tmp_path, warmup, pruned_at
):
    rungs = tuple(range(1, 13))
    hopeless = {
        "prunable": True,
        "rungs": rungs,
        "thresholds": dict.fromkeys(rungs, Threshold(final=0, gain=0, length=12)),
    }
    job = make_job(tiny_model(), tmp_path, steps=24, warmup=warmup, lr=1e-12).model_copy(update=hopeless)
    *_, last = run_trial(job)
    assert (last.status, last.step) == (("pruned", pruned_at) if pruned_at else ("finished", 24))
