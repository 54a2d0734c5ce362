"""`sweepwright predict` and `sweeps.predict`: a trial's answers for new rows, by its sweep's own template."""

import glob
import json
import logging
import sys
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import BadZipFile

from sweeps.commands.export import trial_with_model
from sweeps.folder.final_model import manifest_for
from sweeps.folder.manifest import SweepManifest, load_manifest
from sweeps.folder.references import FittedReference
from sweeps.folder.results import Results
from sweeps.folder.serving import serving_of
from sweeps.folder.storage import Storage, load_results, open_storage
from sweeps.summary.advice import warning_on
from sweeps.summary.references import failures
from sweeps.terminal.console import Terminal
from sweeps.wording import counted, printable
from trainables.data.finetune.row_format import RowFormat, plain_values
from trainables.data.finetune.store import Dataset
from trainables.data.finetune.tokens import Encoder
from trainables.data.readers.reading import BrokenRow, Reading
from trainables.data.readers.sources import read_rows
from trainables.errors import InputError, MissingFileError
from trainables.models.source import ModelSource
from trainables.references.reference import Reply
from trainables.references.texts import decoder_of
from trainables.serving import Completer, Request
from trainables.storage.remote import is_uri


def predict(
    folder: str | Path,
    rows: str | Path | Iterable[Any],
    trial: str | None = None,
    *,
    max_new_tokens: int | None = None,
    min_confidence: float | None = None,
) -> list[dict[str, Any]]:
    """Each row's `prompt`, `answer` and `finish_reason`, by the best trial, or by `trial`.

    `trial` is a trial's id, or the name of an arm or a reference.
    `rows` is a file, a pandas table, or a list of rows, texts or conversations. With the sweep's `labels`,
    each answer also has its `confidence` and all the labels' `probabilities`, and an answer whose
    confidence is below `min_confidence` is None.
    """
    predictor = _predictor(folder, trial, max_new_tokens)
    predictor.abstain_below(min_confidence)
    if predictor.warning:
        logging.getLogger(__name__).warning(predictor.warning)
    if isinstance(rows, str | Path):
        return predictor.answers(predictor.read(str(rows), logging.getLogger(__name__).warning))
    if not isinstance(items := plain_values(rows), list):
        raise InputError("rows should be a file, a table or a list. Put a single row in a list.")
    return predictor.answers([predictor.request(f"row {n}", item) for n, item in enumerate(items, 1)])


def predict_in(
    folder: str,
    file: str | None,
    trial: str | None,
    room: int | None,
    as_json: bool,
    min_confidence: float | None = None,
) -> None:
    """The command. Without a file, each line of standard input is a row."""
    terminal, predictor = Terminal(stderr=True), _predictor(folder, trial, room)
    predictor.abstain_below(min_confidence)
    if predictor.warning:
        terminal.note(predictor.warning)
    if file is None and sys.stdin.isatty():
        found = _converse(predictor, terminal, shows=not as_json)
    else:
        requests = predictor.read(file, terminal.note) if file not in (None, "-") else _piped(predictor)
        with terminal.working(f"Answering {counted(len(requests), 'row')} with {predictor.name}"):
            found = predictor.answers(requests)
        if not as_json:
            print(*(_line(row) for row in found), sep="\n")
            _tell_of_cuts(found, terminal)
        if min_confidence is not None:
            answered = sum(row["answer"] is not None for row in found)
            terminal.line(f"Answered {answered:,} of {counted(len(found), 'row')}.", "dim")
    if as_json:
        print(json.dumps(found, indent=1))


class _Reading(Reading):
    def broken(self, location: str, problem: object) -> None:
        """No row is skipped, so that the answers stay in step with the rows."""
        raise InputError(f"{location}: {problem}")


class _Asked(NamedTuple):
    request: Request
    given: object


Answer = Callable[[list[_Asked]], list[dict[str, Any]]]


def _predictor(folder: str | Path, wanted: str | None, max_new_tokens: int | None) -> "_Predictor":
    if max_new_tokens is not None and max_new_tokens < 1:
        raise InputError(f"max_new_tokens is {max_new_tokens}; it should be 1 or more.")
    storage = open_storage(folder).to_read()
    results, manifest = load_results(storage.folder), load_manifest(storage.folder)
    if wanted in manifest.references and all(trial.id != wanted for trial in results.all_trials):
        return _ByReference(storage, manifest, str(wanted))
    return _ByTrial(storage, manifest, results, wanted, max_new_tokens)


class _Predictor(ABC):
    """Loads its model at the first answer, so that bad input is named before that."""

    name: str
    rows: RowFormat
    warning: str | None = None
    may_have_confidence = True  # False if it is known not to, before the model is loaded
    _min_confidence: float | None = None

    def __init__(self, storage: Storage, manifest: SweepManifest) -> None:
        self._storage, self._manifest = storage, manifest

    @abstractmethod
    def load(self) -> Answer: ...

    @cached_property
    def loaded(self) -> Answer:
        return self.load()

    def request(self, location: str, given: object) -> _Asked:
        return _Asked(Request.of(location, given, self.rows), given)

    def read(self, source: str, note: Callable[[str], object]) -> list[_Asked]:
        path = Path(source).expanduser()
        if not (is_uri(source) or glob.glob(str(path), recursive=True) or path.exists()):  # noqa: PTH207
            raise MissingFileError(
                f"no such file: {source:.200}. For the answer to a text, type or pipe it in. "
                "In Python, give a list."
            )
        reading, requests = _Reading(self._manifest.sweep.data_spec.encoding, expects=self.rows.takes), []
        empty: Counter[str] = Counter()
        for location, row in read_rows(source, Path.cwd(), reading, "test"):
            is_line = ".txt" in Path(location.rpartition(":")[0].lower()).suffixes[-2:] and [*row] == ["text"]
            requests.append(self.request(location, row["text"] if is_line else row))
            empty.update(self.rows.empty(row))
        for name, count in empty.items():
            reading.note(f'"{name}" is empty in {counted(count, "row")}, answered all the same.')
        for sentence in reading.notes:
            note(sentence)
        if not requests:
            raise InputError(f"{source} has no rows.")
        return requests

    def answers(self, requests: list[_Asked]) -> list[dict[str, Any]]:
        found = self.loaded(requests) if requests else []
        if (least := self._min_confidence) is None:
            return found
        if any("confidence" not in row for row in found):
            raise self._without_confidence()
        return [row if row["confidence"] >= least else row | {"answer": None} for row in found]

    def abstain_below(self, confidence: float | None) -> None:
        if confidence is not None and not 0 <= confidence <= 1:
            raise InputError(
                f"--min-confidence is {confidence:g}. Give a probability from 0 to 1, as in 0.9."
            )
        if confidence is not None and not self.may_have_confidence:
            raise self._without_confidence()
        self._min_confidence = confidence

    def _without_confidence(self) -> InputError:
        return InputError(
            f"--min-confidence: {self.name} does not choose among labels, so its answers have no confidence. "
            "Leave the option out, or run a new sweep with labels: auto."
        )


class _ByTrial(_Predictor):
    def __init__(
        self,
        storage: Storage,
        manifest: SweepManifest,
        results: Results,
        wanted: str | None,
        room: int | None,
    ) -> None:
        super().__init__(storage, manifest)
        self._trial, self._room = trial_with_model(results, wanted, str(storage)), room
        storage.fetch(str(self._trial.model_dir))
        self._serving = serving_of(manifest_for(self._trial, storage), self._trial, storage.folder)
        self.name, self.rows = self._trial.id, self._serving.rows
        self.warning = warning_on(results, self._trial)
        self.may_have_confidence = bool(self._serving.labels.ids)

    def load(self) -> Answer:
        import transformers

        transformers.utils.logging.disable_progress_bar()
        saved = self._storage.folder / str(self._trial.model_dir)
        completer = Completer(self._serving, saved, self._manifest.sweep.resources.asked_device)
        return lambda asked: completer.answers([one.request for one in asked], self._room)


class _ByReference(_Predictor):
    """Formats a row as for a trial, since the reference has learned from the prompts' text."""

    def __init__(self, storage: Storage, manifest: SweepManifest, name: str) -> None:
        super().__init__(storage, manifest)
        self.name, self._reference = name, manifest.references[name]
        if self._reference.exists:
            raise InputError(
                f"The reference {name} is {self._reference.model}, which this sweep only scored. "
                "Predict with that model itself."
            )
        if self._reference.error:
            raise InputError(failures({name: self._reference})[0])
        for needed in (self._reference.folder, "tokens"):
            storage.fetch(needed)
        self._data = Dataset(storage.folder / manifest.data.dirs[manifest.sweep.values_of("model")[0]])
        self.rows = RowFormat.of(manifest.sweep.data_spec, self._data)

    def load(self) -> Answer:
        data, trusted = self._data, self._manifest.sweep.trust_remote_code
        folder = self._storage.folder / self._reference.folder
        try:
            fitted = FittedReference(
                self._reference.method, folder, decoder_of(data, trust_remote_code=trusted)
            )
        except (OSError, ValueError, KeyError, BadZipFile) as error:
            raise InputError(
                f"The reference {self.name} cannot be loaded: {str(error).rstrip('.')}. "
                f"To fit it anew, remove {self._storage}/{self._reference.folder} and run the sweep again."
            ) from error
        source = ModelSource(name=self.name, path=data.tokenizer_dir, trust_remote_code=trusted)
        encoder = Encoder(source, lambda _: None, 2**31, {})

        def answer(asked: list[_Asked]) -> list[dict[str, Any]]:
            prompts, ids = zip(*(_prompt_of(one.request, encoder) for one in asked), strict=True)
            return list(map(_answered, prompts, fitted.replies(ids, [one.given for one in asked])))

        return answer


def _prompt_of(request: Request, encoder: Encoder) -> tuple[str, list[int]]:
    assert not isinstance(request.content, str), "only a model that continues text takes a bare one"
    try:
        return encoder.last_prompt(request.content)
    except BrokenRow as problem:
        raise InputError(f"{request.location}: {problem}") from None


def _answered(prompt: str, reply: Reply) -> dict[str, Any]:
    row: dict[str, Any] = {"prompt": prompt, "answer": reply.answer, "finish_reason": "stop"}
    if reply.probabilities:
        row |= {"confidence": reply.probabilities[reply.answer], "probabilities": reply.probabilities}
    return row


def _piped(predictor: _Predictor) -> list[_Asked]:
    try:
        lines = sys.stdin.buffer.read().decode("utf-8-sig").replace("\r\n", "\n").split("\n")
    except UnicodeDecodeError:
        raise InputError("Standard input is not UTF-8. Give the rows as a file.") from None
    if not any(map(str.strip, lines)):
        raise InputError("Standard input is empty. Give a file of rows, or a text on each line.")
    return [
        predictor.request(f"line {number}", predictor.rows.typed(line))
        for number, line in enumerate(lines, 1)
        if line.strip()
    ]


def _converse(predictor: _Predictor, terminal: Terminal, *, shows: bool) -> list[dict[str, Any]]:
    with terminal.working(f"Loading {predictor.name}"):
        predictor.loaded  # noqa: B018
    terminal.line("Type a text, or a row as JSON, and press Enter. Ctrl-D ends.", "dim")
    found = []
    for line in filter(str.strip, sys.stdin):
        try:
            found += predictor.answers(
                [predictor.request("That line", predictor.rows.typed(line.rstrip("\n")))]
            )
        except InputError as error:
            terminal.line(str(error), "red")
        else:
            if shows:
                print(_line(found[-1], between_lines="\n"), flush=True)
                _tell_of_cuts(found[-1:], terminal)
    return found


def _tell_of_cuts(found: list[dict[str, Any]], terminal: Terminal) -> None:
    if cut := sum(row["finish_reason"] == "length" for row in found):
        terminal.note(
            f"The limit of tokens cut {counted(cut, 'answer')} short. "
            "--max-new-tokens sets it, within the model's context."
        )


def _line(row: dict[str, Any], between_lines: str = "\\n") -> str:
    text = "null" if row["answer"] is None else row["answer"]
    answer = between_lines.join(map(printable, text.strip().split("\n")))
    return f"{answer}\t{row['confidence']:.3f}" if "confidence" in row else answer
