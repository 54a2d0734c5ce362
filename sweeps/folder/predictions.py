"""Every stored answer as a row of one table, beside the user's own columns of the row that it answers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sweeps.folder.manifest import load_manifest
from sweeps.folder.results import Results
from sweeps.folder.selection import evidence_for, finished, ranked_arms, task_metrics
from sweeps.folder.storage import Storage
from trainables.data.examples import HeldOut
from trainables.data.finetune.store import stored_questions
from trainables.data.templates import find_field
from trainables.training.trial_files import read_scores

_OURS = ("row", "split", "trial", "arm", "stage", "model", "seed", "prompt", "reference", "prediction")
_SPLITS: tuple[HeldOut, ...] = ("test", "eval")


def fetch_rows(storage: Storage) -> None:
    """Download the files that `HeldOutRows` reads, if the sweep is at a URL."""
    storage.fetch("tokens", "*.questions")


class HeldOutRows:
    """Reads the eval and test rows as they were prepared, in the order of every trial's predictions.

    They have only the fields that may leave the sweep's folder, unless `every_field` is asked for.
    """

    def __init__(self, folder: Path, *, every_field: bool = False) -> None:
        manifest = load_manifest(folder) if (folder / "sweep.json").exists() else None
        stored, spec = (manifest.data.dirs, manifest.sweep.data) if manifest else ({}, None)
        self._shown = None if every_field else spec.fields_to_show if spec else []
        self._folders = {model: folder / tokens for model, tokens in stored.items()}
        self._read: dict[tuple[Path, str], list[dict[str, Any]]] = {}

    def of(self, split: HeldOut, model: str | None = None) -> list[dict[str, Any]]:
        """Return the split's rows, each with `prompt`, `reference` and the user's `row`.

        The list is empty if the tokens are gone.
        """
        tokens = self._folders.get(model or "") or next(iter(self._folders.values()), None)
        if tokens is None:
            return []
        if (tokens, split) not in self._read:
            self._read[tokens, split] = rows = stored_questions(tokens, split)
            for stored in rows if self._shown is not None else ():
                fields = (find_field(name, stored["row"]) for name in self._shown or ())
                stored["row"] = {field: stored["row"][field] for field in fields if field is not None}
        return self._read[tokens, split]


@dataclass(frozen=True)
class _Answerer:
    folder: str
    model: str | None
    trial: str
    arm: str | None = None
    stage: str = "untrained"
    seed: int | None = None


class PredictionTable:
    """Yields one row for each stored answer, with the values that `columns` names.

    Test rows come before eval rows, and the trials behind the verdict before the others.
    """

    def __init__(self, results: Results, folder: Path, *, every_field: bool = False) -> None:
        self._folder, self._held_out = folder, HeldOutRows(folder, every_field=every_field)
        judged = [trial for arm in ranked_arms(results) for trial in evidence_for(results, arm)]
        trials = {trial.id: trial for trial in finished([*judged, *results.trials])}.values()
        self._answerers = [
            _Answerer(t.folder, t.settings.get("model"), t.id, t.arm, t.stage, t.settings.get("seed"))
            for t in trials
        ]
        self._answerers[len(judged) : len(judged)] = [
            _Answerer(place, model, "untrained") for model, place in results.untrained_dirs.items()
        ]
        metrics = task_metrics(results)
        recorded = (name.removeprefix("test_") for trial in trials for name in trial.metrics)
        fields = (name for name in recorded if "." in name and name.partition(".")[0] in metrics)
        self._scores = list(dict.fromkeys([*metrics, *fields]))
        rows = (stored["row"] for split in _SPLITS for stored in self._held_out.of(split))
        self._own = list(dict.fromkeys(name for row in rows for name in row))
        ours = [*_OURS, "confidence", *(f"scores.{name}" for name in self._scores)]
        self.columns = [*ours, *_kept_apart(self._own, ours)]

    def __iter__(self) -> Iterator[list[Any]]:
        for split in _SPLITS:
            for one in self._answerers:
                scores = read_scores(self._folder / one.folder, split)
                answers, rows = scores.predictions if scores else [], self._held_out.of(split, one.model)
                if len(rows) != len(answers):
                    rows = [{"prompt": answer.prompt, "row": {}} for answer in answers]
                for number, (answer, stored) in enumerate(zip(answers, rows, strict=True), 1):
                    yield [
                        *(number, split, one.trial, one.arm, one.stage, one.model, one.seed),
                        *(stored["prompt"], answer.reference, answer.prediction, answer.confidence),
                        *map(answer.scores.get, self._scores),
                        *map(stored["row"].get, self._own),
                    ]


def _kept_apart(names: Sequence[str], ours: Sequence[str]) -> Iterator[str]:
    """A user's column that has one of our names, in any case, becomes `data.NAME`."""
    reserved = {name.casefold() for name in ours}
    taken = reserved | {name.casefold() for name in names}
    for name in names:
        if name.casefold() in reserved:
            while name.casefold() in taken:
                name = f"data.{name}"
            taken.add(name.casefold())
        yield name
