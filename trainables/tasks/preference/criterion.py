"""Compute a preference loss from the answers' token losses, in training and on a held-out split."""

from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from trainables.data.examples import Example, HeldOut, TrialData
from trainables.data.preference.store import Preference, PreferenceData
from trainables.forward.micro_batches import MicroBatch, from_host, to_device
from trainables.forward.paths import PaddedForward
from trainables.losses import loss_of
from trainables.losses.loss import Answers
from trainables.scoring.metrics import preferences
from trainables.scoring.metrics.preferences import LENGTH_CHANGE
from trainables.scoring.metrics.recorded import EVAL_LOSS
from trainables.scoring.ranking import Floats, linearised_auc, wins
from trainables.settings import Settings
from trainables.tasks.criterion import Criterion, Measures, Rows, Shared, TokenLosses
from trainables.tasks.preference.reference import Asked, Reference
from trainables.tasks.preference.rows import with_loss_on_all, with_mismatched

_KL_ROWS = 64  # of a held-out split
_ROWS_IN_MEMORY = 4096


class PreferenceCriterion(Criterion):
    """Computes the trial's preference loss, such as DPO or KTO, and the metrics of preferences.

    Whatever depends on the whole batch, such as KTO's KL estimate, is found first in `begin_step`, so the
    split into micro-batches does not change the gradient.
    """

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._loss, self._reference = loss_of(settings), Reference()
        self._is_reference = settings.steps == 0  # so its gain is exactly 0, with no rounding error
        self._kl = self._imitation_weight = 0.0  # of the step

    def examples(self, row: Preference) -> Sequence[Example]:
        if row.chosen and self._loss.imitates == "all":
            return [with_loss_on_all(row.chosen), *row.answers[1:]]
        return row.answers

    def start(
        self,
        rows: Iterable[Any],
        data: TrialData,
        splits: Sequence[HeldOut],
        measures: Measures,
        shared: Shared,
    ) -> None:
        if self._is_reference:
            return
        rows = iter(rows if self._loss.needs_reference else ())
        while some := list(islice(rows, _ROWS_IN_MEMORY)):
            mismatched = [row.mismatched for row in some] if self._loss.needs_kl else []
            self._reference.add([row.answers for row in some] + mismatched, measures.token_losses, shared)
        for split in splits:
            held_out, mismatched = self._held_out(data, split)
            self._reference.add([row.answers for row in held_out] + mismatched, measures.token_losses, shared)
            if measures.answer_lengths:
                self._reference.add_lengths(self._asked(data, split, measures), measures, shared)

    def begin_step(self, micro_batches: Sequence[MicroBatch], token_losses: TokenLosses) -> int:
        rows = [row for micro_batch in micro_batches for row in micro_batch.rows]
        terms = sum(map(self._count_terms, rows))
        if self._loss.needs_kl:
            self._kl = self._reference.kl([row.mismatched for row in rows], token_losses)
        if self._loss.imitates:
            self._imitation_weight = terms / sum(int(self.examples(row)[0].supervised.sum()) for row in rows)
        return terms

    def summed_loss(self, forward: PaddedForward, micro_batch: MicroBatch) -> Tensor:
        if not self._loss.reads_rejected:
            return forward.summed_loss(micro_batch) * self._imitation_weight
        losses = forward.token_losses(micro_batch).split(micro_batch.targets_by_row)
        chosen, rejected, imitated = self._sides(micro_batch.rows, losses, self._loss.needs_reference)
        summed = self._loss.terms(chosen, rejected, self._kl, self.settings).sum()
        return summed + imitated.sum() * self._imitation_weight if self._loss.imitates else summed

    def scores(self, data: TrialData, split: HeldOut, measures: Measures) -> dict[str, Rows]:
        rows, mismatched = self._held_out(data, split)
        losses = list(map(torch.from_numpy, measures.token_losses(list(map(self.examples, rows)))))
        chosen, rejected, imitated = self._sides(rows, losses, not self._is_reference)
        kl = self._reference.kl(mismatched, measures.token_losses) if mismatched else 0.0
        scores = {EVAL_LOSS.name: self._own_loss(rows, chosen, rejected, imitated, kl)}
        scores |= preference_scores(rows, chosen, rejected)
        if measures.answer_lengths and not self._is_reference:
            asked = self._asked(data, split, measures)
            now = measures.answer_lengths(asked.questions, asked.most_tokens)
            changes = np.subtract(now, self._reference.lengths(asked)).tolist()
            scores[LENGTH_CHANGE.name] = Rows(changes, [1.0] * len(changes))
        return scores

    def _held_out(self, data: TrialData, split: HeldOut) -> tuple[list[Preference], list[list[Example]]]:
        """Return a split's rows and, if the loss needs a KL estimate, some rows' mismatched answers."""
        stored = cast(PreferenceData, data)
        rows = list(stored.preferences(split, self.settings.max_length))
        if self._is_reference or not self._loss.needs_kl:
            return rows, []
        some = with_mismatched(rows, stored.manifest.max_length)[:: max(1, len(rows) // _KL_ROWS)]
        return rows, [row.mismatched for row in some]

    def _asked(self, data: TrialData, split: HeldOut, measures: Measures) -> Asked:
        answers = data.scoring(split, self.settings.max_length)
        return Asked(data.questions(split), answers, measures.max_new_tokens)

    def _count_terms(self, row: Preference) -> int:
        if self._loss.needs_pairs:
            return 1
        return len(row.answers) if self._loss.reads_rejected else int(row.chosen is not None)

    def _sides(
        self, rows: Sequence[Preference], losses: Sequence[Tensor], with_reference: bool
    ) -> tuple[Answers, Answers, Tensor]:
        """Sum token losses into the chosen and rejected `Answers`, and each chosen example's loss."""
        device = losses[0].device
        answers = [answer for row in rows for answer in row.answers]
        is_chosen = np.array([answer is row.chosen for row in rows for answer in row.answers])
        wholes = torch.stack([own.sum() for own in losses])
        logps = -wholes
        if self._loss.imitates == "all":
            examples = (example for row in rows for example in self.examples(row))
            masks = np.concatenate(
                [a.supervised[e.supervised] for a, e in zip(answers, examples, strict=True)]
            )
            kept = torch.cat(list(losses)) * from_host(masks, device)
            logps = -torch.stack([own.sum() for own in kept.split(list(map(len, losses)))])

        def moved(values: Sequence[float]) -> Tensor:
            return to_device(torch.tensor(values, dtype=logps.dtype), device)

        tokens = moved([int(answer.supervised.sum()) for answer in answers])
        reference = moved(self._reference.logps(answers)) if with_reference else logps.detach()
        chosen, rejected = (from_host(np.flatnonzero(side), device) for side in (is_chosen, ~is_chosen))

        def side(places: Tensor) -> Answers:
            return Answers(*(values.index_select(0, places) for values in (logps, tokens, reference)))

        return side(chosen), side(rejected), wholes.index_select(0, chosen)

    def _own_loss(
        self, rows: Sequence[Preference], chosen: Answers, rejected: Answers, imitated: Tensor, kl: float
    ) -> Rows:
        """Return, row by row, the training loss that one step on all these rows would have."""
        terms = self._loss.terms(chosen, rejected, kl, self.settings).numpy()
        if self._loss.imitates:
            tokens = np.array([self.examples(row)[0].supervised.sum() for row in rows if row.chosen])
            # A mean over tokens, as a mean over rows that varies alike from sample to sample.
            mean = imitated.sum().item() / tokens.sum()
            terms = terms + mean + (imitated.numpy() - mean * tokens) / tokens.mean()
        owners = [n for n, row in enumerate(rows) if row.chosen] + [
            n for n, row in enumerate(rows) if row.rejected
        ]
        totals = np.bincount(owners[: len(terms)], terms, len(rows))
        weights = [float(self._count_terms(row)) for row in rows]
        return Rows(totals.tolist(), weights, is_linearised=bool(self._loss.imitates))


def preference_scores(rows: Sequence[Preference], chosen: Answers, rejected: Answers) -> dict[str, Rows]:
    """Compute the preference metrics by row. If a split has any pairs, only the pairs are ranked."""
    has = np.array([(row.chosen is not None, row.rejected is not None) for row in rows]).T
    is_pair = has.all(axis=0)

    def by_side(quantity: str) -> Floats:
        """Return a 2 x rows array of chosen and rejected values, with 0 for a missing answer."""
        values = np.zeros(has.shape)
        values[has] = np.concatenate([getattr(side, quantity).numpy() for side in (chosen, rejected)])
        return values

    def ranked(values: Floats) -> Rows:
        if is_pair.any():
            return Rows((wins(*values) * is_pair).tolist(), is_pair.astype(float).tolist())
        return Rows(linearised_auc(values.sum(axis=0), has[0]).tolist(), [1.0] * len(rows), True)

    gains = by_side("log_ratios")
    return {
        preferences.PREFERENCE_ACCURACY.name: ranked(by_side("per_token")),
        preferences.SUM_ACCURACY.name: ranked(by_side("logps")),
        preferences.REWARD_ACCURACY.name: ranked(gains),
        preferences.CHOSEN_LOSS.name: Rows((-chosen.logps).tolist(), chosen.tokens.tolist()),
        preferences.REFERENCE_DRIFT.name: Rows(
            np.abs(gains).sum(axis=0).tolist(), by_side("tokens").sum(axis=0).tolist()
        ),
    }
