"""Which finalist is trained again next, and on which fresh seed."""

import math
from collections.abc import Collection
from itertools import count

from sweeps.folder.results import Trial
from sweeps.folder.selection import is_scored_once
from sweeps.scheduling.standings import Standings
from sweeps.verdict.sequential import unsettled_arms


class Seeds:
    """Chooses the confirm trials, which train each arm's finalist again on fresh seeds.

    With an exact `search.seeds`, one arm gets all its seeds before the next. Under `auto` they wait until
    every search is over, and go round by round to the arms that could still change the choice. Under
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
        results, standings, plan = self._results, self._standings, self._results.time_plan
        # Under a time plan, any search may be given another trial until every arm has been timed.
        is_over = len(searched) == len(results.arms) and (
            not plan or plan.trial_seconds.keys() >= {*searched}
        )
        if (plan or results.max_seeds) and not is_over:
            return None
        finalists = {arm: finalist for arm in searched if (finalist := results.arms[arm].finalist)}
        trials = {arm: standings.trials(arm, "confirm") for arm in finalists}
        due = [arm for arm in finalists if self.may_want_more(arm)]
        if due and results.max_seeds:
            ended = {arm: sum(trial.status != "running" for trial in own) for arm, own in trials.items()}
            due = [arm for arm in dict.fromkeys(self._look(ended, results.max_seeds)) if arm in due]
            due = [arm for arm in due if len(trials[arm]) == min(ended[other] for other in due)]
        elif plan:
            due.sort(key=lambda arm: len(trials[arm]))
        if not (due := [arm for arm in due if arm in among]):
            return None
        used = {trial.settings["seed"] for trial in trials[due[0]]}
        return results.trial(finalists[due[0]]), next(s for s in count(self._first) if s not in used)

    def may_want_more(self, arm: str) -> bool:
        """Whether the arm's finalist could still get another seed."""
        most = min(self._standings.most_seeds, 1 if is_scored_once(self._results, arm) else math.inf)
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
