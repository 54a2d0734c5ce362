"""Keeping credentials out of what is printed and stored."""

import os
import re

_SECRET_NAME = re.compile(r"(HF|HUGGING|AWS|MLFLOW|DATABRICKS|RAY|PG)\w*(TOKEN|SECRET\w*|PASSWORD|KEY_ID)")
_SHORTEST = 8  # a shorter value would be found in ordinary text


def without_secrets(text: str) -> str:
    for name, value in os.environ.items():
        if _SECRET_NAME.fullmatch(name) and len(value) >= _SHORTEST:
            text = text.replace(value, "***")
    text = re.sub(r"(?i)([?&]\w*(?:password|token|secret)\w*=)[^&\s]+", r"\1***", text)
    return re.sub(r"://[^/\s]*@", "://***@", text)
