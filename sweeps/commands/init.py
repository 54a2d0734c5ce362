"""`sweepwright init` and `sweepwright recipes`, with `sweeps.init` and `sweeps.list_recipes`."""

import re
import shutil
from pathlib import Path

from sweeps.config.recipes import recipe_path, recipes
from trainables.errors import InputError


def list_recipes() -> dict[str, str]:
    """Each built-in sweep file's name and summary."""
    return recipes()


def init(source: str, *, to: str | Path = ".") -> list[Path]:
    """Copy a recipe, and the shipped data that it names, into the folder `to`. Nothing is overwritten."""
    recipe, folder = recipe_path(source), Path(to).expanduser()
    named = set(re.findall(r"[\w-]+\.csv", recipe.read_text(encoding="utf-8")))
    files = [recipe, *(recipe.parent / file for file in sorted(named) if (recipe.parent / file).exists())]
    for file in files:
        copy = folder / file.name
        if copy.exists() and (not copy.is_file() or copy.read_bytes() != file.read_bytes()):
            raise InputError(f"{copy} already exists. Move it away, or choose another folder with --to.")
    folder.mkdir(parents=True, exist_ok=True)
    return [Path(shutil.copyfile(file, folder / file.name)) for file in files]
