"""Which finalist is trained again next, and on which fresh seed."""

from collections.abc import Collection
from itertools import count

from sweeps.folder.results import Trial
from sweeps.folder.selection import is_scored_once
from sweeps.scheduling.standings import Standings
from sweeps.verdict.intervals import FEWEST_SEEDS
from sweeps.verdict.sequential import unsettled_arms


class Seeds:
    """Chooses the confirm trials, which train each arm's finalist again on fresh seeds.

    With an exact `search.seeds`, one arm gets all its seeds before the next. Under `auto` that holds for the
    first two seeds, and the rest go round by round to the arms that could still change the verdict. Under
    `search.finish_in` all seeds go in rounds, since any round may be the last.
    """

    def __init__(self, standings: Standings) -> None:
        self._standings, self._results = standings, standings.results
        self._search = standings.manifest.sweep.search
        self._first = standings.manifest.sweep.first_fresh_seed
        self._looked_at: object = None
        self._unsettled: list[str] = []

    def next(self, searched: Collection[str], among: Collection[str]) -> tuple[Trial, int] | None:
        """Return the finalist to train next and its seed, or None if no arm in `among` can start one now.

        `searched` lists the arms whose search is over.
        """
        results, standings = self._results, self._standings
        finalists = {arm: finalist for arm in searched if (finalist := results.arms[arm].finalist)}
        trials = {arm: standings.trials(arm, "confirm") for arm in finalists}
        certain = FEWEST_SEEDS if results.max_seeds else standings.most_seeds
        wanting = [arm for arm in finalists if not (trials[arm] and is_scored_once(results, arm))]
        due = [arm for arm in wanting if len(trials[arm]) < certain]
        if results.time_plan:  # any round may be the last, and any search may be given another trial
            is_over = len(searched) == len(results.arms) == len(results.time_plan.trial_seconds)
            due = sorted(due, key=lambda arm: len(trials[arm])) if is_over else []
        if not due and results.max_seeds and len(searched) == len(results.arms):
            ended = {arm: sum(trial.status != "running" for trial in own) for arm, own in trials.items()}
            unsettled = self._look(ended, results.max_seeds)
            due = [arm for arm in wanting if arm in unsettled]
            due = [arm for arm in due if len(trials[arm]) == min(ended[other] for other in due)]
        if not (due := [arm for arm in due if arm in among]):
            return None
        used = {trial.settings["seed"] for trial in trials[due[0]]}
        return results.trial(finalists[due[0]]), next(s for s in count(self._first) if s not in used)

    def may_want_more(self, arm: str) -> bool:
        """Whether the arm's finalist could still get another seed."""
        most = 1 if is_scored_once(self._results, arm) else self._standings.most_seeds
        return bool(self._results.arms[arm].finalist) and len(self._standings.trials(arm, "confirm")) < most

    def _look(self, ended: dict[str, int], max_seeds: int) -> list[str]:
        """Return the arms for which another seed could change the verdict.

        The answer is cached until another trial ends, because finding it reads the scores of every row.
        """
        state = (
            ended,
            max_seeds,
            self._results.status,
            [arm.finalist for arm in self._results.arms.values()],
        )
        if state != self._looked_at:
            folder, least = self._standings.folder, self._search.min_difference
            self._looked_at, self._unsettled = state, unsettled_arms(self._results, folder, least, max_seeds)
        return self._unsettled
