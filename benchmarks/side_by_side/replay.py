"""A search played on the recorded curves, with a simulated clock and as many workers as cores.

The searches are the real ones: the product's `Study`, rungs and thresholds, and Optuna's own.
"""

import heapq
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count
from statistics import mean

import optuna

from benchmarks.side_by_side import curves
from benchmarks.side_by_side.curves import ARMS, MOST_TRIALS, STEPS
from search_spaces.coverage import Coverage
from search_spaces.space import Space
from search_spaces.study import Study
from sweeps.config.rules import SettingRules
from sweeps.folder.results import Trial
from sweeps.scheduling.pruning import THIRDS, thresholds_among
from trainables.scoring.spec import Objective
from trainables.settings import Settings
from trainables.training.pruning import Curve
from trainables.training.schedules import rung_steps

PRUNING_BUDGETS = (8, 20)  # the default, and a long search


@dataclass(frozen=True)
class Times:
    """Seconds: from the command to training; and by arm, between trials, for a step, for an evaluation."""

    start: float
    between: dict[str, float]
    step: dict[str, float]
    evaluation: dict[str, float]

    @classmethod
    def of(cls, twelve: dict, workers: int, eval_rows: int) -> "Times":
        trials = sorted(twelve["trials"], key=lambda trial: trial["began_at"])
        # A trial that is not among the first starts on the worker that came free earliest.
        freed = sorted(trial["scored_at"] for trial in trials)
        gaps = [(t["method"], t["began_at"] - at) for t, at in zip(trials[workers:], freed, strict=False)]

        def between(arm: str) -> float:
            return mean([gap for method, gap in gaps if method == arm] or [gap for _, gap in gaps])

        def by_arm(seconds) -> dict[str, float]:
            return {arm: mean(seconds(t) for t in trials if t["method"] == arm) for arm in ARMS}

        return cls(
            start=mean(trial["began_at"] for trial in trials[:workers]) - twelve["started_at"],
            between={arm: between(arm) for arm in ARMS},
            step=by_arm(lambda t: (t["trained_at"] - t["began_at"]) / len(t["losses"])),
            evaluation=by_arm(lambda t: (t["scored_at"] - t["trained_at"]) * curves.EVAL_ROWS / eval_rows),
        )


@dataclass
class Played:
    arm: str
    point: dict
    asked: optuna.Trial | None = None
    step: int = 0
    status: str = "running"
    losses: dict[int, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.curve = curves.nearest(self.arm, self.point)

    @property
    def final_loss(self) -> float:
        """What it would have ended on, pruned or not."""
        return curves.loss_at(self.curve, STEPS)


class ProductSearch:
    """One arm, handled as `sweeps.scheduler` does."""

    def __init__(self, arm: str, seed: int, budget: int) -> None:
        space = Space(
            SettingRules("finetune"),
            {"method": arm, "steps": STEPS},
            Settings().model_dump(exclude={"options"}),
        )
        self._arm, self._study = arm, Study(arm, Coverage(space, lambda _: None, budget), 1, seed)
        self._rungs = rung_steps(STEPS, THIRDS)  # its evaluations cost too much for more
        self.evaluated_at = [*self._rungs, STEPS]
        self.trials: list[Played] = []

    def propose(self) -> Played:
        return Played(self._arm, self._study.propose([trial.point for trial in self.trials]))

    def prunes(self, trial: Played) -> bool:
        peers = [self._recorded(t) for t in self.trials if t is not trial and t.status != "diverged"]
        rung = self._rungs[trial.step]
        threshold = thresholds_among(peers, Objective(), reported=False).get(rung)
        return bool(threshold and threshold.stops(Curve(self._recorded(trial).rungs), rung, math.inf))

    def _recorded(self, trial: Played) -> Trial:
        rungs = {rung: trial.losses[step] for step, rung in self._rungs.items() if step in trial.losses}
        final = {"eval_loss": trial.losses[STEPS]} if STEPS in trial.losses else {}
        return Trial(id="", arm=trial.arm, settings={}, status=trial.status, rungs=rungs, metrics=final)

    def learn(self, trial: Played) -> None:
        costs = None if trial.status == "diverged" else [trial.losses[trial.step]]
        self._study.learn(trial.point, costs, self._rungs.get(trial.step), self._recorded(trial).rungs)


class OptunaSearch:
    """Optuna's default TPE over the same ranges. With Hyperband it evaluates at that pruner's rungs only."""

    def __init__(self, arm: str, seed: int, hyperband: bool) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        # Halving, since with Optuna's usual third one of the two brackets would have no rung before the end.
        pruner = optuna.pruners.HyperbandPruner(curves.EVAL_EVERY, STEPS, reduction_factor=2)
        self._arm = arm
        self._study = optuna.create_study(
            study_name=f"{arm}/{seed}",
            sampler=optuna.samplers.TPESampler(seed=seed * len(ARMS) + ARMS.index(arm)),
            pruner=pruner if hyperband else optuna.pruners.NopPruner(),
        )
        self.evaluated_at = [curves.EVAL_EVERY, 2 * curves.EVAL_EVERY, STEPS] if hyperband else [STEPS]
        self.trials: list[Played] = []

    def propose(self) -> Played:
        asked, searched = self._study.ask(), SettingRules("finetune").preset({"method": self._arm}).searched
        asked.suggest_float("lr", *searched["lr"].values, log=True)
        if "rank" in searched:
            asked.suggest_categorical("rank", searched["rank"].values)
        return Played(self._arm, asked.params, asked)

    def prunes(self, trial: Played) -> bool:
        trial.asked.report(trial.losses[trial.step], trial.step)
        return trial.asked.should_prune()

    def learn(self, trial: Played) -> None:
        if trial.status == "pruned":
            self._study.tell(trial.asked, state=optuna.trial.TrialState.PRUNED)
        else:
            self._study.tell(trial.asked, trial.losses[trial.step])


def play(searches: list, budget: int, times: Times, workers: int) -> Iterator[tuple[float, Played]]:
    """Each trial as it ends, with the time. The arms take turns."""
    events, order = [], count()

    def go_on(search, trial: Played, now: float) -> None:
        step = next(step for step in search.evaluated_at if step > trial.step)
        now += (step - trial.step) * times.step[trial.arm] + times.evaluation[trial.arm]
        heapq.heappush(events, (now, next(order), search, trial, step))

    def deal(now: float, last=None) -> None:
        search = min(searches, key=lambda search: (len(search.trials), search is not last))
        if len(search.trials) < budget:
            search.trials.append(trial := search.propose())
            go_on(search, trial, now + times.between[trial.arm] if last else now)

    for _ in range(workers):
        deal(times.start)
    while events:
        now, _, search, trial, step = heapq.heappop(events)
        trial.step, trial.losses[step] = step, curves.loss_at(trial.curve, step)
        if math.isinf(trial.losses[step]):
            trial.status = "diverged"
        elif step == STEPS:
            trial.status = "finished"
        elif search.prunes(trial):
            trial.status = "pruned"
        else:
            go_on(search, trial, now)
            continue
        search.learn(trial)
        yield now, trial
        deal(now, search)


def seconds_to_answer(tool: str, times: Times, seed: int, workers: int) -> float:
    """Until every arm has finished a trial within seed noise of its best; infinite if never."""
    if tool == "product":
        searches = [ProductSearch(arm, seed, MOST_TRIALS) for arm in ARMS]
    else:
        searches = [OptunaSearch(arm, seed, hyperband=tool == "hyperband") for arm in ARMS]
    waiting = set(ARMS)
    for now, trial in play(searches, MOST_TRIALS, times, workers):
        if trial.status == "finished" and trial.final_loss <= curves.good_enough(trial.arm):
            waiting.discard(trial.arm)
        if not waiting:
            return now
    return math.inf


def pruning_record(workers: int, seeds: range) -> dict:
    """By budget, the share of searches of an arm that kept the best trial they ran, or one as good."""
    even = Times(0, dict.fromkeys(ARMS, 0), dict.fromkeys(ARMS, 1), dict.fromkeys(ARMS, 0))
    record = {}
    for budget in PRUNING_BUDGETS:
        outcomes = []
        for seed in seeds:
            searches = [ProductSearch(arm, seed, budget) for arm in ARMS]
            list(play(searches, budget, even, workers))
            outcomes += [_outcome(search.trials) for search in searches]
        record[str(budget)] = {name: mean(each[name] for each in outcomes) for name in outcomes[0]}
    return {"by_budget": record}


def _outcome(trials: list[Played]) -> dict[str, float]:
    winner = min(trial.final_loss for trial in trials)
    kept = min(trial.final_loss for trial in trials if trial.status != "pruned")
    return {
        "kept_winner": kept == winner,
        "kept_as_good": kept <= winner + curves.seed_noise(trials[0].arm),
        "steps_saved": 1 - mean(trial.step for trial in trials) / STEPS,
    }
