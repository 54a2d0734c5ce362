"""Prompts in, greedy text out, from a trial's saved model. MLflow loads this as a pyfunc's loader module.

Logged models name this module and `_load_pyfunc`, so neither can move.
"""

from pathlib import Path
from typing import Any, Literal

from trainables.data.finetune.few_shot import FewShot
from trainables.data.finetune.shapes import Chat
from trainables.errors import InputError
from trainables.fields import Checked
from trainables.models.files import find_again
from trainables.models.source import ModelSource

SERVING = "serving.json"
_BATCH = 16


class Serving(Checked):
    """Lies beside the folder `model`."""

    format: Literal[1] = 1
    base: ModelSource | None
    base_fingerprint: str | None
    first_id: int  # of a training row: tells whether rows began with the tokenizer's BOS
    stop_ids: list[int]
    max_new_tokens: int


class Completer:
    """Computes as the trial did: on the same quantized base, in its precision, with the same decoding."""

    def __init__(self, folder: Path) -> None:
        import torch
        from transformers import AutoTokenizer

        from trainables.hardware.devices import DTYPES, available_devices
        from trainables.models import reloading

        self._serving = serving = Serving.model_validate_json((folder / SERVING).read_bytes())
        saved, device = folder / "model", torch.device(available_devices()[0])
        note, remote_code = reloading.read_note(saved), bool(serving.base and serving.base.trust_remote_code)
        self._dtype = DTYPES[note.precision]
        self.tokenizer = AutoTokenizer.from_pretrained(saved, trust_remote_code=remote_code)
        base = None
        self._prompt = FewShot.saved_in(saved)
        if (self._prompt or reloading.holds_adapter(saved)) and serving.base and serving.base_fingerprint:
            base = find_again(serving.base, serving.base_fingerprint)
        self.model = reloading.as_trained(saved, base, device, trusted=remote_code)

    def predict(self, prompts: Any, params: dict[str, Any] | None = None) -> list[str]:
        """`prompts` is a string, a list of them, or a table with one column."""
        import numpy as np

        from trainables.hardware.devices import autocast
        from trainables.scoring.generation import generate

        ids = [self._ids(self._prompted(text)) for text in np.asarray(prompts, dtype=object).ravel()]
        stops = self._prompt.stop if self._prompt else ()
        room = (params or {}).get("max_new_tokens", self._serving.max_new_tokens)
        with autocast(self.model.device, self._dtype):
            return generate(
                self.model, self.tokenizer, ids, self._serving.stop_ids, room, _BATCH, stop_texts=stops
            )

    def _prompted(self, text: str) -> str:
        """Behind a few-shot prompt for a chat model, `text` is the user's turn."""
        if self._prompt is None or self._prompt.separator:
            return (self._prompt.text if self._prompt else "") + text
        chat = self._prompt.around(Chat([{"role": "user", "content": text}], []))
        return str(self.tokenizer.apply_chat_template(chat[0], tokenize=False, add_generation_prompt=True))

    def _ids(self, text: str) -> list[int]:
        ids: list[int] = self.tokenizer.encode(text, add_special_tokens=False)
        opening = [self._serving.first_id]
        if opening == [self.tokenizer.bos_token_id] == self.tokenizer.encode("a")[:1] != ids[:1]:
            ids = opening + ids
        context = getattr(self.model.config.get_text_config(), "max_position_embeddings", None)
        if not ids or (context and len(ids) >= context):
            limit = f"1 to {context - 1}" if context else "at least 1"
            raise InputError(f"A prompt has {len(ids)} tokens, and this model takes {limit}.")
        return ids


def _load_pyfunc(data_path: str) -> Completer:
    return Completer(Path(data_path))
