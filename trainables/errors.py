"""The errors that users see as a message, with no traceback and no credentials."""

import os
import re
from collections.abc import Iterable
from difflib import get_close_matches

_SECRET_NAME = re.compile(r"(HF|HUGGING|AWS|MLFLOW|DATABRICKS|RAY|PG)\w*(TOKEN|SECRET\w*|PASSWORD|KEY_ID)")
_SHORTEST = 8  # a shorter value would be found in ordinary text


class InputError(ValueError):
    """Bad input. The message says where, what, and how to mend it; the command exits with 2."""


class MissingFileError(InputError):
    """A file, folder or module that the user named is not there."""


class DivergedError(ArithmeticError):
    """Training left the range in which its numbers mean anything."""


class SweepError(RuntimeError):
    """Our own machinery failed, as opposed to the input or a trial. The command exits with 1."""


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence naming the nearest known name, or all of them when none is near."""
    names = list(known)
    nearest = get_close_matches(name.lower(), names, n=1)
    return f"Did you mean {nearest[0]}?" if nearest else f"Choose from: {', '.join(names)}."


def without_secrets(text: str) -> str:
    for name, value in os.environ.items():
        if _SECRET_NAME.fullmatch(name) and len(value) >= _SHORTEST:
            text = text.replace(value, "***")
    text = re.sub(r"(?i)([?&]\w*(?:password|token|secret)\w*=)[^&\s]+", r"\1***", text)
    return re.sub(r"://[^/\s]*@", "://***@", text)
