"""How long each arm's trials take, by the clock: loading, evaluating and saving included."""

import time
from dataclasses import dataclass
from statistics import fmean

from sweeps.folder.results import Trial
from sweeps.folder.selection import finished
from sweeps.scheduling.standings import Standings
from trainables.training.job import Record
from trainables.training.trial_files import CurvePoint

# Less than this says little of a trial's pace.
_FEWEST_STEPS, _FEWEST_SECONDS = 3, 3.0


@dataclass
class _Lap:
    """The timing of one try of a trial, since the sweep was last started."""

    began: float | None  # None while its worker is starting
    from_step: int = 0
    first: CurvePoint | None = None  # pace counts from here: an earlier step may have compiled
    last: CurvePoint | None = None
    seconds: float | None = None
    evaluating: float = 0.0  # seconds that the latest evaluation took


class Stopwatch:
    """Times trials from their records, so that the `Pacer` can predict how long further ones will take."""

    def __init__(self, standings: Standings) -> None:
        self._standings, self._manifest = standings, standings.manifest
        self._laps: dict[str, _Lap] = {}

    def start(self, trial: Trial) -> None:
        is_warm = len(self._laps) >= self._manifest.placement.at_once
        self._laps[trial.id] = _Lap(time.time() if is_warm else None)

    def hear(self, key: str, record: Record) -> None:
        if record.reference_rows is not None:  # says nothing of later trials, which find it in the cache
            return
        if record.scoring:
            return
        lap = self._laps[key]
        lap.began = lap.began or time.time()
        if lap.first is None and record.status == "running" and not record.points:
            lap.from_step = record.step
        for point in (point for point in record.points if point.time >= lap.began - _FEWEST_SECONDS):
            if lap.last and point.step == lap.last.step:
                lap.evaluating = point.time - lap.last.time
            lap.first, lap.last = lap.first or point, point
        if record.status != "running":
            lap.seconds = time.time() - lap.began

    def search_seconds(self, arm: str) -> float | None:
        """Estimate the seconds of one more whole search trial. Return None until the arm has ended one."""
        ended = [trial for trial in self._standings.trials(arm, "search") if trial.status != "running"]
        return fmean(map(self._whole, finished(ended) or ended)) if ended else None

    def epoch_seconds(self, arm: str) -> float:
        """Estimate the seconds of one epoch and its evaluation, from the arm's short runs, or 0."""
        shorts = [t for t in finished(self._standings.trials(arm, "search")) if t.is_short and t.steps]
        # One that was short of time took fewer steps than its settings say.
        each = [
            self._whole(t) / t.steps * self._manifest.workload(t.ran_with | {"epochs": 1}).steps
            for t in shorts
        ]
        return fmean(each) if each else 0.0

    def long_seconds(self, arm: str) -> float:
        """Estimate the seconds of the arm's long run, given all the time that it wants."""
        trials = self._standings.trials(arm, "search")
        epoch = self.epoch_seconds(arm)
        return epoch and epoch * self._manifest.workload(trials[0].point).long_epochs

    def confirm_seconds(self, arm: str) -> float:
        """Estimate the seconds of one confirm trial of the arm, including its scoring on the test split."""
        if done := finished(self._standings.trials(arm, "confirm")):
            return fmean(map(self._whole, done))
        results = self._standings.results
        if not (finalist := results.arms[arm].finalist):
            return self.search_seconds(arm) or 0.0
        trial = results.trial(finalist)
        if trial.is_short:
            return self.long_seconds(arm) / self._manifest.workload(trial.point).finding_factor
        if trial.length and trial.length.best:  # a seed trains for the length that was found
            return self._whole(trial) * trial.length.best.steps / trial.steps
        sizes = self._manifest.data.row_sizes.get(trial.settings.get("model", ""))
        sizes = sizes or next(iter(self._manifest.data.row_sizes.values()), None)
        tokens = sizes.held_out_tokens if sizes else {}
        evaluating = self._laps[finalist].evaluating if finalist in self._laps else 0.0
        return self._whole(trial) + evaluating * tokens.get("test", 0) / (tokens.get("eval") or 1)

    def elapsed(self, trial: Trial) -> float:
        lap = self._laps.get(trial.id)
        return time.time() - lap.began if lap and lap.began else 0.0

    def step_seconds(self, trial: Trial) -> float | None:
        """Return a running trial's seconds per step, or None until it has shown its pace."""
        lap = self._laps.get(trial.id)
        if not lap or not lap.first or not lap.last:
            return None
        steps, seconds = lap.last.step - lap.first.step, lap.last.time - lap.first.time
        return seconds / steps if steps >= _FEWEST_STEPS and seconds >= _FEWEST_SECONDS else None

    def _whole(self, trial: Trial) -> float:
        """Estimate a trial's full duration, adding the steps that it took in an earlier try or never took."""
        training, lap = trial.metrics.get("train_seconds", 0.0), self._laps.get(trial.id)
        each = training / trial.steps if trial.steps else 0.0
        if lap and lap.seconds is not None:
            seconds = lap.seconds + each * lap.from_step
        else:  # of an earlier start, and it may have lain interrupted for days
            seconds = min((trial.ended_at or 0.0) - trial.started_at, 2 * training + 60)
        return max(seconds, training) + each * ((trial.total_steps or 0) - trial.steps)
