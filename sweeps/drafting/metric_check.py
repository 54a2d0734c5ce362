"""Try a metric on the user's own answers before a sweep is ranked by it."""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise

from sweeps.preflight.suited import AnswerKind
from trainables.data.examples import Question
from trainables.scoring.grading import Unscorable
from trainables.scoring.metrics import TASK_METRICS
from trainables.scoring.metrics.overlap import ROUGE_L

_TRIED = 100  # answers that are scored against themselves
_NEARLY_ALL = 0.9  # the preflight counts the few that a metric must leave out


def checked(kind: AnswerKind, answers: Sequence[str]) -> tuple[AnswerKind, str | None]:
    """Return `kind`, or else the same with a metric that passes and a note that says why."""
    name, distinct = kind.metrics[0], list(dict.fromkeys(answers))
    tried = answers[:: max(1, len(answers) // _TRIED)]
    failed = [answer for answer in tried if _score(name, answer, answer) != 1]
    if len(failed) > (1 - _NEARLY_ALL) * len(tried):
        note = f"{name} is not used, because it cannot score answers such as {failed[0][:60]!r}."
        if name != ROUGE_L.name and (kind.is_long or not kind.is_objective):
            return checked(kind._replace(metrics=[ROUGE_L.name], is_objective=False), answers)[0], note
        return kind._replace(metrics=["exact_match"]), note
    for one, other in _near_pairs(distinct) if kind.differs_by_text else ():
        if _score(name, one, other) == 1:
            note = f"{name} does not rank the arms, because it cannot tell {one[:60]!r} from {other[:60]!r}."
            return kind._replace(metrics=list(dict.fromkeys(["exact_match", *kind.metrics]))), note
    return kind, None


def _score(name: str, reference: str, answer: str) -> float | None:
    try:
        return TASK_METRICS[name].grader(Question([], "", reference, {}), None)(answer)
    except Unscorable:
        return None


def _near_pairs(answers: list[str]) -> Iterator[tuple[str, str]]:
    """Yield the different answers that a metric is likeliest to confuse: those made of the same signs."""
    ordered = sorted(
        answers, key=lambda text: (sorted(re.findall(r"[^\W_0]", text.casefold())), _plain(text))
    )
    return ((one, other) for one, other in pairwise(ordered) if _plain(one) != _plain(other))


def _plain(answer: str) -> str:
    """Remove what is only a way of writing: case, spacing, closing marks, and the commas of 1,000.0."""
    text = " ".join(answer.casefold().split()).strip("\"'").rstrip(".,!?")
    return re.sub(r"(?<=\d),(?=\d{3}\b)|(?<=\d)\.0+$", "", text)
