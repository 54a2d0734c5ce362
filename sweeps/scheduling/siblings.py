"""Arms that tune the same method have much the same best settings, so one begins where another got to."""

from typing import TYPE_CHECKING

from search_spaces.space import RATE, Point
from sweeps.config.rules import prior_name
from sweeps.folder.results import Trial
from sweeps.scheduling.standings import Standings
from trainables.models.quantization.spec import USED_BY
from trainables.settings import FITTED

if TYPE_CHECKING:
    pass

# These change how a step is computed, and barely where the best settings lie.
_OF_COMPUTING = FITTED | {"quantization", "precision", "backend", *USED_BY}


def sibling_start(standings: Standings, arm: str) -> Point:
    """Return the settings at which an arm should begin, from the best trial of its siblings, if it has any.

    The learning rate keeps its ratio to the first guess, which may differ between the arms.
    """
    found = [t for other in siblings(standings, arm) for t in standings.trials(other, "search")]
    if not (best := standings.leader(found)) or best.ruined:
        return {}
    own, theirs = (_first_guess(standings, name) for name in (arm, best.arm))
    start = {name: best.point[name] for name in standings.coverages[best.arm].space.varied(best.point)}
    if RATE in start and RATE in own:
        start[RATE] *= own[RATE] / theirs[RATE]
    return start


def siblings(standings: Standings, arm: str) -> list[str]:
    """Return the other arms that search the rate of the same method and loss, as QLoRA and LoRA do."""

    def family(name: str) -> set[str]:
        coverage = standings.coverages[name]
        return {prior_name(point) for point in coverage.workable if RATE in coverage.space.varied(point)}

    own = family(arm)
    return [other for other in standings.coverages if other != arm and len(own) == 1 and family(other) == own]


def tuned_twin(standings: Standings, trial: Trial) -> Trial | None:
    """Return the finalist of a tuned sibling, if `trial` is that very trial but for how it is computed."""

    def learning(point: Point) -> Point:
        return {name: value for name, value in point.items() if name not in _OF_COMPUTING}

    arms = (standings.results.arms[other] for other in siblings(standings, trial.arm))
    finalists = (standings.results.trial(arm.finalist) for arm in arms if arm.stopped and arm.finalist)
    return next(
        (
            twin
            for twin in finalists
            if twin.started_at < trial.started_at and learning(twin.point) == learning(trial.point)
        ),
        None,
    )


def _first_guess(standings: Standings, arm: str) -> Point:
    space = standings.coverages[arm].space
    return space.point(space.known_good)
