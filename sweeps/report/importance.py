"""How much of the order of an arm's trials each searched setting explains alone."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import fdtrc

from sweeps.folder.results import Results, Trial
from sweeps.folder.selection import trials_of
from sweeps.verdict.edges import is_number
from sweeps.verdict.noise import Floats
from trainables.scoring.spec import Objective


@dataclass(frozen=True)
class Effect:
    setting: str
    share: float  # adjusted R², from 0 to 1
    clear: bool  # unlikely to be chance, at 5%


def effects(results: Results, arm: str) -> list[Effect]:
    """The settings that varied over enough trials to say anything, strongest first."""
    objective = results.objectives[0]
    placed = [
        (trial, place) for trial in trials_of(results, "search", arm) if (place := _place(trial, objective))
    ]
    found = []
    for setting in results.arms[arm].searched:
        own = [(trial.point[setting], place) for trial, place in placed if setting in trial.point]
        if len(own) < 5:
            continue
        values, places = zip(*own, strict=True)
        if effect := _effect(setting, _design(values), _ranks(places)):
            found.append(effect)
    return sorted(found, key=lambda effect: -effect.share)


def _place(trial: Trial, objective: Objective) -> tuple[float, ...] | None:
    """Losses at different steps do not compare, but places do: finished, pruned late, early, diverged."""
    if trial.status == "diverged":
        return (2,)
    score = trial.metrics.get(objective.metric, trial.rungs.get(trial.steps))
    if score is None or trial.status not in ("finished", "pruned"):
        return None
    return (
        (0, objective.cost(score)) if trial.status == "finished" else (1, -trial.steps, objective.cost(score))
    )


def _ranks(values: tuple[Any, ...]) -> Floats:
    rank = {value: index for index, value in enumerate(sorted(set(values)))}
    return np.array([rank[value] / len(rank) for value in values])


def _design(values: tuple[Any, ...]) -> Floats:
    if all(map(is_number, values)):
        return np.vander(_ranks(values), 3).astype(float)  # a parabola, as the best value is often inside
    groups = _ranks(tuple(map(str, values)))
    return np.asarray(np.equal.outer(groups, np.unique(groups)), dtype=float)


def _effect(setting: str, design: Floats, places: Floats) -> Effect | None:
    fit, _, terms, _ = np.linalg.lstsq(design, places)
    count, spare = len(places), len(places) - int(terms)
    if terms < 2 or spare < 2 or not np.ptp(places):
        return None
    unexplained = min(max(float(np.var(places - design @ fit) / places.var()), 1e-12), 1.0)
    chance = fdtrc(terms - 1, spare, (1 / unexplained - 1) * spare / (terms - 1))
    return Effect(setting, max(0.0, 1 - unexplained * (count - 1) / spare), bool(chance < 0.05))
