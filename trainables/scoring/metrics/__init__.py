"""Everything that a trial records under a name of ours: losses, costs, and one file for each task metric."""

from trainables.extensions.table import Table
from trainables.scoring.metrics.metric import Cost, Loss, Metric, TaskMetric

METRICS = Table(__name__, Metric, "a metric")
LOSSES = Table(__name__, Loss, "a loss")
COSTS = Table(__name__, Cost, "a cost")
TASK_METRICS = Table(__name__, TaskMetric, "a metric")


def on_split(metric: str, split: str) -> str:
    """The name under which a trial keeps `metric` for `split`."""
    return metric if split == "eval" or metric in COSTS else f"test_{metric.removeprefix('eval_')}"
