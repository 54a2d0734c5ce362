"""Examples as text again, in parts that do or do not carry loss."""

from itertools import groupby
from pathlib import Path
from typing import Any

from trainables.data.examples import Example


class Decoder:
    def __init__(self, folder: Path, *, trust_remote_code: bool = False) -> None:
        # The tokenizers library loads in a moment, where transformers takes seconds.
        if (folder / "tokenizer.json").is_file():
            from tokenizers import Tokenizer

            self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        else:
            from transformers import AutoTokenizer

            self.tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)

    def example(self, example: Example) -> dict[str, Any]:
        ids, parts, end, before = example.ids.tolist(), list[dict[str, Any]](), 0, ""
        for supervised, run in groupby(example.supervised.tolist()):
            # Decoding a part alone would lose a SentencePiece token's leading space.
            end += len(list(run))
            text = self.tokenizer.decode(ids[:end], skip_special_tokens=False)
            shown = text if end == len(ids) else text.rstrip("\ufffd")
            parts.append({"text": shown[len(before) :], "supervised": supervised})
            before = shown
        return {
            "text": before,
            "supervised": "".join(part["text"] for part in parts if part["supervised"]),
            "tokens": len(ids),
            "parts": parts,
            "ids": ids,
            "mask": example.supervised.tolist(),
        }
