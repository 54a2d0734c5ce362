"""Fits and scores a sweep's references, in the user's process, before any trial runs.

They need no worker, so one can be added to a finished sweep without starting Ray. The manifest lists them,
and the verdict reads their scores by row from the sweep's folder.
"""

import time
from collections.abc import Sequence
from pathlib import Path

from sweeps.config.references import DEFAULT, ReferenceSpec
from sweeps.folder.manifest import SweepManifest
from sweeps.folder.references import FITTED, FittedReference, ScoredReference
from sweeps.folder.storage import Storage
from sweeps.folder.stored_answers import SPLITS
from trainables.data.examples import Example, HeldOut
from trainables.data.finetune.store import Dataset
from trainables.errors import InputError, without_secrets
from trainables.faults import is_disk_full
from trainables.references import REFERENCES
from trainables.references.texts import decoder_of, lesson_of
from trainables.references.tfidf import TFIDF
from trainables.scoring.metrics import on_split
from trainables.scoring.metrics.accuracy import EXACT_MATCH
from trainables.scoring.spec import MetricSpec
from trainables.storage.cache import content_key
from trainables.storage.files import new_folder
from trainables.tasks.finetune import FINETUNE
from trainables.training.task_scores import score_answers
from trainables.training.trial_files import Prediction, SplitScores, write_scores

_MOST_TOKENS = 20_000_000  # of training rows. Beyond them a reference takes a sample, to fit in memory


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
    stored = {one.folder: one for one in (earlier.references.values() if earlier else ()) if not one.error}
    found = {}
    for name, spec in wanted_references(manifest).items():
        scorer = _Scorer(manifest, spec)
        if scorer.folder not in stored or not storage.has(f"{scorer.folder}/scores-eval.json"):
            stored[scorer.folder] = scorer.score_into(storage)
        found[name] = stored[scorer.folder]
    return manifest.having(references=found)


def remove_unused(earlier: SweepManifest | None, now: SweepManifest, storage: Storage) -> None:
    """Remove the files of the references that the sweep no longer has."""
    in_use = {one.folder for one in now.references.values()}
    for one in earlier.references.values() if earlier else ():
        if one.folder not in in_use:
            storage.remove(one.folder)


class _Scorer:
    def __init__(self, manifest: SweepManifest, spec: ReferenceSpec) -> None:
        self._manifest, self._spec, sweep = manifest, spec, manifest.sweep
        self._model = sweep.values_of("model")[0]  # the rows are the same for every model
        self._data = Dataset(manifest.data.dirs[self._model])
        self._metrics = sweep.metrics or (MetricSpec(name=EXACT_MATCH.name),)
        self._max_length, samples = max(sweep.values_of("max_length")), sweep.values_of("train_rows")
        self._train_rows = max(samples) if all(samples) else None
        depends_on = [
            [spec.method, spec.model_in_use, manifest.data.has_labels, self._max_length, self._train_rows],
            [self._data.fingerprint, self._data.tokenizer_fingerprint, manifest.data.scoring],
            [metric.model_dump(exclude={"time_limit"}) for metric in self._metrics],
            [(manifest.code or {}).get(metric.function or "") for metric in self._metrics],
        ]
        self.folder = f"references/{content_key(*depends_on)}"

    def score_into(self, storage: Storage) -> ScoredReference:
        scored = ScoredReference(method=self._spec.method, model=self._spec.model_in_use, folder=self.folder)
        began = time.monotonic()
        try:
            with new_folder(storage.folder / self.folder, recorded=True) as folder:
                rows, metrics = self._fill(folder)
        except Exception as error:  # a library or the network may raise anything
            if is_disk_full(error):
                raise
            said = str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
            return scored.model_copy(update={"error": without_secrets(said).strip().partition("\n")[0]})
        storage.store(self.folder)
        return scored.model_copy(
            update={"rows": rows, "metrics": metrics, "seconds": time.monotonic() - began}
        )

    def _fill(self, folder: Path) -> tuple[int, dict[str, float]]:
        """Write the fitted reference and its scores. Return the number of training rows, and its metrics."""
        manifest, spec, data = self._manifest, self._spec, self._data
        decode = decoder_of(data, trust_remote_code=manifest.sweep.trust_remote_code)
        lesson, template = lesson_of(self._examples(), data, decode, has_labels=manifest.data.has_labels)
        (folder / FITTED).mkdir()
        template.save(folder / FITTED)
        REFERENCES[spec.method].fit(lesson, spec.model_in_use, manifest.base, folder / FITTED)
        fitted, metrics = FittedReference(spec.method, folder, decode), dict[str, float]()
        for split in (split for split in SPLITS if split in data.splits):
            write_scores(folder, split, scores := self._scores(fitted, split))
            metrics |= {on_split(name, split): rows.value for name, rows in scores.rows.items()}
        return len(lesson.texts), metrics

    def _examples(self) -> Sequence[Example]:
        """Return the rows of the arm that has most, or as many of them as `_MOST_TOKENS` allows."""
        sizes, wanted = self._manifest.data.row_sizes[self._model], self._train_rows
        most = max(1, sizes.whole_rows * _MOST_TOKENS // sizes.train_tokens)
        rows = most if most < (wanted or sizes.whole_rows) else wanted
        return self._data.training(self._max_length, "completion", rows)

    def _scores(self, fitted: FittedReference, split: HeldOut) -> SplitScores:
        questions, scores = list(self._data.questions(split)), SplitScores(rows={})
        replies = fitted.replies([one.prompt_ids for one in questions], [one.row for one in questions])
        scores.predictions = [
            Prediction.of_labels(asked, reply.probabilities)
            if reply.probabilities
            else Prediction(prompt=asked.prompt, reference=asked.reference, prediction=reply.answer)
            for asked, reply in zip(questions, replies, strict=True)
        ]
        labels = self._manifest.labels_of(self._model).names
        for metric in self._metrics:
            score_answers(scores, split, metric, questions, self._manifest.base, labels)
        return scores
