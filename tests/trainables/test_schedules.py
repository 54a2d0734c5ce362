import pytest
import torch
import transformers

from trainables.settings import Settings
from trainables.training.schedules import lr_factor, rung_steps, warmup_steps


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


@pytest.mark.parametrize("warmup", [0, 0.1, 0.3, 0.5, 0.9, 4, 100])
def test_no_rung_lies_in_the_warmup_or_at_the_end(warmup):
    settings = Settings(warmup=warmup)
    for total in range(200):
        assert all(warmup_steps(settings, total) < step < total for step in rung_steps(settings, total))
