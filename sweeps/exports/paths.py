"""An export is for other people and other machines, so it holds no path of this one."""

import json
import os
import re
from pathlib import Path
from typing import Any

from sweeps.exports.saved_trial import SavedTrial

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
