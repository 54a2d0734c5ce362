"""Has the judge rule on the stored answers of a sweep's finalists, its untrained models and its references.

It runs in the driver, once every trial has ended. The rulings are stored like any metric's scores by
row, and the verdict, the report and MLflow read them as such.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import count
from statistics import fmean

from sweeps.folder.manifest import SweepManifest
from sweeps.folder.results import Judged, Results
from sweeps.folder.selection import finalist_of, finished, is_tested_on, judged_trials
from sweeps.folder.storage import JUDGE_CALLS, Storage
from sweeps.folder.stored_answers import SPLITS, Answers, answers_in
from trainables.scoring.judge import AGREEMENT, CHARACTERS, Pair, Ruling
from trainables.scoring.metrics import on_split
from trainables.training.trial_files import RowScores, SplitScores, read_scores

_OUTCOMES = {1.0: "won", 0.5: "tied", 0.0: "lost"}


def judge_finalists(
    manifest: SweepManifest, results: Results, storage: Storage, on_call: Callable[[int, int], None]
) -> None:
    """Put the judge's scores into the results, in place of any earlier ones.

    Only calls that the folder's cache lacks are made, so one that failed is made again at the next start.
    `on_call` hears how many have been made and the most that are needed, and may raise to end the judging.
    """
    forget_rulings(results, storage)
    if not (judge := manifest.judge) or not (due := _due(results, storage)):
        return
    split, answers = due[0][0].split, due[0][1].predictions
    results.judge = judged = Judged(
        metric=judge.metric, model=judge.model, against=judge.against, split=split, rows=len(answers)
    )
    judged.unjudged = judged.rows
    if judge.against:
        rival = read_scores(storage.folder / results.references[judge.against].folder, split)
        if rival is None:
            judged.error = f"the reference {judge.against} has no answers to compare with"
            return
        rivals, has_rival = [one.prediction for one in rival.predictions], _answered(rival)
    else:
        rivals, has_rival = [one.reference for one in answers], [True] * len(answers)
    # One prompt for all: a trial's own may hold its few-shot examples.
    storage.fetch("tokens")
    data = manifest.open_data(manifest.sweep.values_of("model")[0], storage.folder)
    # Row by row, so that an outage costs some rows of every arm, and not every row of one.
    pairs = [
        Pair(asked.prompt, scores.predictions[row].prediction, rivals[row])
        for row, asked in enumerate(data.questions(split))
        for _, scores in due
    ]
    calls, most = count(1), 2 * len(set(pairs))
    on_call(0, most)
    flat = judge.compare(pairs, storage.folder / JUDGE_CALLS, lambda: on_call(next(calls), most))
    by_row = [flat[start : start + len(due)] for start in range(0, len(flat), len(due))]
    # Every arm must have the same test, so a row counts only if all of its calls succeeded.
    counts = [all(one.outcomes for one in row) for row in by_row]
    judged.unjudged, judged.error = counts.count(False), next((one.error for one in flat if one.error), None)
    if any(counts):
        judged.rival_characters = fmean(len(text.strip()) for text in rivals)
        for (stored, scores), own in zip(due, zip(*by_row, strict=True), strict=True):
            is_reference = any(one.folder == stored.folder for one in results.references.values())
            masks = [counts, has_rival, *([_answered(scores)] if is_reference else [])]
            if not any(kept := list(map(all, zip(*masks, strict=True)))):
                continue
            _score(scores, judge.metric, own, kept)
            stored.write(scores, storage)
            stored.note(scores, judge.metric)


def _answered(scores: SplitScores) -> list[bool]:
    """Return which rows a reference has answered. One that it left out is empty, and has no score."""
    return [
        bool(answer.prediction) or any(rows.weights[row] for rows in scores.rows.values())
        for row, answer in enumerate(scores.predictions)
    ]


def forget_rulings(results: Results, storage: Storage) -> None:
    """Remove the judge's scores from the results and from the stored answers."""
    if not results.judge:
        return
    metric, split = results.judge.metric, results.judge.split
    for stored in (one for one in _stored(results) if one.split == split):
        for name in (metric, AGREEMENT, CHARACTERS):
            stored.metrics.pop(on_split(name, split), None)
        if (scores := stored.read(storage.folder)) and scores.rows.pop(metric, None):
            scores.details = {k: v for k, v in scores.details.items() if k not in (AGREEMENT, CHARACTERS)}
            for answer in scores.predictions:
                answer.scores.pop(metric, None)
                answer.reasons = []
            stored.write(scores, storage)
    results.judge = None


def _stored(results: Results) -> Iterator[Answers]:
    yield from answers_in(results)
    for reference in results.references.values():
        for split in () if reference.error else SPLITS:
            yield Answers(reference.folder, "", split, reference.metrics, {})


def _due(results: Results, storage: Storage) -> list[tuple[Answers, SplitScores]]:
    """Return the answers to judge, on the split that the verdict uses."""
    found = judged_trials(results) or filter(None, (finalist_of(results, arm) for arm in results.arms))
    if not (finalists := finished(trial for trial in found if not trial.stands_for)):
        return []
    split = "test" if all(map(is_tested_on, finalists)) else "eval"
    others = {trial.folder for trial in results.all_trials if trial not in finalists}
    wanted = (one for one in _stored(results) if one.split == split and one.folder not in others)
    read = ((answers, answers.read(storage.folder)) for answers in wanted)
    return [(answers, scores) for answers, scores in read if scores and scores.predictions]


def _score(scores: SplitScores, metric: str, rulings: Sequence[Ruling], counts: list[bool]) -> None:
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
