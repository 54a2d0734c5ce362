"""`sweepwright predict` and `sweeps.predict`: a trial's answers for new rows, by its sweep's own template."""

import glob
import json
import logging
import sys
from collections import Counter
from collections.abc import Callable, Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

from sweeps.commands.export import trial_with_model
from sweeps.folder.final_model import manifest_for
from sweeps.folder.serving import serving_of
from sweeps.folder.storage import load_results, open_storage
from sweeps.summary.advice import warning_on
from sweeps.terminal.console import Terminal
from sweeps.wording import counted, printable
from trainables.data.finetune.row_format import plain_values
from trainables.data.readers.reading import Reading
from trainables.data.readers.sources import read_rows
from trainables.errors import InputError, MissingFileError
from trainables.serving import Completer, Request
from trainables.storage.remote import is_uri


def predict(
    folder: str | Path,
    rows: str | Path | Iterable[Any],
    trial: str | None = None,
    *,
    max_new_tokens: int | None = None,
) -> list[dict[str, Any]]:
    """Each row's `prompt`, `answer` and `finish_reason`, by the best trial, or by `trial`: an id or an arm.

    `rows` is a file, a pandas table, or a list of rows, texts or conversations. With the sweep's `labels`,
    each answer also has its `confidence` and all the labels' `probabilities`.
    """
    predictor = _Predictor(folder, trial, max_new_tokens)
    if predictor.warning:
        logging.getLogger(__name__).warning(predictor.warning)
    if isinstance(rows, str | Path):
        return predictor.answers(predictor.read(str(rows), logging.getLogger(__name__).warning))
    if not isinstance(items := plain_values(rows), list):
        raise InputError("rows should be a file, a table or a list. Put a single row in a list.")
    return predictor.answers([predictor.request(f"row {n}", item) for n, item in enumerate(items, 1)])


def predict_in(folder: str, file: str | None, trial: str | None, room: int | None, as_json: bool) -> None:
    """The command. Without a file, each line of standard input is a row."""
    terminal, predictor = Terminal(stderr=True), _Predictor(folder, trial, room)
    if predictor.warning:
        terminal.note(predictor.warning)
    if file is None and sys.stdin.isatty():
        found = _converse(predictor, terminal, shows=not as_json)
    else:
        requests = predictor.read(file, terminal.note) if file not in (None, "-") else _piped(predictor)
        with terminal.working(f"Answering {counted(len(requests), 'row')} with {predictor.trial.id}"):
            found = predictor.answers(requests)
        if not as_json:
            print(*(_line(row) for row in found), sep="\n")
            _tell_of_cuts(found, terminal)
    if as_json:
        print(json.dumps(found, indent=1))


class _Reading(Reading):
    def broken(self, location: str, problem: object) -> None:
        """No row is skipped, so that the answers stay in step with the rows."""
        raise InputError(f"{location}: {problem}")


class _Predictor:
    """Loads its model at the first answer, so that bad input is named before that."""

    def __init__(self, folder: str | Path, trial: str | None, max_new_tokens: int | None) -> None:
        if max_new_tokens is not None and max_new_tokens < 1:
            raise InputError(f"max_new_tokens is {max_new_tokens}; it should be 1 or more.")
        self._storage = storage = open_storage(folder).to_read()
        results = load_results(storage.folder)
        self.trial = trial_with_model(results, trial, str(storage))
        self.warning = warning_on(results, self.trial)
        storage.fetch(str(self.trial.model_dir))
        manifest = manifest_for(self.trial, storage)
        self._serving = serving_of(manifest, self.trial, storage.folder)
        self._encoding, self._max_new_tokens = manifest.sweep.data_spec.encoding, max_new_tokens
        self.rows, self._device = self._serving.rows, manifest.sweep.resources.asked_device

    @cached_property
    def completer(self) -> Completer:
        import transformers

        transformers.utils.logging.disable_progress_bar()
        return Completer(self._serving, self._storage.folder / str(self.trial.model_dir), self._device)

    def request(self, location: str, given: object) -> Request:
        return Request.of(location, given, self.rows)

    def read(self, source: str, note: Callable[[str], object]) -> list[Request]:
        path = Path(source).expanduser()
        if not (is_uri(source) or glob.glob(str(path), recursive=True) or path.exists()):  # noqa: PTH207
            raise MissingFileError(
                f"no such file: {source:.200}. For the answer to a text, type or pipe it in. "
                "In Python, give a list."
            )
        reading, requests = _Reading(self._encoding, expects=self.rows.takes), []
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

    def answers(self, requests: list[Request]) -> list[dict[str, Any]]:
        return self.completer.answers(requests, self._max_new_tokens) if requests else []


def _piped(predictor: _Predictor) -> list[Request]:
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
    with terminal.working(f"Loading {predictor.trial.id}"):
        predictor.completer  # noqa: B018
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
    answer = between_lines.join(map(printable, row["answer"].strip().split("\n")))
    return f"{answer}\t{row['confidence']:.3f}" if "confidence" in row else answer
