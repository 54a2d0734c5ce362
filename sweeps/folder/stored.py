"""Reading the versioned JSON files of a sweep's folder."""

import json
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from trainables.errors import InputError

Content = TypeVar("Content", bound=BaseModel)


def load_stored(kind: type[Content], path: Path, version: int) -> Content:
    """Any format up to `version`. `kind` migrates the earlier ones as it validates."""
    if not path.is_file():
        raise InputError(f"{path.parent} is not a sweep's folder: it has no {path.name}.")
    try:
        stored = json.loads(path.read_bytes())
        if isinstance(stored, dict) and stored.get("format", version) not in range(1, version + 1):
            raise InputError(f"{path} has format {stored['format']}. Upgrade Sweepwright to open it.")
        return kind.model_validate(stored)
    except (json.JSONDecodeError, UnicodeDecodeError, ValidationError) as error:
        raise InputError(f"{path} is damaged, or not Sweepwright's: {str(error).splitlines()[0]}") from error
