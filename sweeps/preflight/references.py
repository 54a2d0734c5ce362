"""Scores a sweep's references, from the user's process, before any trial runs.

They need no worker, so one can be added to a finished sweep without starting Ray. The manifest lists them,
and the verdict reads their scores by row from the sweep's folder. `reference_answers.py` has their answers.
"""

import math
import time
from collections import Counter
from collections.abc import Sequence

import numpy as np

from sweeps.config.references import DEFAULT, ReferenceSpec
from sweeps.folder.manifest import SweepManifest
from sweeps.folder.references import ScoredReference
from sweeps.folder.storage import Storage
from sweeps.folder.stored_answers import SPLITS
from sweeps.preflight.reference_answers import Answering, answering_for
from sweeps.verdict.caveats import FEWEST_ROWS
from trainables.data.examples import HeldOut, Question
from trainables.errors import InputError, without_secrets
from trainables.faults import is_disk_full
from trainables.references.reference import Reply
from trainables.references.tfidf import TFIDF
from trainables.scoring.metrics import on_split
from trainables.scoring.metrics.accuracy import EXACT_MATCH
from trainables.scoring.metrics.recorded import BITS_PER_BYTE
from trainables.scoring.spec import MetricSpec
from trainables.storage.cache import content_key
from trainables.storage.files import new_folder
from trainables.tasks.finetune import FINETUNE
from trainables.training.task_scores import on_rows, score_answers
from trainables.training.trial_files import Prediction, RowScores, SplitScores, write_scores

_SPACES = 2  # bytes by which an answer may differ between templates


def wanted_references(manifest: SweepManifest) -> dict[str, ReferenceSpec]:
    """Return the sweep file's references, after the default one if the answers are labels."""
    sweep = manifest.sweep
    if manifest.is_single or manifest.finishes:  # there is no verdict to compare them in
        return {}
    named = {name: spec for name, spec in sweep.references.items() if spec}
    is_replaced = DEFAULT in sweep.references or any(spec.method == TFIDF.name for spec in named.values())
    if is_replaced or not manifest.data.has_labels or sweep.task != FINETUNE.name:
        return named
    name = f"{DEFAULT}-{TFIDF.name}" if DEFAULT in sweep.arms else DEFAULT
    return {name: ReferenceSpec(method=TFIDF.name)} | named


def with_references(
    manifest: SweepManifest, earlier: SweepManifest | None, storage: Storage
) -> SweepManifest:
    """Score each reference that the folder lacks, and return the manifest with all of them.

    One that fails gets an `error`, and costs the sweep nothing. Call this while holding the folder's claim.
    """
    before = {name: one for name, one in (earlier.references.items() if earlier else ()) if not one.error}
    stored = {one.folder: one for one in before.values() if storage.has(f"{one.folder}/scores-eval.json")}
    found = {}
    for name, spec in wanted_references(manifest).items():
        scored = ScoredReference(method=spec.kind, model=spec.model_in_use, folder="")
        try:
            scorer = _Scorer(manifest, answering_for(spec, manifest, storage))
            if scorer.folder not in stored:
                stored[scorer.folder] = scorer.score_into(storage, scored)
            found[name] = stored[scorer.folder]
        except Exception as error:  # a library or the network may raise anything
            if is_disk_full(error):
                raise
            said = str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
            found[name] = scored.model_copy(
                update={"error": without_secrets(said).strip().partition("\n")[0]}
            )
            if earlier and name in before and _is_same(name, earlier, manifest):
                found[name] = before[name]  # its model is gone, and its scores still hold
    return manifest.having(references=found)


def _is_same(name: str, *manifests: SweepManifest) -> bool:
    then, now = (
        (one.sweep.references.get(name), one.sweep.metrics, one.data.fingerprint) for one in manifests
    )
    return then == now and now[0] is not None and not now[0].method


def remove_unused(earlier: SweepManifest | None, now: SweepManifest, storage: Storage) -> None:
    """Remove the files of the references that the sweep no longer has."""
    in_use = {one.folder for one in now.references.values()}
    for one in earlier.references.values() if earlier else ():
        if one.folder and one.folder not in in_use:
            storage.remove(one.folder)


class _Scorer:
    def __init__(self, manifest: SweepManifest, answering: Answering) -> None:
        self._manifest, self._answering, self._data = manifest, answering, answering.data
        self._metrics = manifest.sweep.metrics or (MetricSpec(name=EXACT_MATCH.name),)
        depends_on = [
            answering.key,
            [self._data.fingerprint, self._data.tokenizer_fingerprint, manifest.data.scoring],
            [metric.model_dump(exclude={"time_limit"}) for metric in self._metrics],
            [(manifest.code or {}).get(metric.function or "") for metric in self._metrics],
        ]
        self.folder = f"references/{content_key(*depends_on)}"

    def score_into(self, storage: Storage, scored: ScoredReference) -> ScoredReference:
        """Write the reference's files, and return `scored` with its figures."""
        began, metrics, left_out = time.monotonic(), dict[str, float](), Counter[str]()
        splits = [split for split in SPLITS if split in self._data.splits]
        questions = {split: list(self._data.questions(split)) for split in splits}
        with new_folder(storage.folder / self.folder, recorded=True) as folder:
            rows, replies = self._answering.replies(
                [one for own in questions.values() for one in own], folder
            )
            left_out.update(reply.error for reply in replies if reply.error)
            for split, asked in questions.items():
                own, replies = replies[: len(asked)], replies[len(asked) :]
                kept = np.array([not reply.error for reply in own])
                if kept.sum() < min(FEWEST_ROWS, len(kept)):
                    why = left_out.most_common(1)[0][0]
                    raise InputError(f"it has too few {split} rows to compare on: {why}")
                by_loss = self._answering.is_scored_by_loss
                scores = self._losses(split, asked, own) if by_loss else self._graded(split, asked, own)
                write_scores(folder, split, scores)
                metrics |= {
                    on_split(name, split): on_rows(scores, name, scores.scored(name)).rows[name].value
                    for name in scores.rows
                }
        storage.store(self.folder)
        figures = {"rows": rows, "metrics": metrics, "left_out": dict(left_out), "folder": self.folder}
        return scored.model_copy(update=figures | {"seconds": time.monotonic() - began})

    def _graded(self, split: HeldOut, questions: Sequence[Question], replies: Sequence[Reply]) -> SplitScores:
        scores = SplitScores(rows={})
        scores.predictions = [
            Prediction.of_labels(asked, reply.probabilities)
            if reply.probabilities
            else Prediction(
                prompt=asked.prompt, reference=asked.reference, prediction=reply.answer, is_cut=reply.is_cut
            )
            for asked, reply in zip(questions, replies, strict=True)
        ]
        labels = self._manifest.labels_of(self._answering.model).names
        for metric in self._metrics:
            score_answers(scores, split, metric, questions, self._manifest.base, labels)
            rows = scores.rows[metric.name]
            for row in (row for row, reply in enumerate(replies) if reply.error):
                rows.totals[row] = rows.weights[row] = 0.0
        return scores

    def _losses(self, split: HeldOut, questions: Sequence[Question], replies: Sequence[Reply]) -> SplitScores:
        """Return the bits of each row's answers, over the same bytes as the arms' are.

        A row that `max_length` cuts for the arms is left out, since the reference has read more of it.
        """
        length = self._answering.max_length
        rows = np.unique(self._data.row_numbers(split, length), return_inverse=True)[1]
        sizes = np.bincount(rows, self._data.scored_bytes(split, length))
        found = RowScores(totals=[0.0] * len(sizes), weights=[0.0] * len(sizes))
        for asked, reply in zip(questions, replies, strict=True):
            row = rows[asked.example]
            if reply.nats is not None and abs(sum(reply.sizes) - sizes[row]) <= _SPACES * len(reply.sizes):
                found.totals[row], found.weights[row] = reply.nats / math.log(2), float(sizes[row])
        if not any(found.weights):
            raise InputError(
                f"max_length cuts every {split} row, so no loss compares. Raise it, or add a metric."
            )
        return SplitScores(rows={BITS_PER_BYTE.name: found})
