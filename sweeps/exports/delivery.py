"""Handing over an export: taking this machine's paths out of it, and moving it to where it was asked for.

Writing an export takes minutes, in which that place may fill. Nothing that is there by then is replaced.
"""

import json
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

from sweeps.exports.saved_trial import SavedTrial
from trainables.errors import InputError


def refuse_taken(to: Path) -> None:
    if os.path.lexists(to) and not (to.is_dir() and not any(to.iterdir())):
        raise InputError(f"--to {to} already exists. Give a folder that is new, or empty.")
    if not (above := next(path for path in to.absolute().parents if path.exists())).is_dir():
        raise InputError(f"--to {to}: {above} is a file.")


@contextmanager
def staging(to: Path) -> Iterator[Path]:
    """A folder to fill, on the file system of `to`. What is not delivered from it is removed."""
    (within := to if to.is_dir() else to.parent).mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".export.", suffix=".partial", dir=within) as holder:
        (folder := Path(holder, "new")).mkdir()  # it follows the umask, and the holder is private
        yield folder


def deliver(written: Path, to: Path) -> Path:
    """Move that file or folder, and return where to: a numbered name, if something is in its way by now."""
    # A folder that is there is filled, not replaced: it may be the working directory, or a mount.
    if written.is_dir() and to.is_dir():
        files = list(written.iterdir())
        if not any(os.path.lexists(to / file.name) for file in files):
            for file in files:
                file.rename(to / file.name)
            return to
        to = to / "export" if written.is_relative_to(to.absolute()) else to
    names = (to.with_stem(f"{to.stem}-{number}") if number > 1 else to for number in count(1))
    return written.rename(next(name for name in names if not os.path.lexists(name)))


_TEXTS = ("README.md", "config.yaml")
_CONFIGS = ("*config.json", "sweepwright.json", "base/*config.json")
_KEY_OF_A_PATH = re.compile(r"path|file|base_model")
_FOLDERS = re.compile(r"(?<![\w:/.<])/(?:[\w.@+-]+/)+(?=[\w.@+-])")


def without_folders(text: str) -> str:
    """Each full path in it becomes its last name."""
    return _FOLDERS.sub("", text)


def remove_paths(saved: SavedTrial, folder: Path, to: Path) -> list[str]:
    """From the files in `folder`, which is about to become `to`. Returns notes."""
    manifest, names = saved.manifest, dict[str, str]()
    for model in manifest.models.sources:
        source = manifest.source(model, saved.folder)
        for path in {source.name, str(source.path), str(manifest.models.sources[model].path)}:
            if Path(path).is_absolute() and not source.revision:
                names[path] = _seen_from(to, Path(path))
    names |= {
        value: Path(value).name
        for value in saved.settings.options.values()
        if isinstance(value, str) and without_folders(value) != value
    }
    for file in (folder / name for name in _TEXTS if (folder / name).exists()) if names else ():
        known = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
        text = re.sub(
            rf"(?<![\w/.])({known})", lambda found: names[found[0]], file.read_text(encoding="utf-8")
        )
        file.write_text(text, encoding="utf-8")
    for file in (file for pattern in _CONFIGS for file in folder.glob(pattern)):
        if (changed := _renamed(content := json.loads(file.read_bytes()), names)) != content:
            file.write_text(json.dumps(changed, indent=2) + "\n", encoding="utf-8")
    base = manifest.models.sources.get(saved.settings.model or "")
    needs_base = not any(folder.glob("model*")) and not (folder / "base").exists()
    if not base or base.revision or not needs_base:
        return []
    here = manifest.source(str(saved.settings.model), saved.folder).path
    name = names.get(str(here), here.name)
    return [f"The export calls its base model {name}, as seen from its own folder. Here it is {here}."]


def _seen_from(to: Path, path: Path) -> str:
    """The way there, within one project. Otherwise its name, since the way tells of the machine."""
    shared = Path(os.path.commonpath([to.resolve(), path.resolve()]))
    is_outside = shared in Path.home().resolve().parents or shared.parent == shared
    return path.name if is_outside else os.path.relpath(path.resolve(), to.resolve())


def _renamed(content: Any, names: dict[str, str], key: str = "") -> Any:
    if isinstance(content, dict):
        return {name: _renamed(value, names, name) for name, value in content.items()}
    if isinstance(content, str) and content.startswith("/") and _KEY_OF_A_PATH.search(key):
        return names.get(content, Path(content).name)
    return content
