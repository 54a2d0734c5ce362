"""What a whole sweep is predicted to cost: its trials, their scoring, loading, and the final run."""

from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from search_spaces.coverage import Coverage
from search_spaces.space import Point
from sweeps.folder.manifest import SweepManifest
from sweeps.scheduling.proxy import proxy_point
from trainables.estimates.durations import Durations, evaluations
from trainables.estimates.workload import Workload
from trainables.methods import METHODS
from trainables.tasks.task import FROM_SCRATCH

# What `search.trials: auto` and `search.seeds: auto` give an arm as a rule: 3 to 5, and 0 to 1.
_USUAL_TRIALS, _USUAL_SEEDS = 4, 0.5


class Seconds(NamedTuple):
    """The time of one worker's turn after another's, by what it goes to."""

    training: float = 0.0
    test_losses: float = 0.0
    generating: float = 0.0
    loading: float = 0.0


def added(parts: list[Seconds]) -> Seconds:
    return Seconds(*map(sum, zip(*parts, strict=True)))


class Runs(NamedTuple):
    trials: float
    seeds: float


def most_runs(manifest: SweepManifest, coverage: Coverage) -> Runs:
    sweep = manifest.sweep
    settings = [manifest.settings(point) for point in coverage.points]
    is_random = any(sweep.kind_for(one.method).is_random(one) for one in settings)
    return Runs(coverage.budget, sweep.search.most_seeds if is_random else min(sweep.search.most_seeds, 1))


def expected_runs(manifest: SweepManifest, coverage: Coverage) -> Runs:
    search, most = manifest.sweep.search, most_runs(manifest, coverage)
    trials = min(most.trials, _USUAL_TRIALS) if search.trials == "auto" else most.trials
    # A finalist that ran on a proxy must be trained for real.
    seeds = min(most.seeds, _USUAL_SEEDS + bool(search.proxy)) if search.seeds == "auto" else most.seeds
    return Runs(trials, seeds)


@dataclass(frozen=True)
class Costs:
    """Predicts the seconds of each part of a sweep whose data is prepared."""

    manifest: SweepManifest
    durations: Durations

    def of_arm(self, arm: str, coverage: Coverage, runs: Runs) -> Seconds:
        """Average over the corners of the arm's space."""
        each = [self._at(arm, point, runs) for point in coverage.points]
        return Seconds(*map(fmean, zip(*each, strict=True)))

    def _at(self, arm: str, point: Point, runs: Runs) -> Seconds:
        manifest, search = self.manifest, self.manifest.sweep.search
        real = manifest.workload(point)
        small = proxy_point(point, arm, manifest)
        if small:  # its trials only stand in. Under `epochs: auto` the best then gets one long run
            searching = [self._trials(manifest.workload(small), runs.trials, 0)]
            searching += [self._trials(real, 1, 1)] if real.settings.finds_length else []
        else:
            # A trial is scored as a finalist if it is its arm's best so far, and the nth is so once in n.
            records = sum(1 / n for n in range(1, round(runs.trials) + 1))
            searching = [self._trials(real, runs.trials, records, is_tested=search.most_seeds > 0)]
        if real.settings.finds_length:  # it trains past the length that it finds, and cools down on the way
            searching[-1] = searching[-1]._replace(training=searching[-1].training * real.finding_factor)
        loads = 1 if METHODS[real.settings.method].reuses_base else runs.trials + runs.seeds
        reference = self.durations.reference(real, 1 + round(runs.seeds))
        return added(
            [
                *searching,
                self._trials(real, runs.seeds, runs.seeds),
                Seconds(training=reference, loading=loads * self.durations.loading(real)),
            ]
        )

    def of_untrained(self, work: Workload) -> Seconds:
        """Predict scoring the model of `work` before any training."""
        tested = int(self.manifest.sweep.search.most_seeds > 0)
        losses = self.durations.losses(work, "eval") + tested * self.durations.losses(work, "test")
        generating = self._answers(work, "eval") + tested * self._answers(work, "test")
        return Seconds(test_losses=losses, generating=generating)

    def of_final_run(self, work: Workload) -> float:
        return (
            sum(self._trials(work, 1, 1)) + self.durations.reference(work, 1) + self.durations.loading(work)
        )

    def _trials(self, work: Workload, count: float, finalists: float, *, is_tested: bool = True) -> Seconds:
        sweep, tested = self.manifest.sweep, finalists if is_tested else 0
        # In mid-training, answers are generated only if the objective needs them.
        looks = evaluations(work) if sweep.search.objective[0] in [m.name for m in sweep.metrics] else 1
        answering = count * looks if sweep.every_trial_answers else finalists
        return Seconds(
            training=count * self.durations.training(work),
            test_losses=tested * self.durations.losses(work, "test"),
            generating=answering * self._answers(work, "eval") + tested * self._answers(work, "test"),
        )

    def _answers(self, work: Workload, split: str) -> float:
        sweep = self.manifest.sweep
        if not sweep.metrics:
            return 0.0
        if self.manifest.labels_of(work.settings.model or FROM_SCRATCH).ids:  # they are ranked, not written
            return self.durations.losses(work, split)
        return self.durations.answers(work, split, sweep.max_new_tokens)
