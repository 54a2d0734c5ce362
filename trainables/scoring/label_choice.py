"""The probability of each label after a prompt: that of its tokens and then an end, over the labels' sum.

The end is what tells a label from a longer one that begins with it. A prompt is read once, and the labels
follow it as a tree in one pass or, if the model cannot read trees, each in a copy of its cache. The tokens
that a label shares with one that was read bound its probability from above, so the likeliest are read first,
and those that cannot matter never are. The whole distribution of an unsure model still takes nearly all of
them, so `label_beam.py` finds just the answer.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from trainables.errors import InputError
from trainables.forward.fused_lora import with_fixed_norms
from trainables.forward.passes import CHUNK_LOGITS
from trainables.forward.paths import Reader
from trainables.scoring.decoding import Decoding, TokenBudget, context_of, reads_padding, reads_trees
from trainables.scoring.label_beam import LONG_PROMPT, WIDTH, beam_probabilities
from trainables.scoring.label_tree import Floats, LabelTree
from trainables.scoring.labels import FEW_LABELS, Labels

NEGLIGIBLE = 1e-3  # the most that the labels which are not read may hold together. They are given 0


@torch.no_grad()
def label_probabilities(
    model: Any,
    prompts: Sequence[list[int]],
    labels: Labels,
    batch_size: int,
    *,
    reader: Reader | None = None,
    budget: TokenBudget | None = None,
    is_whole: bool = True,
) -> list[dict[str, float]]:
    """For each prompt, every label, likeliest first. `reader` reads the prompts faster.

    Without `is_whole`, labels may be decoded `by_beam`, and only those that it reaches are listed.
    """
    tree, budget, found = LabelTree(labels), budget or TokenBudget(), dict[int, Floats]()
    waiting = sorted(range(len(prompts)), key=lambda row: -len(prompts[row]))
    longest = max(map(len, labels.ids))
    if waiting and len(prompts[waiting[0]]) + longest > context_of(model):
        raise InputError(
            f"A prompt of {len(prompts[waiting[0]]):,} tokens and a label of {longest} do not fit in the "
            f"model's context of {context_of(model):,}."
        )
    decodes, has_trees = not is_whole and labels.by_beam, reads_trees(model, reader)
    if reads_padding(model):
        batch_size = 1
    with with_fixed_norms(model):
        while waiting:
            # Half of the budget is for the prompts, and half for their copies.
            width = 2 * (len(prompts[waiting[0]]) + longest)
            copies = max(1, budget.tokens // width)
            shares_rows = has_trees and len(prompts[waiting[0]]) >= LONG_PROMPT
            batch = waiting[
                : min(batch_size, max(1, copies // WIDTH) if decodes and not shares_rows else copies)
            ]
            try:
                decoding = Decoding(model, [prompts[row] + tree.opening for row in batch], reader)
                if decodes:
                    rows = beam_probabilities(decoding, tree, shares_rows=shares_rows)
                else:
                    rows = _probabilities(decoding, tree, copies, has_trees=has_trees)
                found.update(zip(batch, rows, strict=True))
            except (RuntimeError, MemoryError) as error:
                budget.halve_after(error, copies, width)
                continue
            del waiting[: len(batch)]
    return [
        {
            labels.names[label]: float(found[row][label])
            for label in np.argsort(-found[row], kind="stable")
            if is_whole or found[row][label]
        }
        for row in range(len(prompts))
    ]


class _Search:
    """One prompt's labels. A label's bound is the log-probability of those of its steps that are known."""

    def __init__(self, tree: LabelTree, first: Floats) -> None:
        self._tree, self._first = tree, first
        self._bounds, self._known = first[tree.steps[:, 0]], np.ones_like(tree.lengths)
        self._read = 0

    def wanted(self) -> list[int]:
        """The labels to read next, in rounds that double; none once the rest cannot matter."""
        if len(self._bounds) <= FEW_LABELS:
            return list(np.flatnonzero(~self._is_read))
        branches, shares = self._branches(), self._shares()
        read = shares[self._is_read]
        best, spare = read.max(initial=0), NEGLIGIBLE * read.sum()
        matters = (shares[branches].cumsum() > spare) | (shares[branches] > best)
        return list(branches[matters][::-1][: max(1, self._read)])

    @property
    def _is_read(self) -> NDArray[np.bool_]:
        return self._known > self._tree.lengths

    def _branches(self) -> NDArray[np.intp]:
        """One label of each unread branch, least likely first. Its bound is that of the whole branch."""
        unread = np.flatnonzero(~self._is_read)
        _, firsts = np.unique(self._tree.nodes[unread, self._known[unread] - 1], return_index=True)
        return unread[firsts][np.argsort(self._bounds[unread[firsts]], kind="stable")]

    def _shares(self) -> Floats:
        """Each label's bound, over the most that all labels can hold together."""
        counted = np.r_[self._bounds[self._is_read], self._bounds[self._branches()]]
        return np.asarray(np.exp(self._bounds - np.logaddexp.reduce(counted)))

    def note(self, label: int, after: Floats) -> None:
        """`after[n]` is what the model expects after the label's token n."""
        tree, self._read = self._tree, self._read + 1
        table, known = np.vstack([self._first, after[: tree.lengths[label]]]), tree.shared(label) + 1
        sums = table[np.arange(len(table)), tree.steps[:, : len(table)]].cumsum(axis=1)
        self._bounds = np.where(known > self._known, sums[np.arange(len(sums)), known - 1], self._bounds)
        self._known = np.maximum(known, self._known)

    def probabilities(self) -> Floats:
        shares = np.where(self._is_read, self._shares(), 0)
        return np.asarray(shares / shares.sum())


class _Bundle:
    """Labels that follow one copy of a prompt, with each token that they share only once."""

    def __init__(self, row: int) -> None:
        self.row, self.ids = row, list[int]()
        self.places: dict[int, list[int]] = {}  # by label: where its tokens are in `ids`
        self._by_node: dict[int, int] = {}

    def add(self, label: int, tree: LabelTree) -> None:
        for node, token in zip(tree.nodes[label].tolist(), tree.ids[label], strict=False):
            if node not in self._by_node:
                self._by_node[node] = len(self.ids)
                self.ids.append(token)
            self.places.setdefault(label, []).append(self._by_node[node])

    def sees(self, length: int) -> NDArray[np.bool_]:
        """Mark for each token itself and those before it in its labels. Padding sees only itself."""
        marks = np.eye(length, dtype=bool)
        for places in self.places.values():
            marks[np.ix_(places, places)] = np.tri(len(places), dtype=bool)
        return marks


def _bundles(row: int, labels: list[int], tree: LabelTree, most_tokens: int) -> list[_Bundle]:
    """Each bundle has at least one label, and more while they fit in `most_tokens`."""
    bundles: list[_Bundle] = []
    for label in sorted(labels, key=tree.ids.__getitem__):
        if not bundles or len(bundles[-1].ids) + tree.lengths[label] > most_tokens:
            bundles.append(_Bundle(row))
        bundles[-1].add(label, tree)
    return bundles


def _logits_after(prompts: Decoding, bundles: list[_Bundle], device: torch.device) -> torch.Tensor:
    length, rows = len(bundles[0].ids), prompts.copy([bundle.row for bundle in bundles])
    # What follows a label changes nothing before it, so any token will do as padding.
    ids = torch.tensor([(bundle.ids * length)[:length] for bundle in bundles], device=device)
    if all(len(bundle.places) == 1 for bundle in bundles):
        return rows.logits_after_each(ids)
    sees = np.stack([bundle.sees(length) for bundle in bundles])
    return rows.logits_of_trees(ids, torch.from_numpy(sees).to(device))


def _probabilities(prompts: Decoding, tree: LabelTree, copies: int, *, has_trees: bool) -> list[Floats]:
    logits = prompts.next_logits()
    searches, device = [_Search(tree, first) for first in tree.narrowed(logits)], logits.device
    tokens_a_pass = CHUNK_LOGITS[device.type] // logits.shape[-1]
    most = tokens_a_pass if has_trees else 0
    while due := [one for row, own in enumerate(searches) for one in _bundles(row, own.wanted(), tree, most)]:
        due.sort(key=lambda bundle: -len(bundle.ids))
        while due:
            count = max(1, min(copies, tokens_a_pass // len(due[0].ids)))
            now, due = due[:count], due[count:]
            for bundle, after in zip(now, tree.narrowed(_logits_after(prompts, now, device)), strict=True):
                for label, places in bundle.places.items():
                    searches[bundle.row].note(label, after[places])
    return [search.probabilities() for search in searches]
