"""A mark is a field that says whether a row's answer is good or bad, such as KTO's `label`.

One row seldom shows that a field is a mark: `label: 0` may as well be the class that the answer names.
So `Marks` watches many rows, and then says what it suspects.
"""

import re
import shlex
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from trainables.data.finetune.copies import digest, prompt_of
from trainables.data.finetune.shapes import Cells, Plain, Sample
from trainables.data.readers.reading import Row
from trainables.data.spec import DataSpec
from trainables.data.templates import as_text, find_field

LABEL = ("kto_tag", "label")

# As names or as values, these words say which way they judge.
_PRAISE = (
    "good|desirable|desired|liked?|(thumbs? ?)?up(voted?)?|👍|chosen|preferred|accept(ed|able)?|approved?"
    "|correct|helpful|valid|pass(ed)?|ok|keep|success(ful)?"
)
_BLAME = (
    "bad|undesirable|undesired|disliked?|(thumbs? ?)?down(voted?)?|👎|reject(ed)?|dispreferred|unacceptable"
    "|incorrect|wrong|unhelpful|invalid|fail(ed|ure)?|discard(ed)?|drop"
)
_OF_THE_ANSWER = r"((is|was|user|human|answer|response|output|completion|reply) )*"
_TELLING = re.compile(f"{_OF_THE_ANSWER}((?P<praise>{_PRAISE})|{_BLAME})( answer| response| output)?")
_JUDGEMENT = "kto tag|(kto )?label|feedback|rating|vote|thumbs?|reward|score|quality|preference|rank"
_JUDGING = re.compile(f"{_OF_THE_ANSWER}({_JUDGEMENT})")
_YES, _NO = re.compile(r"true|t|yes|y|\+?1|positive|\+"), re.compile(r"false|f|no|n|0|-1|negative|-")
_DENIAL = re.compile(r"\W*(false|no|0|incorrect|wrong|invalid)\W*", re.IGNORECASE)
_CLASS_NAME = re.compile(r"\S+( \S+){0,2}(?<![.!?\u3002])|\S+")
_MOST_VALUES, _LONGEST_VALUE, _ROWS_PER_VALUE = 21, 30, 2000


@lru_cache(maxsize=1024)
def words_of(name: str) -> str:
    """`isGood`, `is_good` and `Is good?` are all `is good`."""
    return re.sub(r"[\W_]+", " ", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)).strip().lower()


def _spelt(value: object) -> str:
    return as_text(value).strip().lower().removesuffix(".0")


def _verdict(word: str) -> bool | None:
    """Read a word that judges by itself, such as `thumbs_up` or `not helpful`."""
    word = re.sub("[_-]", " ", word)
    found = _TELLING.fullmatch(word.removeprefix("not "))
    return bool(found["praise"]) != word.startswith("not ") if found else None


def truth_of(value: object) -> bool | None:
    """Read true or false, yes or no, 1 or 0 or -1, or a word such as `desirable`. Anything else is None."""
    word = _spelt(value)
    return True if _YES.fullmatch(word) else False if _NO.fullmatch(word) else _verdict(word)


def is_good(name: str, value: object, spec: DataSpec) -> bool | None:
    """Say how the mark `name` judges its answer, or None if its value means nothing that is known."""
    truth, word = truth_of(value), _spelt(value)
    if isinstance(spec.good, dict):
        (wanted,) = spec.good.values()
        return any(word == _spelt(one) or (truth is not None and truth == truth_of(one)) for one in wanted)
    if truth is not None and _verdict(word) is None and _verdict(words_of(name)) is False:
        return not truth  # as in is_bad: true
    return truth


def mark_in(row: Row, spec: DataSpec) -> str | None:
    """Return the field that judges this row's answer, given that one does."""
    if isinstance(spec.good, dict):
        return find_field(next(iter(spec.good)), row)
    truths = [name for name, value in row.items() if truth_of(value) is not None]
    found = (
        find_field("kto_tag", row),
        *(name for name in truths if _verdict(words_of(name)) is not None),
        *(name for name in truths if _JUDGING.fullmatch(words_of(name))),
        find_field("label", row),
        *(name for name in truths if _verdict(_spelt(row[name])) is not None),
    )
    return next(filter(None, found), None)


def plainly_bad(row: Row, sample: Sample, shape: str) -> str | None:
    """Return the field that is false, if the row has the very form of LLaMA-Factory's or TRL's KTO data."""
    # Beside the answer "No", a false label is the class of a yes-or-no task.
    judges = shape in ("conversation", "prompt and completion") and not _DENIAL.fullmatch(_answer_of(sample))
    for name in LABEL if judges else LABEL[:1]:
        if shape != "templates" and _spelt(row.get(name)) == "false":
            return name
    return None


def _prompt_of_last(sample: Sample) -> object:
    return sample.prompt if isinstance(sample, Plain) else sample.turns[:-1]


def _answer_of(sample: Sample) -> str:
    if isinstance(sample, Plain):
        return sample.completion.strip()
    return f"{sample.turns[-1]['content']}{sample.turns[-1].get('tool_calls') or ''}".strip()


class Suspect(NamedTuple):
    """This is a field that seems to judge the answers."""

    name: str
    good: str  # the value that is likeliest to mean good
    bad: str
    is_certain: bool  # that it does, and which way

    def question(self) -> str:
        def typed(value: str) -> str:
            return shlex.quote(f"data.good.{self.name}={value}")

        return (
            f'"{self.name}" {"marks" if self.is_certain else "may mark"} some answers as bad: it is '
            f"{self.bad} in some rows. Add one of these to the command, or set it in the sweep file:\n"
            f"  task=preference {typed(self.good)}  learns from the good and the bad answers (KTO)\n"
            f"  task=finetune {typed(self.good)}  trains on the good answers alone\n"
            "  data.good=all  trains on every answer, if the field does not judge them"
        )


@dataclass
class _Field:
    """For each of a field's values, this keeps some of its rows, as a prompt's hash and the answer."""

    rows: defaultdict[str, list[tuple[bytes, str]]] = field(default_factory=lambda: defaultdict(list))
    counts: Counter[str] = field(default_factory=Counter)

    def parts_answers(self) -> bool:
        """Say whether prompts often have several answers, and the field differs between them."""
        seen = defaultdict[bytes, set[tuple[str, str]]](set)
        for value, rows in self.rows.items():
            for prompt, answer in rows:
                seen[prompt].add((value, answer))
        parted = sum(min(len(set(part)) for part in zip(*own, strict=True)) > 1 for own in seen.values())
        rarest = min(map(len, self.rows.values()))
        return parted >= max(min(3, len(seen)), rarest / 5)

    def names_answers(self) -> bool:
        """Say whether the answers are the names of a few classes, and the field is the class again."""
        pairs = Counter((answer, value) for value, rows in self.rows.items() for _, answer in rows)
        answers = {answer for answer, _ in pairs}
        are_few = len(answers) <= max(len(self.rows), pairs.total() / 5)
        return are_few and len(answers) == len(pairs) and all(map(_CLASS_NAME.fullmatch, answers))

    def says_it(self, value: str) -> bool:
        """Say whether the answers with this value only put it into words, as "No." does for false."""
        return all(_DENIAL.fullmatch(answer) or _spelt(answer) == value for _, answer in self.rows[value])


class Marks:
    """Watches the fields that are not trained on. `see` takes each row, and `suspects` judges them."""

    def __init__(self, spec: DataSpec) -> None:
        self._spec = spec
        self._fields: dict[str, _Field | None] = {}  # None once it has too many values to be a mark

    def ignore(self, *names: str) -> None:
        self._fields |= dict.fromkeys(names)

    def see(self, cells: Cells, sample: Sample) -> None:
        prompt = None
        for name, value in cells.row.items():
            if name in cells.used or not (found := self._fields.setdefault(name, _Field())):
                continue
            word = "" if isinstance(value, dict | list) else _spelt(value)
            if len(word) > _LONGEST_VALUE or len(found.rows) > _MOST_VALUES:
                self._fields[name] = None
            elif word and prompt_of(sample):
                found.counts[word] += 1
                if found.counts[word] <= _ROWS_PER_VALUE:
                    prompt = prompt or digest(_prompt_of_last(sample))
                    found.rows[word].append((prompt, _answer_of(sample)[:200]))

    def suspects(self) -> list[Suspect]:
        """List them with the certain ones first."""
        found = (self._suspect(name, own) for name, own in self._fields.items() if own and own.rows)
        return sorted(filter(None, found), key=lambda suspect: not suspect.is_certain)

    def bad_rows(self, name: str) -> int:
        found = self._fields.get(name) or _Field()
        return sum(count for value, count in found.counts.items() if not is_good(name, value, self._spec))

    def names_answers(self, name: str) -> bool:
        found = self._fields.get(name) or _Field()
        return len(found.rows) > 1 and found.names_answers()

    def _suspect(self, name: str, found: _Field) -> Suspect | None:
        words = words_of(name)
        verdicts = {value: is_good(name, value, self._spec) for value in found.rows}
        is_telling = _verdict(words) is not None or words == "kto tag"
        is_judging = is_telling or bool(_JUDGING.fullmatch(words))
        is_parting = len(verdicts) > 1 and found.parts_answers()
        if None in verdicts.values() or len({*verdicts} & {"-1", "0", "1"}) > 2:
            # Grades, or words of the user's own. No one else can say which of them are good.
            if not is_judging or not is_parting or found.names_answers():
                return None
            best, *_, worst = sorted(verdicts, key=_grade, reverse=words != "rank")
            return Suspect(name, best, worst, is_certain=False)
        bad = [value for value, verdict in verdicts.items() if not verdict]
        good = [value for value, verdict in verdicts.items() if verdict]
        if not bad or not (good or is_telling):
            return None
        is_worded = all(_verdict(value) is not None for value in verdicts)
        if is_parting:
            # Positive and negative may be the sentiment in which each answer was to be written.
            is_certain = (is_judging or is_worded) and "negative" not in verdicts
        elif not (is_judging or is_worded) or all(map(found.says_it, bad)):
            return None
        elif found.names_answers():
            if not is_telling:
                return None
            is_certain = False
        else:
            is_certain = is_telling or (is_judging and (is_worded or {*verdicts} == {"true", "false"}))
        return Suspect(name, good[0] if good else str(not truth_of(bad[0])).lower(), bad[0], is_certain)


def _grade(value: str) -> float:
    if re.fullmatch(r"-?\d+(\.\d+)?", value):
        return float(value)
    return {True: 1, None: 0, False: -1}[truth_of(value)]
