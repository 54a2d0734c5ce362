"""What the task metrics found besides scores: answers that are cut or no label, and each field's score."""

from collections.abc import Iterator

from sweeps.folder.results import Results
from sweeps.folder.selection import evidence_for, mean_of, ranked_arms
from sweeps.verdict.wording import number
from trainables.scoring.metrics import on_split
from trainables.scoring.metrics.diagnostics import CUT_ANSWERS, NO_LABEL

_FIELDS_SHOWN = 8


def no_label(results: Results) -> Iterator[str]:
    if each := _counts(results, NO_LABEL.name):
        yield (
            f"Some answers are no label, and count as wrong. {each} "
            "labels: auto restricts answers to the labels."
        )


def cut_answers(results: Results) -> Iterator[str]:
    if each := _counts(results, CUT_ANSWERS.name):
        yield (
            f"Some answers reached their limit of tokens, and were scored as far as they got. {each} "
            "max_new_tokens sets the limit, which is otherwise a quarter above the longest right answer."
        )


def _counts(results: Results, name: str) -> str:
    split = _split(results)
    counts = {arm: mean_of(evidence_for(results, arm), on_split(name, split)) for arm in results.arms}
    each = [f"{arm} {number(n, 3)}" for arm, n in counts.items() if n]
    return f"In a trial's {split} rows: {', '.join(each)}." if each and not results.trainer else ""


def by_field(results: Results) -> Iterator[str]:
    """For the leading arm."""
    for arm in [] if results.trainer else ranked_arms(results)[:1]:
        trials = evidence_for(results, arm)
        for metric in results.metrics:
            prefix = on_split(metric, _split(results)) + "."
            names = {name for trial in trials for name in trial.metrics if name.startswith(prefix)}
            scores = sorted((mean_of(trials, name) or 0.0, name.removeprefix(prefix)) for name in names)
            if each := [f"{field} {number(score, 3)}" for score, field in scores[:_FIELDS_SHOWN]]:
                more = f", and {len(scores) - len(each)} more" * (len(scores) > len(each))
                yield f"{metric} of {arm} by field, worst first: {', '.join(each)}{more}."


def _split(results: Results) -> str:
    return results.verdict.split if results.verdict else "eval"
