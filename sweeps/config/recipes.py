"""The built-in sweep files."""

import re
import shutil
from pathlib import Path

from trainables.errors import InputError, suggestion

FOLDER = Path(__file__).parents[1] / "recipes"


def recipes() -> dict[str, str]:
    """Each recipe's name and summary, which is the comment on its first line."""
    files = sorted(FOLDER.glob("*.yaml"))
    return {path.stem: path.read_text(encoding="utf-8").partition("\n")[0].lstrip("# ") for path in files}


def recipe_path(name: str) -> Path:
    if name not in recipes():
        raise InputError(f"There is no recipe {name}. {suggestion(name, recipes())}")
    return FOLDER / f"{name}.yaml"


def copy_recipe(name: str, folder: Path) -> list[Path]:
    """Copy a recipe and the shipped data that it names. Nothing is overwritten."""
    recipe = recipe_path(name)
    named = set(re.findall(r"[\w-]+\.csv", recipe.read_text(encoding="utf-8")))
    files = [recipe, *(FOLDER / file for file in sorted(named) if (FOLDER / file).exists())]
    for file in files:
        copy = folder / file.name
        if copy.exists() and (not copy.is_file() or copy.read_bytes() != file.read_bytes()):
            raise InputError(f"{copy} already exists. Move it away, or choose another folder with --to.")
    folder.mkdir(parents=True, exist_ok=True)
    return [Path(shutil.copyfile(file, folder / file.name)) for file in files]
