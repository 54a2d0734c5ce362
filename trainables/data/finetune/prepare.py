"""Tokenize a sweep's data once for each tokenizer, into the cache."""

import gc
import hashlib
import json
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path

import numpy as np

from trainables.data.examples import AnswerFrame, TokenizerSource
from trainables.data.finetune.all_rows import with_all_rows
from trainables.data.finetune.chat.endings import named_stop_ids
from trainables.data.finetune.conversations import is_answer
from trainables.data.finetune.copies import digest
from trainables.data.finetune.earlier import EarlierRows
from trainables.data.finetune.scored_spans import same_text
from trainables.data.finetune.shapes import Plain, Sample
from trainables.data.finetune.splits import (
    Content,
    RowReader,
    SampleReader,
    Split,
    make_splits,
    sources_of,
)
from trainables.data.finetune.store import GROUPS, NO_ROOM, Manifest, SplitFacts, no_room
from trainables.data.finetune.writer import Writer, split_notes
from trainables.data.readers.reading import READING, Recipe
from trainables.data.readers.sources import content_digest, digest_of_files
from trainables.data.spec import DataSpec
from trainables.errors import InputError
from trainables.storage.cache import cache_root, cached_folders, content_key

_TOKENIZER_FILES = (
    *(
        "tokeniz*",
        "vocab*",
        "merges*",
        "special_tokens*",
        "added_tokens*",
        "tekken*",
        "*.model",
        "*.tiktoken",
    ),
    *("chat_template*", "additional_chat_templates/*"),
)
_OBJECTS_BETWEEN_COLLECTIONS = 50_000


def prepare_data(
    spec: DataSpec,
    base: Path,
    models: Sequence[TokenizerSource],
    max_length: int,
    *,
    prompts: bool = False,
    all_rows: bool = False,
    with_eval: bool = False,
    earlier: EarlierRows | None = None,
) -> list[Path]:
    """Return a prepared folder for each model. When they are all cached, no tokenizer is loaded.

    With `prompts` it keeps the rows' text too, of which few-shot prompts are made. `all_rows` lifts the
    train split's limit, and `with_eval` then adds the eval rows to it. No row that an `earlier` sweep
    trained on is held out.
    """
    return prepare_with(
        SampleReader(spec, earlier),
        write_splits,
        base,
        models,
        max_length,
        prompts=prompts,
        all_rows=all_rows,
        with_eval=with_eval,
    )


def prepare_with(
    reader: RowReader[Content],
    write: Callable[[dict[str, Split[Content]], list[Writer], int], None],
    base: Path,
    models: Sequence[TokenizerSource],
    max_length: int,
    *,
    prompts: bool = False,
    all_rows: bool = False,
    with_eval: bool = False,
) -> list[Path]:
    """Do the work of `prepare_data` with a task's own `reader` and `write` function."""
    spec = reader.spec
    contents = contents_of(spec, base)
    keys = _keys(reader, contents, models, max_length, Recipe(), prompts=prompts)
    keys = [content_key(key, "all rows", with_eval) for key in keys] if all_rows else keys
    by_key = dict(zip(keys, models, strict=True))

    def fill(folders: dict[str, Path]) -> None:
        with ExitStack() as stack:
            # A batch's many lists would set off full collections, which are slow beside torch's objects.
            stack.callback(gc.set_threshold, *gc.get_threshold())
            gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
            splits = make_splits(reader, base, cache_root() / "data", stack)
            if contents_of(spec, base) != contents:
                raise InputError("The data changed while it was being read. Run the command again.")
            splits = with_all_rows(splits, with_eval=with_eval) if all_rows else splits
            writers = [
                Writer(path, by_key[name], max_length, spec, keeps_samples=prompts)
                for name, path in folders.items()
            ]
            write(splits, writers, max_length)
            if spec.template_options and not all(writer.encoder.has_chatted for writer in writers):
                raise InputError(
                    "data.template_options is for the chat template, and these rows are plain text. "
                    "Set data.chat: true, or remove it."
                )

    return cached_folders("data", keys, fill)


def folder_names(
    reader: RowReader[Content],
    base: Path,
    models: Sequence[TokenizerSource],
    max_length: int,
    recipe: Recipe,
    *,
    prompts: bool = False,
) -> list[str]:
    contents = contents_of(reader.spec, base, recipe.reading)
    return _keys(reader, contents, models, max_length, recipe, prompts=prompts)


def _keys(
    reader: RowReader[Content],
    contents: dict[str, str],
    models: Sequence[TokenizerSource],
    max_length: int,
    recipe: Recipe,
    *,
    prompts: bool,
) -> list[str]:
    """Return each model's cache key.

    Stored sweeps are recognised by these keys, so an earlier recipe must go on giving the same ones.
    """
    spec, tokenizers = reader.spec, tokenizer_keys(models, recipe)
    # Which held-out rows are kept depends on every tokenizer in the sweep.
    settings = spec.model_dump(exclude={*contents, "retain", "tokenizer", "vocab_size", "show", "copies"})
    settings |= {"copies": spec.copies} if spec.copies != "exact" else {}
    settings |= {"earlier": reader.earlier.key} if reader.earlier else {}
    settings["limit"].pop("retain", None)
    if not spec.template_options:
        del settings["template_options"]
    key = content_key(recipe.reading + 2, contents, settings, sorted(set(tokenizers)), max_length)
    keys = [content_key(key, tokenizer) for tokenizer in tokenizers]
    keys = [content_key(key, reader.kind) for key in keys] if reader.kind else keys
    return [content_key(key, "samples") for key in keys] if prompts else keys


def contents_of(spec: DataSpec, base: Path, reading: int = READING) -> dict[str, str]:
    return {split: content_digest(source, base, split, reading) for split, source in sources_of(spec).items()}


def tokenizer_keys(models: Sequence[TokenizerSource], recipe: Recipe) -> list[str]:
    keys = [_tokenizer_key(model, recipe.transformers or version("transformers")) for model in models]
    if recipe.reading == 1:
        return keys
    return [content_key(key, named_stop_ids(model.path)) for key, model in zip(keys, models, strict=True)]


def _tokenizer_key(model: TokenizerSource, transformers: str) -> str:
    files = sorted({path for name in _TOKENIZER_FILES for path in model.path.glob(name) if path.is_file()})
    if not files:
        raise InputError(f"{model.name} has no tokenizer files in {model.path}. Save its tokenizer there.")
    # The model's type chooses the tokenizer's class, and the class may change how its files are read.
    config = model.path / "config.json"
    kind = json.loads(config.read_bytes()).get("model_type") if config.is_file() else None
    return content_key(digest_of_files(files), kind, model.trust_remote_code, transformers)


@dataclass
class Kept:
    """This holds a hash of each kept row and of its prompt, for counting the overlap between splits."""

    rows: bytearray = field(default_factory=bytearray)
    prompts: bytearray = field(default_factory=bytearray)
    all_have_prompts: bool = True

    def add(self, sample: Sample) -> None:
        if isinstance(sample, Plain):
            prompt: object = sample.prompt or sample.completion
            self.all_have_prompts &= bool(sample.prompt)
        else:
            prompt = sample.turns[: max(n for n, turn in enumerate(sample.turns) if is_answer(turn))]
        self.rows += digest(sample)
        self.prompts += digest(prompt)


def _shared(held_out: bytearray, other: bytearray) -> int:
    wanted, known = np.frombuffer(held_out, np.uint64), np.sort(np.frombuffer(other, np.uint64))
    return int(np.sum(known[np.searchsorted(known, wanted) % len(known)] == wanted))


def write_splits(splits: dict[str, Split[Sample]], writers: list[Writer], max_length: int) -> None:
    content, kept = hashlib.sha256(), {}
    for name, split in splits.items():
        content.update(name.encode())
        kept[name] = _write_split(name, split, writers, max_length, content)
    write_manifests(splits, kept, writers, max_length, content.hexdigest())


def write_manifests(
    splits: dict[str, Split[Content]],
    rows: dict[str, Kept],
    writers: list[Writer],
    max_length: int,
    fingerprint: str,
    unit: str = "row",
) -> None:
    """Write each folder's `data.json` and tokenizer. `unit` names what the writers counted, in notes."""
    written, facts = dict[str, Kept](), {}
    for name, split in splits.items():
        kept = rows[name]
        facts[name] = SplitFacts(
            available=len(split.pool),
            dropped=split.dropped,
            is_trained_on=split.is_trained_on,
            same_rows={other: _shared(kept.rows, theirs.rows) for other, theirs in written.items()},
            same_prompts={other: _shared(kept.prompts, theirs.prompts) for other, theirs in written.items()},
        )
        written[name] = kept
    for writer in writers:
        notes = [note for split in splits.values() for note in split.spool.notes] + writer.reading.notes
        by_split = {
            name: split_notes(name, facts[name], writer.tallies[name], max_length, unit) for name in splits
        }
        notes += [note for found in by_split.values() for note in found]
        chat = writer.encoder.chat if writer.encoder.has_chatted else None
        manifest = Manifest(
            fingerprint=fingerprint[:24],
            tokenizer_fingerprint=writer.scored.hexdigest()[:24],
            shape=", ".join(
                dict.fromkeys(shape for split in splits.values() for shape in split.spool.shapes)
            ),
            max_length=max_length,
            token_type=writer.token_type,
            stop_ids=writer.encoder.stop_ids,
            thinking=chat.thinking.mode if chat else None,
            frame=chat.frame if chat else AnswerFrame(),
            has_questions=all(kept.all_have_prompts for name, kept in written.items() if name != "train"),
            splits=facts,
            notes=list(dict.fromkeys(notes)),
            held_out_notes=[note for name, found in by_split.items() if name != "train" for note in found],
        )
        if "train" in splits and (groups := np.unique(splits["train"].groups)).any():
            groups.astype("<u8").tofile(writer.folder / GROUPS)
        writer.encoder.tokenizer.save_pretrained(writer.folder / "tokenizer")
        (writer.folder / "data.json").write_text(manifest.model_dump_json(indent=1), encoding="utf-8")


def _write_split(
    name: str, split: Split[Sample], writers: list[Writer], max_length: int, content: "hashlib._Hash"
) -> Kept:
    kept, shortest = Kept(), sys.maxsize
    with ExitStack() as stack:
        for writer in writers:
            stack.enter_context(writer.writing(name))
        for batch in split.batches():
            for (_, row, sample), *results in zip(batch, *(w.encode(batch) for w in writers), strict=True):
                # Metrics may read any field of a held-out row.
                content.update(ascii(sample if name == "train" else (sample, row)).encode())
                encoded = [examples for examples in results if examples is not None]
                if len(encoded) < len(writers):
                    split.dropped["broken"] += 1
                    continue
                if name == "train":
                    for writer, examples in zip(writers, encoded, strict=True):
                        writer.add(examples)
                elif (scored := same_text([writer.encoder for writer in writers], encoded, max_length))[0]:
                    for writer, examples, spans in zip(writers, encoded, scored, strict=True):
                        writer.add_held_out(examples, spans, row)
                else:
                    split.dropped[NO_ROOM] += 1
                    shortest = min(shortest, max(examples[0].spans[0][0] for examples in encoded))
                    continue
                kept.add(sample)
                for writer in writers:
                    writer.keep(sample)
    if not kept.rows and split.dropped[NO_ROOM]:
        raise no_room(name, max_length, shortest)
    if not kept.rows:
        reasons = [note for writer in writers for note in writer.reading.notes]
        raise InputError(" ".join([f"The chat template refuses every row of the {name} split.", *reasons]))
    return kept
