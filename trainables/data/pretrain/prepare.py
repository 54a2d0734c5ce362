"""Tokenize the text for pretraining once, into the cache."""

import hashlib
from collections.abc import Iterable, Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from trainables.data.finetune.splits import sources_of
from trainables.data.pretrain.encoding import encode_pieces
from trainables.data.pretrain.store import MANIFEST, TOKEN_BYTES, Manifest
from trainables.data.pretrain.texts import Text
from trainables.data.pretrain.token_files import TokenFiles, are_token_files
from trainables.data.pretrain.vocabulary import Vocabulary, by_character, given_vocabulary, trained_bpe
from trainables.data.readers.reading import READING, Reading
from trainables.data.readers.sources import content_digest, resolve_files
from trainables.data.spec import DataSpec, Mix
from trainables.errors import InputError
from trainables.storage.cache import cached_folder, content_key

Files = dict[str, list[Path] | None]


class Overlap(NamedTuple):
    left_out: dict[str, list[Path]]  # by split
    trained_on: list[str]  # splits of which nothing would be left, and which are kept whole

    @classmethod
    def of(cls, files: Files, contents: dict[str, str]) -> "Overlap":
        trained, overlap = {path.resolve() for path in files["train"] or ()}, cls({}, [])
        for split in [split for split in files if split != "train"]:
            shared = [path for path in files[split] or () if path.resolve() in trained]
            if shared == files[split] or contents[split] == contents["train"]:
                overlap.trained_on.append(split)
            elif shared:
                overlap.left_out[split] = shared
        return overlap

    def notes(self) -> list[str]:
        return [
            f"Files of data.train that are left out of data.{split}: {len(paths):,}, such as {paths[0].name}."
            for split, paths in self.left_out.items()
        ]


_USED_KEYS = {"train", "eval", "test", "limit", "encoding", "skip_broken", "tokenizer", "vocab_size"}
DEFAULT_VOCAB_SIZE = 8192
_BPE_SIZES = range(257, 1_000_001)  # every byte and the end token come first


class _Span(NamedTuple):
    """A split, as characters of a text or as tokens of token files."""

    source: Text | TokenFiles
    start: int
    stop: int


def prepare_corpus(spec: DataSpec, base: Path) -> Path:
    """The folder that `Corpus` opens. Paths in `spec` are relative to `base`."""
    _refuse_unused_keys(spec)
    sources = sources_of(spec)
    files = {split: resolve_files(source, base) for split, source in sources.items()}
    given = _given_vocabulary(spec, base, files)
    contents = {split: content_digest(source, base, split) for split, source in sources.items()}
    overlap = Overlap.of(files, contents)

    def fill(folder: Path) -> None:
        spans = _spans(spec, base, files, given, overlap)
        _write(folder, spec, spans, given or _made_vocabulary(spec, spans), overlap)

    return cached_folder("corpus", _key(spec, contents, given, READING, overlap), fill)


def folder_name(spec: DataSpec, base: Path, reading: int) -> str:
    sources = sources_of(spec)
    files = {
        split: resolve_files(source, base, Reading(version=reading)) for split, source in sources.items()
    }
    contents = {split: content_digest(source, base, split, reading) for split, source in sources.items()}
    return _key(spec, contents, _given_vocabulary(spec, base, files), reading, Overlap.of(files, contents))


def _key(
    spec: DataSpec, contents: dict[str, str], given: Vocabulary | None, reading: int, overlap: Overlap
) -> str:
    """Stored sweeps are recognised by this, so an earlier reading must go on giving the same."""
    tokenizer = (
        given.fingerprint if given else (spec.tokenizer or "bpe", spec.vocab_size, version("tokenizers"))
    )
    settings = spec.model_dump(include=_USED_KEYS - {*contents, "tokenizer", "vocab_size"})
    return content_key(reading, contents, settings, tokenizer, *overlap.trained_on, *overlap.notes())


def _refuse_unused_keys(spec: DataSpec) -> None:
    if unused := sorted(spec.model_dump(exclude_defaults=True).keys() - _USED_KEYS):
        raise InputError(
            f"data.{unused[0]} is for fine-tuning. Pretraining reads plain text and holds out its end. "
            "Remove the key."
        )
    if mixed := [split for split, source in sources_of(spec).items() if isinstance(source, Mix)]:
        raise InputError(f"data.{mixed[0]}: pretraining reads one whole source. Give a folder or a glob.")
    if spec.limit.test and spec.test is None:
        raise InputError("data.limit.test is set, but there is no data.test. Add that, or remove the limit.")


def _given_vocabulary(spec: DataSpec, base: Path, files: Files) -> Vocabulary | None:
    """The tokenizer that the user has, or None when one is to be made from the text."""
    name = spec.tokenizer
    tokens = next((found[0] for found in files.values() if found and are_token_files(found)), None)
    if tokens and name in (None, "char", "bpe"):
        beside = tokens.with_name("tokenizer.json").absolute()
        if name or not beside.is_file():
            raise InputError(f"{tokens} holds tokens. Set data.tokenizer to the tokenizer.json that made it.")
        name = str(beside)
    if name is None or name == "bpe":
        if (spec.vocab_size or DEFAULT_VOCAB_SIZE) not in _BPE_SIZES:
            raise InputError(f"data.vocab_size must be from {_BPE_SIZES[0]} to {_BPE_SIZES[-1]:,} for a BPE.")
        return None
    if name == "char":
        if spec.vocab_size:
            raise InputError("With tokenizer: char, the text decides the vocabulary. Remove data.vocab_size.")
        return None
    given = given_vocabulary(name, base)
    if spec.vocab_size not in (None, size := given.size - given.end_was_added):
        raise InputError(
            f"data.vocab_size is {spec.vocab_size:,}, but {name} has {size:,} tokens. Remove it."
        )
    return given


def _spans(
    spec: DataSpec, base: Path, files: Files, given: Vocabulary | None, overlap: Overlap
) -> dict[str, _Span]:
    spans = {}
    for split, source in sources_of(spec).items():
        left_out = overlap.left_out.get(split, [])
        found = [path for path in files[split] or () if path not in left_out]
        opened = (
            TokenFiles(found, given)
            if given and found and are_token_files(found)
            else Text(source, split, spec, base, left_out)
        )
        spans[split] = _Span(opened, 0, opened.length)
    whole, _, stop = spans["train"]
    held_out = 0.0
    for split, share in (("test", spec.test), ("eval", spec.eval)):
        if isinstance(share, float):
            held_out += share
            start = int(whole.length * (1 - held_out))
            spans[split], stop = _Span(whole, start, stop), start
    spans["train"] = _Span(whole, 0, stop)
    return {split: spans[split] for split in ("train", "eval", "test") if split in spans}


def _made_vocabulary(spec: DataSpec, spans: dict[str, _Span]) -> Vocabulary:
    def texts(splits: Iterable[str]) -> Iterator[str]:
        for source, start, stop in (spans[split] for split in splits):
            assert isinstance(source, Text)
            yield from (piece.text for piece in source.between(start, stop))

    if spec.tokenizer == "char":
        return by_character(texts(spans))
    return trained_bpe(texts(["train"]), spans["train"].stop, spec.vocab_size or DEFAULT_VOCAB_SIZE)


def _write(
    folder: Path, spec: DataSpec, spans: dict[str, _Span], vocabulary: Vocabulary, overlap: Overlap
) -> None:
    token_type: Literal["<u2", "<u4"] = "<u2" if vocabulary.size <= 2**16 else "<u4"
    notes = [note for span in spans.values() for note in span.source.notes] + vocabulary.notes
    counts, digests = {}, {}
    for split, (source, start, stop) in spans.items():
        batches: Iterable[ArrayLike] = (
            encode_pieces(source.between(start, stop), vocabulary, notes)
            if isinstance(source, Text)
            else source.between(start, stop)
        )
        limit, count, digest = getattr(spec.limit, split), 0, hashlib.sha256()
        with (folder / f"{split}.tokens").open("wb") as file:
            for batch in batches:
                ids = np.asarray(batch, token_type)[: limit and limit - count]
                file.write(ids.data)
                digest.update(ids.data)
                count += len(ids)
                if count == limit:
                    notes.append(f"data.limit.{split} keeps the first {limit:,} tokens of that split.")
                    break
        if count < 2:
            raise InputError(
                f"The {split} split has fewer than the 2 tokens that one prediction needs. "
                "Give it more text, a larger share or a higher limit."
            )
        counts[split], digests[split] = count, digest.hexdigest()
    manifest = Manifest(
        fingerprint=content_key(digests, vocabulary.fingerprint),
        tokenizer_fingerprint=vocabulary.fingerprint,
        token_type=token_type,
        vocab_size=vocabulary.size,
        end_id=vocabulary.end_id,
        token_counts=counts,
        notes=list(dict.fromkeys([*notes, *overlap.notes()])),
        held_out_notes=overlap.notes(),
        trained_on=overlap.trained_on,
    )
    np.save(folder / TOKEN_BYTES, vocabulary.token_bytes())
    vocabulary.save(folder / "tokenizer")
    (folder / MANIFEST).write_text(manifest.model_dump_json(indent=1), encoding="utf-8")
