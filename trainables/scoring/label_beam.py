"""The likeliest label after a prompt, by a beam search within the labels' tree.

Its cost does not grow with the labels. The probabilities of the labels that it reaches are exact, but their
sum over all labels is estimated: a branch that is dropped is taken to lose as much to tokens outside the
tree as those that were followed. `benchmarks/README.md` says how near that comes to reading every label.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trainables.scoring.decoding import Decoding
from trainables.scoring.label_tree import Floats, LabelTree

WIDTH = 4
# From so many tokens on, copying a prompt for each branch costs more than padding to the widest beam.
LONG_PROMPT = 256
_LEAST_SHARE = 1 / 1024  # of a branch that is worth following. The likeliest of 1,000 labels has more
_log_sum = np.logaddexp.reduce


class _Branch(NamedTuple):
    label: int  # any that lies below it
    log: float  # of the probability of its tokens so far
    parent: int  # its row in the batch before its last token


class _Beam:
    """One prompt's search."""

    def __init__(self, tree: LabelTree, row: int) -> None:
        self._tree, self.branches = tree, [_Branch(0, 0.0, row)]
        self._ended, self._dropped = np.full(len(tree.ids), -np.inf), -np.inf

    def step(self, depth: int, first_row: int, expected: Floats) -> None:
        """`expected` is `narrowed` for a batch in which this beam's branches begin at `first_row`."""
        tree, found = self._tree, list[_Branch]()
        for row, (label, log, _) in enumerate(self.branches, first_row):
            labels = tree.branches(label, depth)
            logs = log + expected[row, tree.steps[labels, depth]]
            found += [_Branch(one, own, row) for one, own in zip(labels.tolist(), logs.tolist(), strict=True)]
        self._dropped += _log_sum([one.log for one in found]) - _log_sum([one.log for one in self.branches])
        going = []
        for one in sorted(found, key=lambda one: -one.log):
            if tree.lengths[one.label] == depth:
                self._ended[one.label] = one.log
            else:
                going.append(one)
        least = np.log(_LEAST_SHARE) + _log_sum([_log_sum(self._ended), *(one.log for one in going)])
        self.branches = [one for one in going[:WIDTH] if one.log >= least]
        self._dropped = _log_sum([self._dropped, *(one.log for one in going[len(self.branches) :])])

    def probabilities(self) -> Floats:
        return np.asarray(np.exp(self._ended - np.logaddexp(_log_sum(self._ended), self._dropped)))


class _SharedRows:
    """Reads a prompt's branches as one tree behind it, so that its keys and values are never copied."""

    def __init__(self, prompts: Decoding, rows: int) -> None:
        self._prompts = prompts
        # For each branch: its prompt's row, and which of the tokens behind that prompt are its own.
        self._rows, self._own = np.arange(rows), np.zeros((rows, 0), bool)

    def logits_after(self, parents: list[int], tokens: Tensor) -> Tensor:
        kept, rows = np.unique(self._rows[parents], return_inverse=True)
        if len(kept) <= self._rows.max():
            self._prompts.keep(kept.tolist())
        places = np.arange(len(rows)) - np.searchsorted(rows, rows)
        width = int(places.max()) + 1
        self._rows, self._own = rows, np.hstack([self._own[parents], np.eye(width, dtype=bool)[places]])
        sees = np.zeros((len(kept), width, self._own.shape[1]), bool)
        sees[rows, places] = self._own
        ids, at = tokens.new_zeros(len(kept), width), (rows.tolist(), places.tolist())
        ids[at] = tokens
        return self._prompts.logits_of_trees(ids, torch.from_numpy(sees).to(ids.device))[at]


def _in_own_rows(prompts: Decoding, parents: list[int], tokens: Tensor) -> Tensor:
    prompts.keep(parents)
    prompts.append(tokens)
    return prompts.next_logits()


def beam_probabilities(prompts: Decoding, tree: LabelTree, *, shares_rows: bool) -> list[Floats]:
    """Return each prompt's probabilities, with 0 for the labels that were not reached."""
    logits = prompts.next_logits()
    beams = [_Beam(tree, row) for row in range(len(logits))]
    after = _SharedRows(prompts, len(logits)).logits_after if shares_rows else partial(_in_own_rows, prompts)
    for depth in range(tree.steps.shape[1]):
        expected, row = tree.narrowed(logits), 0
        for beam in beams:
            if count := len(beam.branches):
                beam.step(depth, row, expected)
            row += count
        if not (branches := [one for beam in beams for one in beam.branches]):
            break
        tokens = torch.tensor([tree.ids[one.label][depth] for one in branches], device=logits.device)
        logits = after([one.parent for one in branches], tokens)
    return [beam.probabilities() for beam in beams]
