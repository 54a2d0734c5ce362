"""Where each arm stands: its space, its budget and its finalist, and the verdict over them all.

All of it follows from the manifest and the trials so far, so a resumed sweep finds the same standings again.
"""

from collections import Counter
from collections.abc import Mapping, Sequence

from search_spaces.coverage import Coverage
from search_spaces.space import Point
from sweeps.folder.recorder import Recorder
from sweeps.folder.results import Arm, Stop, TimePlan, Trial, Widening
from sweeps.folder.selection import RUINOUS_FALL, best_of, contenders, likelihood_lost, trials_of
from sweeps.scheduling.spaces import coverage_of, widened
from sweeps.verdict.conclude import conclude
from trainables.methods.lora import LORA


class Standings:
    """Works out each arm's space, budget and finalist from the results, for the scheduler to act on.

    It has the recorder note what it finds, but leaves saving to the caller.
    """

    def __init__(self, recorder: Recorder, arms: Sequence[str] | None = None) -> None:
        self._recorder, self.folder = recorder, recorder.folder
        self.manifest, self.results = recorder.manifest, recorder.results
        names = self.manifest.sweep.arms if arms is None else arms
        self._as_written = {arm: coverage_of(self.manifest, arm) for arm in names}
        self.coverages = dict(self._as_written)  # as the time plan and any widening have changed them
        recorder.follow_manifest()
        self.plan_time(self.results.time_plan if self.manifest.sweep.search.finish_in else None)

    @property
    def most_trials(self) -> int:
        """The most search trials that an arm may get."""
        plan = self.results.time_plan
        return plan.trials if plan else self.manifest.sweep.search.most_trials

    @property
    def most_seeds(self) -> int:
        plan = self.results.time_plan
        return plan.seeds if plan else self.manifest.sweep.search.most_seeds

    def distinct_trials(self, arm: str) -> int:
        """Return the most search trials that the arm could have, given any time."""
        if self.results.arms[arm].stopped:
            return self.results.arms[arm].budget
        return max(self._as_written[arm].budget, self.coverages[arm].budget)

    def trials(self, arm: str, stage: str) -> list[Trial]:
        return trials_of(self.results, stage, arm)

    def leader(self, trials: list[Trial]) -> Trial | None:
        return best_of(trials, self.results.objectives[0])

    def review(self) -> None:
        """Find each arm's finalist again. One trial's answers can change the scores of the others."""
        for arm in self.coverages:
            self._review(arm)

    def decide(self) -> None:
        """Reach the verdict on the evidence so far, so that the choice holds whenever the sweep is read."""
        least = self.manifest.sweep.search.min_difference
        self._recorder.note_conclusion(conclude(self.results, self.folder, least))

    def plan_time(self, plan: TimePlan | None) -> None:
        """Adopt a plan for `search.finish_in`, or none, and bring each arm's space and budget into line."""
        seeds = plan.seeds if plan else self.manifest.sweep.search.most_seeds
        is_auto = self.manifest.sweep.search.seeds == "auto" and seeds > 0
        self._recorder.note_plan(plan, seeds if is_auto else None)
        for arm in self.coverages:
            self._cover(arm)

    def widen(self, arm: str, steps: Sequence[Widening]) -> None:
        known = self.results.arms[arm]
        self._recorder.note_arm(arm, known.model_copy(update={"widened": [*known.widened, *steps]}))
        self._cover(arm)

    def stop(self, arm: str, why: Stop | None) -> None:
        """Note why the arm is to get no more search trials or, with None, that it may."""
        if why != self.results.arms[arm].stopped:
            self._recorder.note_arm(arm, self.results.arms[arm].model_copy(update={"stopped": why}))
            self._review(arm)

    def set_aside(self, reasons: Mapping[str, str]) -> None:
        """Follow a changed sweep file. `reasons` gives, by search trial, why it does not count now."""
        before = self.results.model_dump()
        self._recorder.regroup(reasons, {arm: one.baseline for arm, one in self.coverages.items()})
        self.review()
        if self.results.model_dump() != before:
            self._recorder.note_unfinished()

    def surplus_models(self, arm: str) -> list[Trial]:
        """Return the arm's trials whose weights are not worth keeping: all but the best of each stage."""
        if self.manifest.sweep.search.keep_models == "all":
            return []
        # Of those that have weights: scores that were revised may favour a trial that has none.
        stages = (contenders(self.results, arm), self.trials(arm, "confirm"))
        kept = [self.leader([trial for trial in trials if trial.model_dir]) for trials in stages]
        return [t for t in self.results.trials if t.arm == arm and t.model_dir and t not in kept]

    def _cover(self, arm: str) -> None:
        """Take the arm's space as the sweep file gives it, and then as the results have changed it."""
        coverage, known = self._as_written[arm], self.results.arms.get(arm)
        steps = tuple(known.widened) if known else ()
        # With no time for every listed setting, the sampler chooses among them.
        if steps or (coverage.listed is not None and self.most_trials < coverage.budget):
            trials = max(self.most_trials, len(coverage.grid) + bool(coverage.baseline))
            coverage = Coverage(widened(coverage.space, steps), coverage.refusal, trials, coverage.baseline)
        self.coverages[arm] = coverage
        self._review(arm)

    def _review(self, arm: str) -> None:
        """Mark the arm's ruined trials, and note its finalist, its budget and the ranges that it searches."""
        results, coverage, is_single = self.results, self.coverages[arm], self.manifest.is_single
        for trial in (trial for trial in results.trials if trial.arm == arm):
            lost = likelihood_lost(results, [trial]) if results.keeps_likelihood else None
            self._recorder.note_ruin(trial, (lost or 0) > RUINOUS_FALL)
        search = self.trials(arm, "search")
        finalist = self.leader(contenders(results, arm))
        searched = {} if is_single else coverage.searched(finalist.point if finalist else None)
        budget = 1 if is_single else coverage.budget
        known = results.arms.get(arm) or Arm(budget=0)
        # A new arm gets as many as another has had, even above an exact search.trials.
        if coverage.listed is None and self.manifest.sweep.search.trials != "auto":
            budget = max([budget, *Counter(trial.arm for trial in trials_of(results, "search")).values()])
        if results.time_plan:
            budget = 0 if arm in results.time_plan.dropped else min(budget, results.time_plan.trials)
        standing = Arm(
            budget=len(search) if known.stopped else max(budget, len(search)),
            stopped=known.stopped,
            searched={name: distribution.as_written() for name, distribution in searched.items()},
            finalist=finalist.id if finalist else None,
            widened=known.widened,
        )
        self._recorder.note_arm(arm, standing)


# What the untrained model shares with a trial, so that it fits wherever that trial does.
_FOR_UNTRAINED = (
    *("model", "precision", "max_length", "batch_size", "micro_batch_size", "micro_batch_tokens", "loss_on"),
    *("quantization", "double_quantization", "group_size", "figquant_mode"),
    *("loss", "beta", "simpo_gamma", "desirable_weight", "undesirable_weight", "dropout"),
)


def untrained_point(standings: Standings, model: str) -> Point:
    """Return the settings of a trial of zero steps, which scores `model` as it is before training."""
    coverages = standings.coverages.values()
    points = [p for c in coverages for p in [*c.workable, c.baseline] if p and p["model"] == model]
    like = min(
        points or [{"model": model}], key=lambda p: (p.get("quantization") != "none", "max_length" not in p)
    )
    # A new adapter changes nothing, and lets the base stay frozen in the compute type.
    point = {
        "method": LORA.name,
        "rank": 1,
        "steps": 0,
        "precision": standings.manifest.search.native_precision,
    }
    point["max_length"] = max(standings.manifest.sweep.values_of("max_length"))
    return point | {name: like[name] for name in _FOR_UNTRAINED if name in like}
