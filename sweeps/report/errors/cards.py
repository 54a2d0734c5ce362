"""One held-out row as the page shows it: its prompt, the columns of `data.show`, and who answered what."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sweeps.report.errors.answers import Answers, Runs, mean_of_known
from sweeps.wording import number

_MOST_ANSWERS, _MOST_COLUMNS = 5, 6  # for each arm, and of the user's
_LONGEST_PROMPT, _LONGEST_ANSWER, _LONGEST_COLUMN = 1000, 600, 80
_SHARED_FROM = 200  # a shorter opening that all prompts share is left in each
_MARKUP = 150  # about this many characters surround each text


@dataclass(frozen=True)
class Said:
    text: str
    mark: str  # right, wrong, or nothing for a row that was not scored
    details: str
    is_exported: bool  # whether the exported model gave this answer
    reasons: list[str]  # a judge's


@dataclass(frozen=True)
class Card:
    prompt: str
    reference: str
    columns: dict[str, str]
    arms: list[tuple[list[Said], int]]  # with how many other answers the arm gave
    untrained: list[Said]

    @property
    def size(self) -> int:
        said = [*(one for answers, _ in self.arms for one in answers), *self.untrained]
        texts = [self.prompt, self.reference, *self.columns.values(), *(s.text + s.details for s in said)]
        texts += [reason for one in said for reason in one.reasons]
        return sum(len(text.encode()) + _MARKUP for text in texts)


class Cards:
    """`stored` are the split's rows as they were prepared, whose prompts have no few-shot examples."""

    def __init__(self, answers: Answers, stored: Sequence[dict[str, Any]], exported: str | None) -> None:
        self._answers, self._exported = answers, exported
        self._stored = stored if len(stored) == len(answers.prompts) else []
        self._prompts = [row["prompt"] for row in self._stored] or answers.prompts
        first, last = min(self._prompts), max(self._prompts)
        shared = first[: next((n for n, (a, b) in enumerate(zip(first, last, strict=False)) if a != b), 0)]
        shared = shared[: max(shared.rfind(" "), shared.rfind("\n")) + 1]
        self.opening = shared if len(shared) >= _SHARED_FROM else ""
        self.has_columns = bool(self._stored)
        unshown = (
            name
            for row in self._stored[:100]
            for name, value in row["row"].items()
            if isinstance(value, str | int | float)
            and str(value).strip() not in row["prompt"] + row["reference"]
        )
        self._columns = list(dict.fromkeys(unshown))[:_MOST_COLUMNS]

    def of(self, row: int) -> Card:
        answers, own = self._answers, self._stored[row]["row"] if self._stored else {}
        said = [self._said(runs, row) for runs in answers.arms.values()]
        prompt = ("… " if self.opening else "") + self._prompts[row][len(self.opening) :]
        return Card(
            prompt=clipped(prompt, _LONGEST_PROMPT),
            reference=clipped(answers.references[row], _LONGEST_ANSWER),
            columns={
                clipped(name, _LONGEST_COLUMN): clipped(str(own[name]), _LONGEST_COLUMN)
                for name in self._columns
                if own.get(name) not in (None, "")
            },
            arms=[(one[:_MOST_ANSWERS], len(one[_MOST_ANSWERS:])) for one in said],
            untrained=[self._said(runs, row)[0] for runs in answers.untrained.values()],
        )

    def _said(self, runs: Runs, row: int) -> list[Said]:
        """Return the distinct answers: the exported model's, then the commonest. Ties go to the worse."""
        seeds: dict[str, list[int]] = {}
        for seed, texts in enumerate(runs.texts):
            seeds.setdefault(texts[row], []).append(seed)
        short, metric, said = np.nan_to_num(runs.shortfall[:, row], nan=-1), self._answers.metric, []
        exported = runs.seed_of(self._exported)
        for own in sorted(seeds.values(), key=lambda own: (exported not in own, -len(own), -short[own[0]])):
            scores = {name: float(values[row]) for name, values in runs.scores[own[0]].items()}
            details = [f"{len(own)} of {len(runs.texts)} seeds"] if len(runs.texts) > 1 else []
            if details and exported in own:
                details.insert(0, "exported model")
            if not math.isnan(sure := float(mean_of_known(np.array([runs.confidence[n][row] for n in own])))):
                details.append(f"{sure:.0%} sure")
            if math.isnan(scores.get(metric, math.nan)):
                details.append(f"{metric} raised" if short[own[0]] > 0 else "not scored")
            elif self._answers.is_graded:
                details.append(f"{metric} {number(scores[metric], 3)}")
            if missed := [
                name.partition(".")[2] for name, value in scores.items() if "." in name and not value
            ]:
                details.append(clipped(f"wrong: {', '.join(missed)}", _LONGEST_COLUMN))
            mark = "right" if short[own[0]] == 0 else "wrong" if short[own[0]] > 0 else ""
            text = clipped(runs.texts[own[0]][row], _LONGEST_ANSWER)
            reasons = [clipped(reason, _LONGEST_ANSWER) for reason in runs.reasons[own[0]][row]]
            said.append(Said(text, mark, " · ".join(details), exported in own, reasons))
        return said


def clipped(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most // 2]} […] {text[-most // 2 :]}"
