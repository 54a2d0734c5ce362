"""What `sweepwright data` shows: how the rows were read, and which text carries loss."""

import re
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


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
        for place, example in enumerate(split["examples"]):
            number = example.get("row", place) + 1  # the pieces of a conversation share theirs
            side = f", {example['side']}" if "side" in example else ""
            console.print(Text(f"\n{name} {number}{side} ({example['tokens']:,} tokens)", "bold"))
            text = Text()
            for part in example["parts"]:
                shown = part["text"].encode(console.encoding, "backslashreplace").decode(console.encoding)
                text += (
                    _literal(opening + shown + closing, "green") if part["supervised"] else _literal(shown)
                )
            console.print(text, soft_wrap=True)
