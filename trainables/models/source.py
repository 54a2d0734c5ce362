"""Where a pretrained model comes from."""

import copy
import sys
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache
from importlib import import_module
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from trainables.fields import Checked
from trainables.without_torch import light_transformers


class ModelSource(Checked):
    """A model whose configuration and tokenizer are in `path`, at a pinned revision if from the hub."""

    name: str
    path: Path
    revision: str | None = None
    trust_remote_code: bool = False
    # Layout 1 knew no towers, routers or experts. Stored sweeps keep it: their weights are named by it.
    layout: Literal[1, 2] = 2
    # If `name` is a sweep's folder: its best trial, whose weights these are.
    trial: str | None = Field(default=None, exclude_if=lambda trial: trial is None)

    @property
    def base_name(self) -> str:
        """What `from_pretrained` takes from any directory: the hub name, or the folder's full path."""
        return self.name if self.revision else str(self.path)

    def tokenizer(self) -> Any:
        """Checking a sweep asks for it several times, so the last two are kept while their files stay."""
        files = frozenset(
            (file.name, file.stat().st_mtime_ns) for file in self.path.glob("*") if file.exists()
        )
        return copy.copy(_tokenizer(self.path, self.trust_remote_code, (files, "torch" in sys.modules)))

    def config(self) -> Any:
        """The configuration that a model is built from."""
        from transformers import AutoConfig

        return AutoConfig.from_pretrained(self.path, trust_remote_code=self.trust_remote_code)

    def light_config(self) -> Any:
        """The same, only to be read. It loads no torch."""
        with _transformers(self.trust_remote_code) as transformers:
            return transformers.AutoConfig.from_pretrained(
                self.path, trust_remote_code=self.trust_remote_code
            )


def _transformers(trusted: bool) -> AbstractContextManager[Any]:
    """A model's own code may need all of transformers."""
    return nullcontext(import_module("transformers")) if trusted else light_transformers()


@lru_cache(maxsize=2)
def _tokenizer(path: Path, trusted: bool, _version: object) -> Any:
    with _transformers(trusted) as transformers:
        return transformers.AutoTokenizer.from_pretrained(path, trust_remote_code=trusted)
