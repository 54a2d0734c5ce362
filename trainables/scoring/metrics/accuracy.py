"""The share of answers that are the reference's label."""

from trainables.scoring.metrics.exact_match import ExactMatch

ACCURACY = ExactMatch("accuracy", reads_labels=True)
