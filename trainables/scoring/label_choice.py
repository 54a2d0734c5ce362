"""The probability of each label after a prompt: that of its tokens and then an end, over the labels' sum.

The end is what tells a label from a longer one that begins with it. A prompt is read once, and the labels
follow it in copies of its cache. The tokens that a label shares with one that was read bound its probability
from above, so the likeliest are read first, and those that cannot matter never are.
"""

from collections.abc import Sequence
from os.path import commonprefix
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from trainables.errors import InputError
from trainables.forward.fused_lora import with_fixed_norms
from trainables.forward.passes import CHUNK_LOGITS
from trainables.scoring.decoding import Decoding, Reader, TokenBudget, context_of, reads_padding
from trainables.scoring.labels import Labels

NEGLIGIBLE = 1e-3  # the most that the labels which are not read may hold together. They are given 0
FEW_LABELS = 10  # up to here all are read
_FIRST_ROUND = 4  # labels; each later round doubles those read

Floats = NDArray[np.float64]


@torch.no_grad()
def label_probabilities(
    model: Any,
    prompts: Sequence[list[int]],
    labels: Labels,
    batch_size: int,
    *,
    reader: Reader | None = None,
    budget: TokenBudget | None = None,
) -> list[dict[str, float]]:
    """For each prompt, every label, likeliest first. `reader` reads the prompts faster."""
    tree, budget, found = _Tree(labels), budget or TokenBudget(), dict[int, Floats]()
    waiting = sorted(range(len(prompts)), key=lambda row: -len(prompts[row]))
    longest = max(map(len, labels.ids))
    if waiting and len(prompts[waiting[0]]) + longest > context_of(model):
        raise InputError(
            f"A prompt of {len(prompts[waiting[0]]):,} tokens and a label of {longest} do not fit in the "
            f"model's context of {context_of(model):,}."
        )
    if reads_padding(model):
        batch_size = 1
    with with_fixed_norms(model):
        while waiting:
            # Half of the budget is for the prompts, and half for their copies.
            width = 2 * (len(prompts[waiting[0]]) + longest)
            copies = max(1, budget.tokens // width)
            batch = waiting[: min(batch_size, copies)]
            try:
                decoding = Decoding(model, [prompts[row] + tree.opening for row in batch], reader)
                found.update(zip(batch, _probabilities(decoding, tree, copies), strict=True))
            except (RuntimeError, MemoryError) as error:
                budget.halve_after(error, copies, width)
                continue
            del waiting[: len(batch)]
    return [
        {labels.names[label]: float(found[row][label]) for label in np.argsort(-found[row], kind="stable")}
        for row in range(len(prompts))
    ]


class _Tree:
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

    def narrowed(self, logits: torch.Tensor) -> Floats:
        """The log-probabilities of the tokens that labels have, and last that of any end."""
        logits = logits.float()
        wanted = torch.cat([logits[..., self._tokens], logits[..., self._ends].logsumexp(-1, True)], dim=-1)
        return (wanted - logits.logsumexp(-1, True)).cpu().double().numpy()

    def shared(self, label: int) -> NDArray[np.intp]:
        """How many of this label's tokens each label begins with."""
        length = self.lengths[label]
        return np.asarray((self.steps[:, :length] == self.steps[label, :length]).cumprod(axis=1).sum(axis=1))


class _Search:
    """One prompt's labels. A label's bound is the log-probability of those of its steps that are known."""

    def __init__(self, tree: _Tree, first: Floats) -> None:
        self._tree, self._first, self._read = tree, first, 0
        self._bounds, self._known = first[tree.steps[:, 0]], np.ones_like(tree.lengths)

    def wanted(self) -> list[int]:
        """The labels to read next; none once the rest are negligible."""
        shares = self._shares(self._bounds)
        unread = np.flatnonzero(self._known <= self._tree.lengths)
        if len(shares) <= FEW_LABELS:
            return list(unread)
        rising = unread[np.argsort(shares[unread], kind="stable")]
        return list(rising[shares[rising].cumsum() > NEGLIGIBLE][::-1][: max(_FIRST_ROUND, self._read)])

    def note(self, label: int, after: Floats) -> None:
        """`after[n]` is what the model expects after the label's token n."""
        tree, self._read = self._tree, self._read + 1
        table, known = np.vstack([self._first, after[: tree.lengths[label]]]), tree.shared(label) + 1
        sums = table[np.arange(len(table)), tree.steps[:, : len(table)]].cumsum(axis=1)
        self._bounds = np.where(known > self._known, sums[np.arange(len(sums)), known - 1], self._bounds)
        self._known = np.maximum(known, self._known)

    def probabilities(self) -> Floats:
        return self._shares(np.where(self._known > self._tree.lengths, self._bounds, -np.inf))

    @staticmethod
    def _shares(logs: Floats) -> Floats:
        return np.asarray(np.exp(logs - np.logaddexp.reduce(logs)))


def _probabilities(prompts: Decoding, tree: _Tree, copies: int) -> list[Floats]:
    logits = prompts.next_logits()
    searches, device = [_Search(tree, first) for first in tree.narrowed(logits)], logits.device
    tokens_a_pass = CHUNK_LOGITS[device.type] // logits.shape[-1]
    while pairs := [(row, label) for row, search in enumerate(searches) for label in search.wanted()]:
        pairs.sort(key=lambda pair: -tree.lengths[pair[1]])
        while pairs:
            length = int(tree.lengths[pairs[0][1]])
            count = max(1, min(copies, tokens_a_pass // length))
            now, pairs = pairs[:count], pairs[count:]
            # What follows a label changes nothing before it, so any token will do as padding.
            ids = torch.tensor([(tree.ids[label] * length)[:length] for _, label in now], device=device)
            found = tree.narrowed(prompts.copy([row for row, _ in now]).logits_after_each(ids))
            for (row, label), after in zip(now, found, strict=True):
                searches[row].note(label, after)
    return [search.probabilities() for search in searches]
