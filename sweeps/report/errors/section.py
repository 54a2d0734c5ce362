"""What `errors.html` shows. Counts are of the whole split; the page holds only some of the rows."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from sweeps.folder.predictions import HeldOutRows
from sweeps.folder.results import Results
from sweeps.report.errors.answers import Answers, read_answers
from sweeps.report.errors.cards import Card, Cards, clipped
from sweeps.report.errors.labels import MOST_LABELS, Confusion, FieldScore, confusion, field_scores, labels_of
from sweeps.report.errors.views import Rival, Rows, arm_views, rivals, suspects, wrong_in_seed

_MOST_ROWS, _MOST_BYTES = 1000, 1_500_000
_FIRST_ARMS_TURNS = 4  # for each turn of another arm's list
_TITLES = {
    "exported": "Wrong as exported",
    "wrong": "Wrong in any seed",
    "always": "Wrong in every seed",
    "fixed": "Fixed",
    "broke": "Broken",
    "no_label": "No label",
    "disagree": "Finalists disagree",
    "suspect": "All arms confidently wrong",
    "all": "All rows, wrong first",
}
_GRADED_TITLES = {
    "exported": "Short as exported",
    "wrong": "Short of the best",
    "fixed": "Improved",
    "broke": "Worsened",
    "suspect": "All arms agree, and fall short",
    "all": "All rows, worst first",
}


@dataclass(frozen=True)
class ArmErrors:
    name: str
    seeds: int
    mean_wrong: float  # rows, in one seed
    views: dict[str, Rows]
    rivals: list[Rival]
    confusion: Confusion | None
    fields: list[FieldScore]


@dataclass(frozen=True)
class ExportedErrors:
    """The mistakes of the one trial that `export` writes, whose arm may have other seeds too."""

    trial: str
    rows: Rows
    commonest: tuple[str, str, int] | None  # a reference, the answer in its place, and how often, if repeated


@dataclass(frozen=True)
class Errors:
    answers: Answers
    exported: ExportedErrors | None
    titles: dict[str, str]  # by view
    arms: list[ArmErrors]
    labels: list[str]
    cards: dict[int, Card]  # by row, with the first arm's worst first
    opening: str  # of every prompt, and left out of the cards
    has_columns: bool
    unscored: int
    most_labels = MOST_LABELS

    def for_script(self) -> dict[str, Any]:
        held = list(self.cards)
        arms = [
            {
                "views": {
                    view: {"count": len(rows), "rows": rows[np.isin(rows, held)].tolist()}
                    for view, rows in arm.views.items()
                },
                "cells": arm.confusion.cells if arm.confusion and len(self.labels) <= MOST_LABELS else [],
            }
            for arm in self.arms
        ]
        return {"arms": arms, "labels": self.labels, "titles": self.titles}


def errors_of(results: Results, folder: Path, first_arm: str, exported: str | None = None) -> Errors | None:
    """Return None for a sweep that stored no answers. `exported` is the id of a trial of `first_arm`."""
    if (answers := read_answers(results, folder, first_arm)) is None:
        return None
    held_out = HeldOutRows(folder)
    labels = labels_of(answers, [row["reference"] for row in held_out.of("eval") if answers.split == "test"])
    suspect = suspects(answers, set(labels))
    arms = [
        ArmErrors(
            name=name,
            seeds=len(runs.texts),
            mean_wrong=float(np.sum(runs.shortfall > 0)) / len(runs.texts),
            views=arm_views(answers, name, set(labels)) | {"suspect": suspect},
            rivals=rivals(answers, name),
            confusion=confusion(runs, answers.references, labels) if labels else None,
            fields=field_scores(runs, answers.untrained.get(runs.model)),
        )
        for name, runs in answers.arms.items()
    ]
    first = next(iter(answers.arms.values()))
    of_export = _exported_errors(answers, exported, has_labels=bool(labels))
    if of_export and arms[0].seeds > 1:  # with one seed, the arm's own list is the same
        arms[0].views["exported"] = of_export.rows
    maker = Cards(answers, held_out.of(answers.split, first.model), exported)
    cards, room = dict[int, Card](), _MOST_BYTES
    for row in _by_interest(arms):
        if len(cards) == _MOST_ROWS or room < 0:
            break
        if row not in cards:
            cards[row] = maker.of(row)
            room -= cards[row].size
    titles = _TITLES | (_GRADED_TITLES if answers.is_graded else {})
    if not answers.is_graded and all(arm.seeds == 1 for arm in arms):
        titles["wrong"] = "Wrong"
    return Errors(
        answers=answers,
        exported=of_export,
        titles={view: title for view, title in titles.items() if any(view in arm.views for arm in arms)},
        arms=arms,
        labels=[clipped(label, 600) for label in labels],
        cards={row: cards[row] for row in arms[0].views["all"].tolist() if row in cards},
        opening=clipped(maker.opening, 4000),
        has_columns=maker.has_columns,
        unscored=int(np.isnan(first.mean_shortfall).sum()),
    )


def _exported_errors(answers: Answers, trial: str | None, *, has_labels: bool) -> ExportedErrors | None:
    runs = next(iter(answers.arms.values()))
    if (seed := runs.seed_of(trial)) is None:
        return None
    rows, commonest = wrong_in_seed(runs, seed), None
    pairs = Counter((answers.references[row], runs.texts[seed][row]) for row in rows.tolist())
    for (reference, answer), count in pairs.most_common(1):
        if has_labels and count > 1:
            commonest = (clipped(reference, 100), clipped(answer, 100), count)
    return ExportedErrors(runs.trials[seed], rows, commonest)


def _by_interest(arms: Sequence[ArmErrors]) -> Iterator[int]:
    """The top of every list in turn, so that each filter has rows to show. Then whatever is left."""
    lists: list[Iterator[int]] = []
    for arm in arms:
        own = [rows.tolist() for view, rows in arm.views.items() if view != "all"]
        own += [arm.confusion.examples] if arm.confusion else []
        lists += [each for each in map(iter, own) for _ in range(_FIRST_ARMS_TURNS if arm is arms[0] else 1)]
    yield from (row for row in chain.from_iterable(zip_longest(*lists)) if row is not None)
    yield from arms[0].views["all"].tolist()
