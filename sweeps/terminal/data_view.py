"""What `sweepwright data` shows: how the rows were read, and which text carries loss."""

import re
from itertools import groupby
from pathlib import Path
from typing import Any, cast

import numpy as np
from rich.console import Console
from rich.table import Table
from rich.text import Text

from trainables.data.examples import Example, HeldOut
from trainables.data.finetune.store import NO_ROOM, Dataset
from trainables.data.pretrain.store import Corpus
from trainables.settings import LossOn

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def describe(folder: Path, rows: int, max_length: int, loss_on: LossOn) -> dict[str, Any]:
    """A prepared folder as a trial with these settings sees it, with `rows` examples of each split."""
    data = Dataset(folder)
    decoder = _Decoder(data.tokenizer_dir)
    splits = {}
    for split, facts in data.manifest.splits.items():
        index, dropped = data.index(split), dict(facts.dropped)
        if split == "train":
            examples, limit = data.training(max_length, loss_on), max_length
            if left_out := len(index) - len(examples):
                dropped[NO_ROOM] = left_out
            index = index[data.training_rows(max_length, loss_on)]
        else:
            examples, limit = data.scoring(cast(HeldOut, split), max_length), data.manifest.max_length
        lengths = index["uncut_length"]
        splits[split] = {
            "rows": len(examples),
            "available": facts.available,
            "dropped": dropped,
            "cut": int(np.sum(index["answers_end"] > limit)),
            "tokens": int(np.minimum(lengths, limit).sum()),
            "lengths": {
                name: int(np.percentile(lengths, share, method="nearest"))
                for name, share in {"min": 0, "median": 50, "p95": 95, "max": 100}.items()
            },
            "overlap": {
                other: {"rows": count, "prompts": facts.same_prompts[other]}
                for other, count in facts.same_rows.items()
            },
            "examples": [decoder.example(example) for example in examples[:rows]],
        }
    return {
        "format": 1,
        "shape": data.manifest.shape,
        "fingerprint": data.fingerprint,
        "max_length": max_length,
        "loss_on": loss_on,
        "notes": data.notes,
        "splits": splits,
    }


def describe_corpus(folder: Path, rows: int, max_length: int) -> dict[str, Any]:
    """The same for pretraining, where a row is a block of the token stream."""
    corpus = Corpus(folder)
    decoder = _Decoder(corpus.tokenizer_dir)
    splits = {}
    for split, tokens in corpus.token_counts.items():
        held_out = cast(HeldOut, split)
        blocks = (
            corpus.training(max_length, "all") if split == "train" else corpus.scoring(held_out, max_length)
        )
        splits[split] = {
            "rows": len(blocks),
            "available": len(blocks),
            "dropped": {},
            "cut": 0,
            "tokens": tokens,
            "lengths": dict.fromkeys(("median", "p95", "max"), len(blocks[0].ids)),
            "examples": [decoder.example(block) for block in blocks[:rows]],
        }
    return {
        "format": 1,
        "shape": f"blocks of text, with a vocabulary of {corpus.vocab_size:,}",
        "fingerprint": corpus.fingerprint,
        "max_length": max_length,
        "loss_on": "all",
        "notes": corpus.notes,
        "splits": splits,
    }


class _Decoder:
    def __init__(self, folder: Path) -> None:
        # The tokenizers library loads in a moment, where transformers takes seconds.
        if (folder / "tokenizer.json").is_file():
            from tokenizers import Tokenizer

            self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        else:
            from transformers import AutoTokenizer

            self.tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)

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
        }


def _literal(text: str, style: str = "") -> Text:
    """Text that neither rich nor the terminal takes for a command."""
    return Text(_CONTROL.sub(lambda match: ascii(match[0])[1:-1], text), style)


def show(description: dict[str, Any], console: Console) -> None:
    settings = f"max_length {description['max_length']}, loss on {description['loss_on']}"
    console.print(_literal(f"Shape: {description['shape']}; {settings}"))
    table = Table("split", box=None, caption="Lengths are in tokens, before cutting.", caption_justify="left")
    for heading in ("rows", "before limit", "dropped", "cut", "tokens", "median", "95%", "longest"):
        table.add_column(heading, justify="right")
    for name, split in description["splits"].items():
        counts = (
            split["rows"],
            split["available"],
            sum(split["dropped"].values()),
            split["cut"],
            split["tokens"],
        )
        lengths = (split["lengths"][key] for key in ("median", "p95", "max"))
        table.add_row(name, *(f"{number:,}" for number in (*counts, *lengths)))
    console.print(table)
    for note in description["notes"]:
        console.print(_literal(note, "yellow"))
    # The marks show it where there is no colour, and they make spaces at the edges visible.
    opening, closing = "⟦⟧" if console.encoding.startswith("utf") else ("[[", "]]")
    if any(split["examples"] for split in description["splits"].values()):
        console.print(_literal(f"\nText between {opening} and {closing} carries loss."))
    for name, split in description["splits"].items():
        for number, example in enumerate(split["examples"], 1):
            console.print(Text(f"\n{name} {number} ({example['tokens']:,} tokens)", "bold"))
            text = Text()
            for part in example["parts"]:
                shown = part["text"].encode(console.encoding, "backslashreplace").decode(console.encoding)
                text += (
                    _literal(opening + shown + closing, "green") if part["supervised"] else _literal(shown)
                )
            console.print(text, soft_wrap=True)
