"""When a preset range widens: its arm's best trial lies at its edge, and a trial is left to look beyond."""

from collections.abc import Iterator

from search_spaces.space import Point
from sweeps.folder.recorder import Recorder
from sweeps.folder.results import Widening
from sweeps.folder.widened import wider
from trainables.methods import METHODS

_EDGE = 0.15  # of a loguniform range, at either end


def widenings(recorder: Recorder, arm: str) -> Iterator[Widening]:
    """Ranges that the user wrote never widen, and one best trial widens a range only once."""
    known, space = recorder.results.arms[arm], recorder.coverages[arm].space
    trials = recorder.trials(arm, "search")
    if not known.finalist or len(trials) >= recorder.most_trials:
        return
    best = recorder.results.trial(known.finalist).point
    if not METHODS[best["method"]].trains:  # the preflight has found how many examples fit
        return
    alike = [trial for trial in trials if trial.settings["method"] == best["method"]]
    for name, distribution in space.varied(best).items():
        if name in space.given or best[name] not in distribution:
            continue
        if any((step.trial, step.setting) == (known.finalist, name) for step in known.widened):
            continue
        share, values = distribution.share_of(best[name]), distribution.values
        side = 1 if share > 0.5 else -1
        at_edge = (
            best[name] in (min(values), max(values))
            if distribution.is_listed
            else abs(share - 0.5) > 0.5 - _EDGE
        )
        ahead = [(side * (trial.point[name] - best[name]), trial.status) for trial in alike]
        # It has beaten a trial further in, and none has been further out.
        slopes_out = max(by for by, _ in ahead) <= 0 and any(
            by < 0 and status in ("finished", "pruned", "diverged") for by, status in ahead
        )
        if at_edge and slopes_out and (further := wider(distribution, side)) != distribution:
            beyond = best | {name: (max if side > 0 else min)(further.values)}
            if _has_room(recorder, arm, space.finish(beyond, space.given) if space.finish else beyond):
                yield Widening(method=best["method"], setting=name, side=side, trial=known.finalist)


def _has_room(recorder: Recorder, arm: str, point: Point) -> bool:
    manifest = recorder.manifest
    if recorder.coverages[arm].refusal(point):
        return False
    if not manifest.placement.shares_device or not manifest.row_sizes:
        return True
    # The shares of the GPU were cut for the largest trial that the sweep began with.
    corners = [corner for coverage in recorder.coverages.values() for corner in coverage.points]
    return manifest.footprint(point).total <= max(manifest.footprint(corner).total for corner in corners)
