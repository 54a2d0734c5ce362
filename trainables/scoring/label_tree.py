"""A sweep's labels as a tree of tokens."""

from os.path import commonprefix

import numpy as np
import torch
from numpy.typing import NDArray

from trainables.scoring.labels import Labels

Floats = NDArray[np.float64]


class LabelTree:
    """The labels' tokens after the `opening` that they all share."""

    def __init__(self, labels: Labels) -> None:
        self.opening = list(commonprefix(labels.ids))  # noqa: RUF071
        self.ids = [ids[len(self.opening) :] for ids in labels.ids]
        self.lengths, self._ends = np.array(list(map(len, self.ids))), labels.ends
        self._tokens = sorted({token for ids in self.ids for token in ids})
        # Each label's steps, as columns of `narrowed`: its tokens, and from there on the end.
        self.steps = np.full((len(self.ids), self.lengths.max() + 1), len(self._tokens))
        for label, ids in enumerate(self.ids):
            self.steps[label, : len(ids)] = np.searchsorted(self._tokens, ids)
        # Labels that agree up to a step have the same node there.
        nodes: dict[tuple[int, ...], int] = {}
        self.nodes = np.array(
            [
                [nodes.setdefault(tuple(steps[: n + 1]), len(nodes)) for n in range(len(steps))]
                for steps in self.steps.tolist()
            ]
        )

    def narrowed(self, logits: torch.Tensor) -> Floats:
        """The log-probabilities of the tokens that labels have, and last that of any end."""
        logs = logits.log_softmax(-1, dtype=torch.float32)
        wanted = torch.cat([logs[..., self._tokens], logs[..., self._ends].logsumexp(-1, True)], dim=-1)
        return wanted.cpu().double().numpy()

    def shared(self, label: int) -> NDArray[np.intp]:
        """How many of this label's tokens each label begins with."""
        length = self.lengths[label]
        return np.asarray((self.steps[:, :length] == self.steps[label, :length]).cumprod(axis=1).sum(axis=1))

    def branches(self, label: int, depth: int) -> NDArray[np.intp]:
        """One label for each step that can follow the first `depth` tokens of this label."""
        below = np.flatnonzero((self.steps[:, :depth] == self.steps[label, :depth]).all(axis=1))
        return below[np.unique(self.steps[below, depth], return_index=True)[1]]
