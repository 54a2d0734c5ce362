"""Present a prepared folder to a prompted model, with the same few-shot prompt before each held-out row."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trainables.data.examples import Example, HeldOut, Question
from trainables.data.finetune.chat.answers import Answer
from trainables.data.finetune.few_shot import FewShot
from trainables.data.finetune.shapes import Plain, Sample
from trainables.data.finetune.store import Dataset
from trainables.data.finetune.tokens import Encoder
from trainables.data.readers.reading import BrokenRow
from trainables.errors import InputError
from trainables.settings import Settings

_TYPICAL_ROWS = 2000
_LONGEST_ROWS = 3  # a prompt adds all but the same tokens to every row


class _Loaded(NamedTuple):
    """This is a `TokenizerSource` for a tokenizer that is already loaded."""

    name: str
    path: Path
    loaded: Any
    trust_remote_code: bool = False

    def tokenizer(self) -> Any:
        return self.loaded


def typical_of(rows: Sequence[Sample]) -> list[Sample]:
    return list(rows[:: max(1, len(rows) // _TYPICAL_ROWS)])


def examples_of(rows: Sequence[Sample], shots: int, seed: int) -> list[Sample]:
    if shots > len(rows):
        raise InputError(f"shots is {shots}, and the train split has {len(rows):,} rows.")
    # NumPy keeps RandomState's stream the same in every version.
    return [rows[row] for row in np.random.RandomState(seed).permutation(len(rows))[:shots]]


class Prompter:
    """Makes few-shot prompts from a folder's train split. `tokenizer` is the one saved there."""

    def __init__(self, data: Dataset, tokenizer: Any) -> None:
        if not data.has_questions:
            raise InputError("Prompting needs rows with a prompt and an answer, and the data is plain text.")
        self.data, self.rows = data, data.samples("train")
        self._typical = typical_of(self.rows)
        source = _Loaded(str(data.tokenizer_dir), data.tokenizer_dir, tokenizer)
        # Preparing the data gave the notes, and wrote the template's options into it.
        self.encoder = Encoder(source, lambda _: None, 2**31, {})
        self.encoder.stop_ids = data.stop_ids

    def prompt(self, settings: Settings) -> FewShot:
        """Draw `shots` examples by the trial's seed. With one seed, more shots only add to the fewer."""
        examples = examples_of(self.rows, settings.shots, settings.seed)
        return FewShot.of(settings.system or "", examples, self._typical)

    def longest(self, prompt: FewShot) -> int:
        """Count the tokens of the longest held-out row, with `prompt` before it and its answer included."""
        found = []
        for split in self.data.splits[1:]:
            order = np.argsort(self.data.index(split)["uncut_length"])
            rows = set(self.data.row_numbers(split, 0)[order[-_LONGEST_ROWS:]].tolist())
            found += [len(one.ids) for row in self.encoded(prompt, split, sorted(rows)) for one in row]
        return max(found)

    def encoded(self, prompt: FewShot, split: Any, rows: Sequence[int]) -> Iterator[list[Example]]:
        """Yield each row's examples after `prompt`, with loss on the answers that other methods score."""
        samples, stored = self.data.samples(split), self.data.scoring(split, 0)
        numbers = self.data.row_numbers(split, 0)
        for row in rows:
            first, end = np.searchsorted(numbers, [row, row + 1]).tolist()
            scored = [answer for piece in stored[first:end] for answer in _answers(piece)]
            try:
                yield list(self._examples(prompt, prompt.around(samples[row]), scored))
            except BrokenRow as problem:
                raise InputError(f"The examples cannot go before {split} row {row + 1}: {problem}") from None

    def _examples(self, prompt: FewShot, sample: Sample, scored: list[list[int]]) -> Iterator[Example]:
        (pieces,) = self.encoder.encode([sample], [self.encoder.answers(sample)])
        if isinstance(sample, Plain) and pieces[0].ids[pieces[0].spans[0][0] :] == scored[0]:
            # All of it is scored, so its end is too: here that is the separator, and not the end token.
            yield self._before_separator(prompt, sample, scored[0][:-1])
            return
        for ids, spans, _ in pieces:
            supervised = np.zeros(len(ids), dtype=np.bool_)
            for start, _ in spans:
                if scored and ids[start : start + len(scored[0])] == scored[0]:
                    supervised[start : start + len(scored.pop(0))] = True
            if supervised.any():
                end = np.flatnonzero(supervised)[-1] + 1
                yield Example(np.array(ids[:end], dtype=np.int64), supervised[:end])
        if scored:
            raise BrokenRow("behind them, the model's template writes its answer otherwise.")

    def _before_separator(self, prompt: FewShot, sample: Plain, answer: list[int]) -> Example:
        """Tokenize an answer followed by the separator, up to the first token that reaches past it.

        That token may also hold the answer's end, as ".\\n" does.
        """
        text = sample.completion.removesuffix(self.encoder.eos) + prompt.separator + "A"
        ((tokens,),) = self.encoder.encode([sample], [[Answer(sample.prompt, text, "", 0)]])
        ((start, end),) = tokens.spans
        decode = self.encoder.tokenizer.decode
        while len(decode(tokens.ids[start : end - 1])) > len(decode(answer)):
            end -= 1
        return Example(np.array(tokens.ids[:end], dtype=np.int64), np.arange(end) >= start, len(answer) + 1)


class PromptedData(Dataset):
    """This `Dataset` puts a few-shot prompt before each held-out row.

    It scores the same rows and answers as the other methods do, so no row is cut to make room for the prompt.
    """

    def __init__(self, prompter: Prompter, prompt: FewShot) -> None:
        super().__init__(prompter.data.folder)
        self._prompter, self._stored, self.prompt = prompter, prompter.data, prompt
        self.stop_texts = self.prompt.stop
        self._encoded: dict[str, list[list[Example]]] = {}

    def scoring(self, split: HeldOut, max_length: int) -> Sequence[Example]:
        return [example for row in self._rows(split) for example in row]

    def row_numbers(self, split: str, max_length: int) -> NDArray[np.int64]:
        sizes = list(map(len, self._rows(split)))
        return np.repeat(np.arange(len(sizes)), sizes)

    def scored_bytes(self, split: HeldOut, max_length: int) -> NDArray[np.int64]:
        """A row's bytes are all counted with its first example."""
        stored, numbers = self._stored, self.row_numbers(split, max_length)
        by_row = np.bincount(stored.row_numbers(split, max_length), stored.scored_bytes(split, max_length))
        return np.where(np.diff(numbers, prepend=-1), by_row[numbers], 0).astype(np.int64)

    def questions(self, split: HeldOut) -> Sequence[Question]:
        """Return the questions with the few-shot prompt in their ids.

        `prompt` stays the row's own text, so that the examples are not stored with every prediction.
        """
        questions, examples = [], 0
        for question, row in zip(self._stored.questions(split), self._rows(split), strict=True):
            examples += len(row)
            ids = row[-1].ids[: -len(_answers(row[-1])[-1])].tolist()
            questions.append(replace(question, prompt_ids=ids, example=examples - 1))
        return questions

    def _rows(self, split: str) -> list[list[Example]]:
        if split not in self._encoded:
            rows = range(len(self._stored.samples(split)))
            self._encoded[split] = list(self._prompter.encoded(self.prompt, split, rows))
        return self._encoded[split]


def _answers(example: Example) -> list[list[int]]:
    """Return each run of tokens that carry loss."""
    runs = groupby(zip(example.ids.tolist(), example.supervised.tolist(), strict=True), lambda pair: pair[1])
    return [[token for token, _ in run] for supervised, run in runs if supervised]
