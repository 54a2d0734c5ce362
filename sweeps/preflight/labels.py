"""Whether a sweep's answers are a small set of labels, and whether its `labels` suit the held-out rows."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, cast

from sweeps.config.sweep import Sweep
from sweeps.wording import counted, printable
from trainables.data.examples import HeldOut, TrialData
from trainables.data.finetune.answer_set import answer_tokens, training_answers
from trainables.errors import InputError
from trainables.models.source import ModelSource
from trainables.scoring.labels import FEW_LABELS, Labels
from trainables.scoring.metrics import TASK_METRICS

MOST_LABELS = 1000  # to which answers can be restricted
_MOST_SCORED = 5000
# Without being told, answers count as labels only if they are few, short and repeated.
_MOST_SUGGESTED, _LONGEST_SUGGESTED, _FEWEST_ROWS_EACH = 200, 100, 3


@dataclass
class FoundLabels:
    by_model: dict[str, Labels] = field(default_factory=dict)  # empty if nothing in the sweep reads them
    names: list[str] = field(default_factory=list)
    advice: list[str] = field(default_factory=list)
    cautions: list[str] = field(default_factory=list)  # they bear on the scores


def find_labels(
    sweep: Sweep, data: Mapping[str, TrialData], models: Mapping[str, ModelSource], configs: Mapping[str, Any]
) -> FoundLabels:
    """Find the labels among the answers, and check them against the held-out rows.

    `data`, `models` and `configs` are each keyed by the model's name.
    """
    (model, first), max_length = next(iter(data.items())), max(sweep.values_of("max_length"))
    if not first.has_questions:
        if sweep.labels:
            raise InputError("labels needs prompts to answer, and the data is plain text.")
        return FoundLabels()
    answers_up_to = partial(training_answers, first, models[model], max_length)
    if not sweep.labels:
        return _unrestricted(sweep, answers_up_to(_MOST_SCORED if _readers(sweep) else _MOST_SUGGESTED), data)
    if sweep.labels != "auto":
        names = list(sweep.labels)
    elif (answers := answers_up_to(MOST_LABELS)) is None or len(answers) < 2:
        found = f"over {MOST_LABELS:,} different answers" if answers is None else "only one answer"
        raise InputError(f"labels is auto, and the training rows have {found}. List them, or remove labels.")
    else:
        names = sorted(answers)
    cautions, by_model = list(_missing(names, first, is_listed=sweep.labels != "auto")), {}
    for name, tokens in data.items():
        ids, ends = answer_tokens(names, tokens, models[name], max_length)
        _check_room(name, tokens, max(map(len, ids)), configs[name])
        by_model[name] = Labels(names=names, ids=ids, ends=ends, by_beam=len(ids) > FEW_LABELS)
    return FoundLabels(
        by_model, names, [f"Answers are restricted to {_some(names)}.{_scoring(sweep)}"], cautions
    )


def answered_as(earlier: Mapping[str, Labels], labels: Mapping[str, Labels]) -> dict[str, Labels]:
    """Keep the beam out of a sweep whose trials have read every label, so that later ones compare."""
    reads_all = any(one.ids and not one.by_beam for one in earlier.values())
    return {
        name: one.model_copy(update={"by_beam": one.by_beam and not reads_all})
        for name, one in labels.items()
    }


def _unrestricted(sweep: Sweep, answers: Counter[str] | None, data: Mapping[str, TrialData]) -> FoundLabels:
    if answers and len(answers) > MOST_LABELS and not are_many_labels(answers):
        answers = None
    found, names = FoundLabels(), sorted(answers or ())
    if readers := _readers(sweep):
        found.by_model = dict.fromkeys(data, Labels(names=names))
        if answers is None:
            found.cautions.append(
                f"{readers[0]} takes each answer for a label, and the training rows have over "
                f"{MOST_LABELS:,} different ones. token_f1 and rouge_l score free text."
            )
    if answers and are_labels(answers):
        found.names = names
        found.advice.append(
            f"The answers are {_some(names)}.{_scoring(sweep)} "
            "labels: auto keeps the model from inventing others, and gives a probability for each."
        )
    return found


def are_labels(answers: Counter[str]) -> bool:
    is_few = 2 <= len(answers) <= min(_MOST_SUGGESTED, answers.total() / _FEWEST_ROWS_EACH)
    return is_few and max(map(len, answers)) <= _LONGEST_SUGGESTED


def are_many_labels(answers: Counter[str]) -> bool:
    """Say whether there are too many answers for `are_labels`, and yet most rows share theirs with another.

    The share of rows whose answer is seen once is the Good-Turing estimate of how often a new one will come.
    """
    is_repeated = sum(count == 1 for count in answers.values()) <= answers.total() / 3
    return len(answers) > _MOST_SUGGESTED and is_repeated and max(map(len, answers)) <= _LONGEST_SUGGESTED


def _readers(sweep: Sweep) -> list[str]:
    return [m.name for m in sweep.metrics if m.is_built_in and TASK_METRICS[m.name].reads_labels]


def _scoring(sweep: Sweep) -> str:
    taken = {metric.name for metric in sweep.metrics}
    fitting = [name for name, metric in TASK_METRICS.items() if metric.reads_labels and name not in taken]
    return f" Score them with metrics: [{', '.join(fitting)}]." if fitting and not _readers(sweep) else ""


def _some(names: list[str]) -> str:
    shown = ", ".join(printable(name[:40]) for name in names[:3])
    return f"{counted(len(names), 'label')} ({shown}{', ...' * (len(names) > 3)})"


def _missing(names: list[str], data: TrialData, *, is_listed: bool) -> Iterator[str]:
    known = set(names)
    for split in data.splits[1:]:
        references = [question.reference.strip() for question in data.questions(cast(HeldOut, split))]
        if not (missing := Counter(text for text in references if text not in known)):
            continue
        rows = f"{missing.total():,} of {counted(len(references), f'{split} row')}"
        what = _some([name for name, _ in missing.most_common()])
        if is_listed:
            raise InputError(
                f"labels lacks {what}, the answer of {rows}. Add what is missing, as the rows spell it, "
                "or write labels: auto."
            )
        lacking = f"The training rows lack {what}, the answer of {rows}"
        if missing.total() > len(references) / 2:
            raise InputError(f"labels is auto. {lacking}. List the labels, or remove labels.")
        yield f"{lacking}. Under labels: auto no answer to those can be right. List the labels to allow all."


def _check_room(name: str, data: TrialData, longest_label: int, config: Any) -> None:
    context = getattr(config.get_text_config(), "max_position_embeddings", None)
    for split in data.splits[1:] if context else ():
        prompt = max(len(question.prompt_ids) for question in data.questions(cast(HeldOut, split)))
        if context and prompt + longest_label > context:
            raise InputError(
                f"labels: the longest label has {longest_label} tokens, and a {split} prompt of {prompt} "
                f"leaves no room for it in the context of {name}. Set max_length to "
                f"{context - longest_label}, which drops such rows."
            )
