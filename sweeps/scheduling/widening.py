"""Widening a preset range when its arm's best trial lies at the edge, and a trial is left to look beyond.

The steps are stored in the results, and applied to the space again at every start.
"""

from collections.abc import Iterator

from search_spaces.space import Point
from sweeps.folder.results import Widening
from sweeps.scheduling.spaces import wider
from sweeps.scheduling.standings import Standings

_EDGE = 0.15  # of a loguniform range, at either end


def widenings(standings: Standings, arm: str) -> Iterator[Widening]:
    """Yield a step for each preset range of the arm that should grow beyond its best trial.

    Ranges that the user wrote never widen, and one best trial widens a range only once.
    """
    known, space = standings.results.arms[arm], standings.coverages[arm].space
    trials = standings.trials(arm, "search")
    leader = standings.leader(trials)
    if not leader or len(trials) >= standings.most_trials:
        return
    best = leader.point
    if not standings.manifest.sweep.kind_for(
        best["method"]
    ).trains:  # the preflight has found how many examples fit
        return
    alike = [trial for trial in trials if trial.settings["method"] == best["method"]]
    for name, distribution in space.varied(best).items():
        if name in space.given or best[name] not in distribution:
            continue
        if any((step.trial, step.setting) == (leader.id, name) for step in known.widened):
            continue
        share, values = distribution.share_of(best[name]), distribution.values
        side = 1 if share > 0.5 else -1
        at_edge = (
            best[name] in (min(values), max(values))
            if distribution.is_listed
            else abs(share - 0.5) > 0.5 - _EDGE
        )
        if not at_edge:
            continue
        ahead = [
            (side * ((trial.stands_for or trial.settings)[name] - best[name]), trial.status)
            for trial in alike
        ]
        # It has beaten a trial further in, and none has been further out.
        slopes_out = max(by for by, _ in ahead) <= 0 and any(
            by < 0 and status in ("finished", "pruned", "diverged") for by, status in ahead
        )
        if slopes_out and (further := wider(distribution, side)) != distribution:
            beyond = best | {name: (max if side > 0 else min)(further.values)}
            if _has_room(standings, arm, space.finish(beyond, space.given) if space.finish else beyond):
                yield Widening(method=best["method"], setting=name, side=side, trial=leader.id)


def _has_room(standings: Standings, arm: str, point: Point) -> bool:
    manifest = standings.manifest
    if standings.coverages[arm].refusal(point):
        return False
    if not manifest.placement.shares_device or not manifest.data.row_sizes:
        return True
    # The shares of the GPU were cut for the largest trial that the sweep began with.
    corners = [corner for coverage in standings.coverages.values() for corner in coverage.points]
    return manifest.footprint(point).total <= max(manifest.footprint(corner).total for corner in corners)
