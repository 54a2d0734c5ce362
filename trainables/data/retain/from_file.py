"""The user's own retain rows, tokenized into the cache as eval rows are."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from trainables.data.examples import TokenizerSource
from trainables.data.finetune.prepare import tokenizer_keys, write_splits
from trainables.data.finetune.shapes import recognise, wants_chat
from trainables.data.finetune.splits import SampleReader, Split, Spool, fill_spool
from trainables.data.finetune.writer import Writer
from trainables.data.readers.reading import READING, Reading, Recipe, listed
from trainables.data.readers.sources import content_digest, read_rows
from trainables.data.retain import SPLIT
from trainables.data.spec import DataSpec, HubSource
from trainables.data.templates import find_field
from trainables.errors import InputError
from trainables.storage.cache import cached_folders, content_key

MOST_ROWS = 500  # without data.limit.retain. Every trial scores them all


def prepare_retain(
    spec: DataSpec, base: Path, models: Sequence[TokenizerSource], max_length: int
) -> list[Path]:
    """A prepared folder for each model."""
    source, most = spec.retain, spec.limit.retain or MOST_ROWS
    assert source is not None
    content = content_digest(source, base, SPLIT)
    spec, tokenizers = _suited_to(source, spec, base), tokenizer_keys(models, Recipe())
    settings = spec.model_dump(exclude={"train", "eval", "test", "retain", "limit", "show", "copies"})
    shared = content_key(READING, content, settings, most, sorted(set(tokenizers)), max_length)
    keys = [content_key(shared, tokenizer) for tokenizer in tokenizers]
    by_key = dict(zip(keys, models, strict=True))

    def fill(folders: dict[str, Path]) -> None:
        with tempfile.TemporaryFile(dir=next(iter(folders.values())).parent) as file:
            spool = Spool(file)
            fill_spool(spool, SPLIT, source, base, SampleReader(spec))
            # The rest speak of what is trained on, and of settings that are the train split's.
            spool.notes[:] = [note for note in spool.notes if "trained on" not in note]
            chosen = np.zeros(spool.rows, dtype=np.bool_)
            chosen[np.random.RandomState(spec.seed).permutation(spool.rows)[:most]] = True
            if spool.rows > most and not spec.limit.retain:
                spool.notes.append(
                    f"retain_loss is measured on a random {most} of the {spool.rows:,} retain rows. "
                    "data.limit.retain sets how many."
                )
            writers = [Writer(path, by_key[key], max_length, spec) for key, path in folders.items()]
            write_splits(
                {SPLIT: Split(spool, chosen, np.arange(spool.rows), spool.dropped)}, writers, max_length
            )

    return cached_folders("retain", keys, fill)


def _suited_to(source: str | HubSource, spec: DataSpec, base: Path) -> DataSpec:
    """The sweep's templates are for rows that have their fields. Other rows are read by their own shape."""

    spec = spec.model_copy(update={"rejected": None, "group": None, "good": None})

    def suited(fields: list[str]) -> DataSpec | None:
        bare = spec.model_copy(update={"prompt": None, "completion": None, "system": None})
        if spec.completion is not None and recognise(fields, spec):
            return spec
        if (shape := recognise(fields, bare)) and shape.name != "text":
            return bare.model_copy(update={"chat": wants_chat(spec) or spec.chat})
        name = next((name for name in ("text", "content") if find_field(name, fields) is not None), None)
        return bare.model_copy(update={"chat": None, "completion": f"{{{name}}}"}) if name else None

    reading = Reading(spec.encoding, spec.skip_broken, lambda fields: suited(fields) is not None)
    for location, row in read_rows(source, base, reading, SPLIT):
        if found := suited(list(row)):
            return found
        raise InputError(
            f'{location}: data.retain has no text here. A row needs a field "text", a conversation under '
            f'"messages", or a prompt and its answer. This row has: {listed(row)}.'
        )
    raise InputError(f"data.retain: {source} holds no text. Add rows, or set data.retain: auto.")
