"""Keep fine-tuning from learning answers that the rows themselves call bad."""

import re
from collections import Counter
from typing import NamedTuple

from trainables.data.finetune.marks import Marks, Suspect, is_good, mark_in, plainly_bad
from trainables.data.finetune.preferences import listed_answers, pair_in
from trainables.data.finetune.shapes import Cells, Sample, Unusable
from trainables.data.spec import DataSpec
from trainables.data.templates import as_text
from trainables.errors import InputError

_SENTENCE = re.compile(r"[.!?\u3002\uff01\uff1f]\W*\Z|(\S+\s+){5}|\n")


class Ranking(NamedTuple):
    """This is an answer field that seems to list whole answers, from the best to the worst."""

    name: str
    is_certain: bool

    def question(self) -> str:
        return (
            f'"{self.name}" lists several texts, which may be answers from the best to the worst. '
            "Add one of these to the command, or set it in the sweep file:\n"
            "  task=preference  learns to prefer the first to the last\n"
            "  task=finetune data.good=all  trains on the whole list, as JSON text"
        )


class BadAnswers:
    """Drops a row that is plainly bad, or that `data.good` leaves out, and watches for other signs.

    `check` takes each row. After the last, `refuse_doubts` asks about what the user must decide.
    """

    def __init__(self, spec: DataSpec) -> None:
        self._spec, self._marks = spec, Marks(spec)
        self._marked = 0  # rows that have the field of data.good
        self._dropped = Counter[str]()  # by the field that was plainly false
        self._list_name = ""  # of an answer field that lists texts
        self._lengths = Counter[int]()  # of those lists, with 0 for any other answer
        self._sentences = 0  # how many of them hold more than names

    def check(self, cells: Cells, sample: Sample, shape: str) -> None:
        spec, row = self._spec, cells.row
        if spec.good is not None:
            if isinstance(spec.good, dict) and (name := mark_in(row, spec)):
                self._marked += 1
                if not is_good(name, cells.optional(name), spec):
                    raise Unusable(
                        f"{name} is {as_text(row[name])[:30] or 'empty'}, which is not in data.good"
                    )
            return
        if not self._lengths and (pair := pair_in(row)):
            self._marks.ignore(*filter(None, pair))
        self._marks.see(cells, sample)
        name, texts = (shape != "templates" and listed_answers(row)) or ("", [])
        if name in cells.used and not pair_in(row):
            self._list_name = name
            self._sentences += any(map(_SENTENCE.search, texts))
        self._lengths[len(texts) if name in cells.used else 0] += 1
        if name := plainly_bad(row, sample, shape):
            self._dropped[name] += 1
            raise Unusable(f"preference data, as for KTO, whose {name} is false")

    def suspects(self) -> list[Suspect | Ranking]:
        """List what makes the rows so far look like preference data."""
        found: list[Suspect | Ranking] = [*self._marks.suspects()]
        rows, (usual, _) = self._lengths.total(), (self._lengths.most_common(1) or [(0, 0)])[0]
        if self._list_name and self._lengths[0] + self._lengths[1] <= rows / 20:
            # A list of names or tags is one answer, and its length varies.
            is_even, is_prose = self._lengths[usual] >= rows * 0.95, self._sentences > rows / 2
            if is_even or is_prose:
                found.append(Ranking(self._list_name, is_certain=is_even and is_prose))
        return found

    def refuse_doubts(self, where: str) -> None:
        if isinstance(self._spec.good, dict) and not self._marked:
            raise InputError(f'data.good: {where} has no field "{next(iter(self._spec.good))}".')
        suspects = self.suspects()
        for suspect in suspects:
            are_dropped = self._dropped[suspect.name] >= self._marks.bad_rows(suspect.name) > 0
            if not (suspect.is_certain and are_dropped):
                raise InputError(f"{where}: {suspect.question()}")
        for name in self._dropped.keys() - {suspect.name for suspect in suspects}:
            if self._marks.names_answers(name):  # then a whole class would be dropped
                raise InputError(f"{where}: {Suspect(name, 'true', 'false', is_certain=False).question()}")
