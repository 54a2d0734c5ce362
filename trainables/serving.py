"""Answers from a trial's saved model, for `predict` and for MLflow, which loads this as a pyfunc's loader.

Logged models name this module and `_load_pyfunc`, so neither can move.
"""

from functools import cached_property, partial
from pathlib import Path
from threading import Lock
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from trainables.data.examples import AnswerFrame
from trainables.data.finetune.few_shot import FewShot
from trainables.data.finetune.row_format import RowFormat, served_inputs
from trainables.data.finetune.shapes import Plain, Sample
from trainables.data.finetune.tokens import Encoder
from trainables.data.readers.reading import BrokenRow
from trainables.errors import InputError
from trainables.fields import Checked
from trainables.forward.passes import GENERATION_ROWS
from trainables.methods import METHODS
from trainables.models.files import find_again
from trainables.models.source import ModelSource
from trainables.scoring.labels import Labels

if TYPE_CHECKING:
    from trainables.forward.paths import Reader
    from trainables.scoring.generation import Written

SERVING = "serving.json"
_FIRST_TOKENS = (
    256  # few answers take more, and a batch must leave each of its rows the room that it may take
)
_INVALID_PARAMETER_VALUE = 1000  # MLflow's code, for which its server answers 400


class Serving(Checked):
    """Lies beside the folder `model`."""

    format: Literal[1] = 1
    base: ModelSource | None
    base_fingerprint: str | None
    first_id: int  # of a training row: tells whether rows began with the tokenizer's BOS
    stop_ids: list[int]
    max_new_tokens: int
    rows: RowFormat = RowFormat()
    frame: AnswerFrame = AnswerFrame()
    labels: Labels = Labels()


class Request(NamedTuple):
    """One input. Text is a prompt that is formatted already."""

    location: str
    content: Sample | str

    @classmethod
    def of(cls, location: str, given: object, rows: RowFormat) -> "Request":
        try:
            sample = rows.sample(given)
        except BrokenRow as problem:
            raise InputError(f"{location}: {problem}") from None
        return cls(location, sample.prompt if isinstance(sample, Plain) and rows == RowFormat() else sample)


class Completer:
    """Computes as the trial did: on the same quantized base, in its precision, with the same decoding."""

    def __init__(self, serving: Serving, saved: Path, asked: str = "auto") -> None:
        import torch

        from trainables.forward.paths import forward_for
        from trainables.hardware.detection import device_for
        from trainables.hardware.devices import DTYPES
        from trainables.models import reloading

        self._serving, device = serving, torch.device(device_for(asked))
        note, remote_code = reloading.read_note(saved), bool(serving.base and serving.base.trust_remote_code)
        self._dtype = DTYPES[note.precision]
        self._saved = ModelSource(name=str(saved), path=saved, trust_remote_code=remote_code)
        self.tokenizer = self._saved.tokenizer()
        base = None
        self._prompt = FewShot.saved_in(saved)
        if (self._prompt or reloading.holds_adapter(saved)) and serving.base and serving.base_fingerprint:
            base = find_again(serving.base, serving.base_fingerprint)
        self.model = reloading.as_trained(saved, base, device, trusted=remote_code)
        self._forward = forward_for(self.model, self._dtype, fuses=METHODS[note.method].can_fuse)
        self._batch = GENERATION_ROWS[device.type]
        self._one_at_a_time = Lock()  # a server may call from several threads, and a pass adapts the model

    def predict(self, given: Any, params: dict[str, Any] | None = None) -> list[Any]:
        """MLflow's call. A string is a formatted prompt; rows and chat messages are formatted here."""
        try:
            return self._predict(given, params or {})
        except InputError as error:
            from mlflow.exceptions import MlflowException

            # MLflow's server passes on only the messages of its own errors.
            both = type("InputError", (MlflowException, InputError), {})
            raise both(str(error), error_code=_INVALID_PARAMETER_VALUE) from error

    def _predict(self, given: Any, params: dict[str, Any]) -> list[Any]:
        rows, requests = self._serving.rows, []
        # Behind examples in a chat template, no text can be formatted already.
        takes_prompts = self._prompt is None or not rows.chat
        for number, item in enumerate(served_inputs(given, rows), 1):
            is_prompt, location = isinstance(item, str) and takes_prompts, f"input {number}"
            requests.append(Request(location, item) if is_prompt else Request.of(location, item, rows))
        found = self.answers(requests, params.get("max_new_tokens"))
        return found if params.get("probabilities") else [row["answer"] for row in found]

    def answers(self, requests: list[Request], max_new_tokens: int | None = None) -> list[dict[str, Any]]:
        """Each one's `prompt`, `answer` and `finish_reason`; with labels, their probabilities too."""
        from trainables.hardware.devices import autocast
        from trainables.scoring.label_choice import label_probabilities

        serving, encoded = self._serving, list(map(self._encoded, requests))
        prompts, ids = [text for text, _ in encoded], [ids for _, ids in encoded]
        with (
            self._one_at_a_time,
            autocast(self.model.device, self._dtype),
            self._forward.decoding() as reader,
        ):
            if serving.labels.ids:
                # As a rule a tuned model's likeliest label is its trial's answer. A prompted model has
                # not learned to keep to the labels, so only the trial's search gives the scored answer.
                found = label_probabilities(
                    self.model, ids, serving.labels, self._batch, reader=reader, is_whole=not self._prompt
                )
                return list(map(_likeliest, prompts, found))
            room = serving.max_new_tokens if max_new_tokens is None else max_new_tokens
            written = self._written(ids, room, reader)
        return [
            {
                "prompt": prompt,
                "answer": one.text if isinstance(content, str) else serving.frame.answer(prompt, one.text),
                "finish_reason": "length" if one.is_cut else "stop",
            }
            for (_, content), prompt, one in zip(requests, prompts, written, strict=True)
        ]

    def _written(self, prompts: list[list[int]], room: int, reader: "Reader | None") -> "list[Written]":
        from trainables.scoring.generation import write_answers

        write = partial(
            write_answers,
            self.model,
            self.tokenizer,
            stop_ids=self._serving.stop_ids,
            batch_size=self._batch,
            reader=reader,
            stop_texts=self._prompt.stop if self._prompt else (),
        )
        found = write(prompts, max_new_tokens=min(room, _FIRST_TOKENS))
        going = [row for row, one in enumerate(found) if one.is_cut and room > _FIRST_TOKENS]
        whole = write(
            [prompts[row] for row in going], max_new_tokens=room, begun=[found[row].ids for row in going]
        )
        for row, one in zip(going, whole, strict=True):
            found[row] = one
        return found

    @cached_property
    def _encoder(self) -> Encoder:
        """The saved chat template has the sweep's options in it."""
        encoder = Encoder(self._saved, lambda _: None, 2**31, {})
        encoder.stop_ids = self._serving.stop_ids
        return encoder

    def _encoded(self, request: Request) -> tuple[str, list[int]]:
        """The row's own prompt, and the ids of all that the model reads: a few-shot prompt's examples too."""
        from trainables.scoring.decoding import context_of

        location, content = request
        if isinstance(content, str):
            prompt, ids = content, self._ids((self._prompt.text if self._prompt else "") + content)
        else:
            try:
                prompt, ids = self._encoder.last_prompt(content)
                if self._prompt:
                    ids = self._encoder.last_prompt(self._prompt.around(content))[1]
            except BrokenRow as problem:
                raise InputError(f"{location}: {problem}") from None
        most = context_of(self.model) - max(map(len, self._serving.labels.ids), default=1)
        if not 0 < len(ids) <= most:
            limit = f"1 to {most}" if ids else "at least 1"
            raise InputError(f"{location}: its prompt has {len(ids)} tokens, and this model takes {limit}.")
        return prompt, ids

    def _ids(self, text: str) -> list[int]:
        ids: list[int] = self.tokenizer.encode(text, add_special_tokens=False)
        opening = [self._serving.first_id]
        if opening == [self.tokenizer.bos_token_id] == self.tokenizer.encode("a")[:1] != ids[:1]:
            return opening + ids
        return ids


def _likeliest(prompt: str, probabilities: dict[str, float]) -> dict[str, Any]:
    answer, confidence = next(iter(probabilities.items()))
    return {
        "prompt": prompt,
        "answer": answer,
        "finish_reason": "stop",
        "confidence": confidence,
        "probabilities": probabilities,
    }


def _load_pyfunc(data_path: str) -> Completer:
    return Completer(
        Serving.model_validate_json(Path(data_path, SERVING).read_bytes()), Path(data_path, "model")
    )
