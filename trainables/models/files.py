"""Finding a model: in a folder, or on the hub at a revision that then stays fixed."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trainables.errors import InputError, MissingFileError
from trainables.models.hub import download
from trainables.models.loading import from_config
from trainables.models.source import ModelSource

_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken"]
# Tried in turn: a repository often holds the same weights in several formats.
_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")
FINGERPRINT = "sweepwright-fingerprint"  # a file beside weights that we merged


def find_model(
    name: str,
    base: Path,
    *,
    revision: str | None = None,
    trust_remote_code: bool = False,
    weights: bool = True,
) -> ModelSource:
    """With `weights` false, only the configuration and the tokenizer are fetched."""
    folder = base / Path(name).expanduser()
    if folder.is_dir():
        path, revision = folder.resolve(), None
    elif folder.exists():
        raise InputError(f"model: {name} is a file. Give the folder that holds config.json.")
    elif name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise MissingFileError(f"model: there is no folder {folder}.")
    else:
        path = download(name, folder, revision, _SMALL_FILES + (["*.py"] if trust_remote_code else []))
        revision = path.name
    if not (path / "config.json").exists():
        adapter = (path / "adapter_config.json").exists()
        hint = (
            " It is an adapter: merge it first, with sweepwright export --format merged." if adapter else ""
        )
        raise InputError(f"model: {name} has no config.json.{hint}")
    source = ModelSource(name=name, path=path, revision=revision, trust_remote_code=trust_remote_code)
    for pattern in _WEIGHTS if weights else ():
        if revision:
            download(name, folder, revision, [pattern], progress=not any(path.glob(pattern)))
        if any(path.glob(pattern)):
            break
    else:
        if weights:
            raise MissingFileError(f"model: {name} has no weights ({' or '.join(_WEIGHTS)}).")
    return source


def has_weights(folder: Path) -> bool:
    """All of them: a download may have been cut off between two shards."""
    for whole in ("model.safetensors", "pytorch_model.bin"):
        index = folder / f"{whole}.index.json"
        files = set(json.loads(index.read_bytes())["weight_map"].values()) if index.exists() else {whole}
        if all((folder / file).exists() for file in files):
            return True
    return False


def find_again(source: ModelSource, fingerprint: str) -> ModelSource:
    """The very weights that a sweep trained on, perhaps on another machine."""
    found = find_model(
        source.base_name, Path(), revision=source.revision, trust_remote_code=source.trust_remote_code
    )
    if model_fingerprint(found) != fingerprint:
        raise InputError(f"The model in {found.path} is not the one that the sweep trained on.")
    return found.model_copy(update={"name": source.name, "layout": source.layout, "trial": source.trial})


def empty_model(source: ModelSource) -> Any:
    """The model without its weights: enough for shapes, names and sizes."""
    import torch

    try:
        config = source.config()
        with torch.device("meta"):
            model = from_config(source)
    except InputError:
        raise
    except (OSError, ValueError, KeyError) as error:
        if not source.trust_remote_code and b'"auto_map"' in (source.path / "config.json").read_bytes():
            raise InputError(
                f"model: {source.name} brings code of its own. To run that code, set trust_remote_code: true."
            ) from error
        cause = str(error).strip().splitlines()[0]
        raise InputError(
            f"model: {source.name} is not a causal language model that we can load: {cause}"
        ) from error
    if getattr(config, "is_decoder", True) is False and config.model_type.endswith(("bert", "berta")):
        raise InputError(f"model: {source.name} is an encoder. Give a causal language model.")
    return model


def write_generation_config(
    origin: ModelSource, stop_ids: list[int], folder: Path, room: int | None = None
) -> None:
    """A chat template may end an answer with a token at which the base model would not stop.

    `room` is the tokens that an answer may take. Told nothing, transformers cuts it at 20.
    """
    from transformers import GenerationConfig

    if (origin.path / "generation_config.json").exists():
        generation = GenerationConfig.from_pretrained(origin.path)
    else:
        generation = GenerationConfig.from_model_config(origin.config())
    own = generation.eos_token_id
    own = [own] if isinstance(own, int) else own or []
    if not set(stop_ids) <= set(own):
        generation.eos_token_id = list(dict.fromkeys([*stop_ids, *own]))
    context = getattr(origin.config().get_text_config(), "max_position_embeddings", None)
    if room and context and context < 2 * room:
        generation.max_length, generation.max_new_tokens = context, None
    elif room:
        generation.max_length, generation.max_new_tokens = None, room
    # Not save_pretrained, which refuses the contradictory settings that some published models have.
    generation.to_json_file(folder / "generation_config.json")


def model_fingerprint(source: ModelSource) -> str:
    """The revision or, for a folder, a digest of its configuration, tokenizer and samples of weights."""
    if source.revision:
        return source.revision
    stated = source.path / FINGERPRINT
    return stated.read_text() if stated.exists() else folder_digest(source.path, _WEIGHTS)


def folder_digest(folder: Path, weights: Sequence[str]) -> str:
    """`weights` are the patterns of the files that are only sampled."""
    digest = hashlib.sha256()
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        if (folder / name).exists():
            digest.update((folder / name).read_bytes())
    for file in sorted(file for pattern in weights for file in folder.glob(pattern)):
        size = file.stat().st_size
        digest.update(str(size).encode())
        with file.open("rb") as stream:
            for start in range(0, size, max(size // 256, 4096)):
                stream.seek(start)
                digest.update(stream.read(4096))
    return digest.hexdigest()[:16]
