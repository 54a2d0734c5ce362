"""Has the judge rule on the stored answers of a sweep's finalists, its untrained models and its references.

It runs in the driver, so the key never goes to a worker. The rulings are stored like any metric's scores by
row, and the verdict, the report and MLflow read them as such.
"""

from collections.abc import Callable, Iterator
from statistics import fmean

from sweeps.folder.manifest import SweepManifest
from sweeps.folder.results import Judged, Results, Trial
from sweeps.folder.selection import finalist_of, finished, is_tested_on, judged_trials
from sweeps.folder.storage import Storage
from sweeps.folder.stored_answers import SPLITS, Answers, answers_in
from trainables.data.examples import HeldOut
from trainables.errors import InputError
from trainables.scoring.judge import Judge, Pair, Ruling
from trainables.scoring.metrics import on_split
from trainables.training.trial_files import RowScores, SplitScores

CALLS = "judge-calls.jsonl"
AGREEMENT, CHARACTERS = "eval_judge_agreement", "eval_answer_characters"  # recorded beside the win rate
_OUTCOMES = {1.0: "won", 0.5: "tied", 0.0: "lost"}


class _Interrupted(Exception):
    pass


class Judging:
    """Keeps the judge's scores in the results up to date. A call that fails is made again at the next start."""

    def __init__(self, manifest: SweepManifest, storage: Storage, results: Results) -> None:
        self._manifest, self._storage, self._results = manifest, storage, results
        self._rulings: dict[Pair, Ruling] = {}
        self._last: list[tuple[str, HeldOut]] = []

    def forget_another_judge(self) -> None:
        """Remove the scores of a judge that the sweep file has since changed or dropped."""
        stored, judge = self._results.judge, self._manifest.judge
        if stored and (judge is None or stored.fingerprint != self._fingerprint(judge)):
            self._forget(stored.metric, but=[])
            self._results.judge = None

    def update(self, is_interrupted: Callable[[], bool]) -> bool:
        """Judge whatever answers are new, and return whether the results have changed."""
        if not (judge := self._manifest.judge) or not (due := self._due()):
            return False
        if (places := [(answers.folder, answers.split) for answers, _ in due]) == self._last:
            return False
        split = due[0][0].split
        judged = Judged(
            metric=judge.metric,
            model=judge.model,
            against=judge.against,
            fingerprint=self._fingerprint(judge),
            split=split,
            rows=len(due[0][1].predictions),
        )
        try:
            rivals = self._rivals(judge, due[0][1], split)
            rulings = self._rule(judge, due, rivals, is_interrupted)
        except _Interrupted:
            return False
        except InputError as error:
            rivals, rulings = [], [[Ruling(error=str(error))] * judged.rows for _ in due]
        # Every arm must have the same test, so a row counts only if all of its calls succeeded.
        counts = [all(one.outcomes for one in row) for row in zip(*rulings, strict=True)]
        judged.unjudged = counts.count(False)
        judged.error = next((one.error for own in rulings for one in own if one.error), None)
        self._forget(judge.metric, but=places if any(counts) else [])
        if any(counts):
            judged.rival_characters = fmean(len(text.strip()) for text in rivals)
            for (answers, scores), own in zip(due, rulings, strict=True):
                _score(scores, judge.metric, own, counts)
                answers.write(scores, self._storage)
                answers.note(scores, judge.metric)
        self._results.judge, self._last = judged, places
        return True

    def _fingerprint(self, judge: Judge) -> str:
        rival = self._manifest.references.get(judge.against or "")
        return f"{judge.fingerprint} {rival.folder}" if rival else judge.fingerprint

    def _finalists(self) -> list[Trial]:
        results = self._results
        found = judged_trials(results) or [finalist_of(results, arm) for arm in results.arms]
        return finished(trial for trial in found if trial and not trial.stands_for)

    def _stored(self) -> Iterator[Answers]:
        yield from answers_in(self._results)
        for reference in self._results.references.values():
            for split in () if reference.error else SPLITS:
                yield Answers(reference.folder, "", split, reference.metrics, {})

    def _due(self) -> list[tuple[Answers, SplitScores]]:
        """Return the answers to judge, on the split that the verdict uses."""
        if not (finalists := self._finalists()):
            return []
        split = "test" if all(map(is_tested_on, finalists)) else "eval"
        others = {trial.folder for trial in self._results.all_trials if trial not in finalists}
        wanted = (one for one in self._stored() if one.split == split and one.folder not in others)
        read = ((answers, answers.read(self._storage.folder)) for answers in wanted)
        return [(answers, scores) for answers, scores in read if scores and scores.predictions]

    def _rivals(self, judge: Judge, any_scores: SplitScores, split: HeldOut) -> list[str]:
        if judge.against is None:
            return [one.reference for one in any_scores.predictions]
        reference = self._results.references[judge.against]
        stored = Answers(reference.folder, "", split, {}, {}).read(self._storage.folder)
        if reference.error or stored is None:
            raise InputError(f"the reference {judge.against} has no answers to compare with")
        return [one.prediction for one in stored.predictions]

    def _rule(
        self,
        judge: Judge,
        due: list[tuple[Answers, SplitScores]],
        rivals: list[str],
        is_interrupted: Callable[[], bool],
    ) -> list[list[Ruling]]:
        def on_reply() -> None:
            if is_interrupted():
                raise _Interrupted

        # One prompt for all: a trial's own may hold its few-shot examples.
        manifest, folder = self._manifest, self._storage.folder
        model = manifest.sweep.values_of("model")[0]
        self._storage.fetch(str(manifest.data.dirs[model]))
        prompts = [one.prompt for one in manifest.open_data(model, folder).questions(due[0][0].split)]
        pairs = [
            list(map(Pair, prompts, (one.prediction for one in scores.predictions), rivals))
            for _, scores in due
        ]
        # Row by row, so that an outage costs some rows of every arm, and not every row of one.
        new = [pair for row in zip(*pairs, strict=True) for pair in row if pair not in self._rulings]
        try:
            self._rulings.update(zip(new, judge.compare(new, folder / CALLS, on_reply), strict=True))
        finally:
            self._storage.store(CALLS)
        return [[self._rulings[pair] for pair in own] for own in pairs]

    def _forget(self, metric: str, but: list[tuple[str, HeldOut]]) -> None:
        for answers in self._stored() if self._results.judge else ():
            if (answers.folder, answers.split) in but:
                continue
            scores = answers.read(self._storage.folder)
            for name in (metric, AGREEMENT, CHARACTERS):
                answers.metrics.pop(on_split(name, answers.split), None)
            if scores and scores.rows.pop(metric, None):
                scores.details = {k: v for k, v in scores.details.items() if k not in (AGREEMENT, CHARACTERS)}
                for answer in scores.predictions:
                    answer.scores.pop(metric, None)
                    answer.reasons = []
                answers.write(scores, self._storage)


def _score(scores: SplitScores, metric: str, rulings: list[Ruling], counts: list[bool]) -> None:
    kept = [ruling if counted else None for ruling, counted in zip(rulings, counts, strict=True)]
    scores.rows[metric] = RowScores(
        totals=[ruling.score if ruling else 0.0 for ruling in kept], weights=list(map(float, counts))
    )
    for answer, ruling in zip(scores.predictions, kept, strict=True):
        answer.scores[metric] = ruling.score if ruling else None
        said = zip("AB", ruling.outcomes, ruling.reasons, strict=False) if ruling else ()
        answer.reasons = [f"As {place} it {_OUTCOMES[outcome]}: {why}" for place, outcome, why in said]
    agreed = [len(set(ruling.outcomes)) == 1 for ruling in kept if ruling and ruling.reasons]
    scores.details[AGREEMENT] = fmean(agreed) if agreed else 1.0
    scores.details[CHARACTERS] = fmean(len(answer.prediction.strip()) for answer in scores.predictions)
