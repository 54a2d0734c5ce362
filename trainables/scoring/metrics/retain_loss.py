"""Forgetting: the loss for each token of `data.retain`. It is the same beside either held-out split."""

from trainables.scoring.metrics.metric import Metric

RETAIN_LOSS = Metric("retain_loss")
