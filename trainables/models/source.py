"""Where a pretrained model comes from."""

from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from trainables.fields import Checked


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
        from transformers import AutoTokenizer

        return AutoTokenizer.from_pretrained(self.path, trust_remote_code=self.trust_remote_code)

    def config(self) -> Any:
        from transformers import AutoConfig

        return AutoConfig.from_pretrained(self.path, trust_remote_code=self.trust_remote_code)
