import pytest

from trainables.scoring.metrics import TASK_METRICS
from trainables.scoring.spec import MetricSpec


@pytest.mark.parametrize(
    ("entry", "name", "direction"),
    [
        *((name, name, "max") for name in TASK_METRICS),
        ({"name": "sql_execution", "context": "schema"}, "sql_execution", "max"),
        ({"function": "own.rules:errors", "direction": "min"}, "errors", "min"),
        ({"function": "own:exact_match", "direction": "max", "name": "strict"}, "strict", "max"),
    ],
)
def test_an_entry_survives_a_round_trip(entry, name, direction):
    metric = MetricSpec.model_validate(entry)
    assert (metric.name, metric.direction) == (name, direction)
    assert MetricSpec.model_validate(metric.model_dump()) == metric


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("exactmatch", "Did you mean exact_match"),
        ("own:grade", "direction: max"),
        ({"function": "own.py:grade", "direction": "max"}, "write own:grade"),
        ({"function": "own", "direction": "max"}, "not module:function"),
        ({"function": "own:eval_loss", "direction": "min"}, "another name"),
        ({"function": "own:rouge_l", "direction": "max"}, "another name"),
        ({"function": "own:f", "direction": "max", "name": "test_f"}, "another name"),
        ({"function": "own:f", "direction": "max", "name": "pass@1"}, "cannot name a metric"),
        ({"name": "token_f1", "direction": "min"}, "Remove its direction"),
        ({"name": "token_f1", "context": "schema"}, "Only sql_execution"),
    ],
)
def test_a_bad_entry_is_refused_with_the_remedy(entry, message):
    with pytest.raises(ValueError, match=message):
        MetricSpec.model_validate(entry)
