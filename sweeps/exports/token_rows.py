"""A trial's train and eval rows, as transformers' trainers take rows that are tokenized already."""

from collections.abc import Iterator

import numpy as np

from sweeps.exports.saved_trial import SavedTrial
from trainables.data.examples import Example
from trainables.tasks import TASKS

Rows = dict[str, Iterator[dict[str, list[int]]]]  # by split
_IGNORED = -100  # the label of a token that carries no loss


def token_rows(saved: SavedTrial) -> Rows:
    settings, data = saved.settings, saved.data
    splits = {
        "train": TASKS[saved.manifest.sweep.task].training(data, settings),
        "validation": data.scoring("eval", settings.max_length),
    }
    return {split: map(_row, examples) for split, examples in splits.items()}


def _row(example: Example) -> dict[str, list[int]]:
    labels = np.where(example.supervised, example.ids, _IGNORED)
    return {"input_ids": example.ids.tolist(), "attention_mask": [1] * len(labels), "labels": labels.tolist()}
