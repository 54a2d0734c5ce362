"""The interface between one peer's module and the rest of Sweepwright."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from sweeps.interop.keys import Keys
from sweeps.interop.reading import ConfigReader
from sweeps.interop.writing import ConfigWriter


@dataclass(frozen=True)
class Peer:
    """Another fine-tuning tool, whose configs Sweepwright can read and write.

    Making one in a module of this package registers it: its keys get hints, `init` recognizes its configs,
    and `export` gets a format with its name.
    """

    name: str  # the value of `export --format`
    command: str  # the shell command that trains on config.yaml
    keys: Keys
    reader: type[ConfigReader]
    writer: type[ConfigWriter]
    # A config with one of these keys is this peer's. A peer that lists none gets what no other peer claims.
    telltale_keys: frozenset[str] = frozenset()

    @property
    def title(self) -> str:
        return self.keys.title

    @property
    def model_key(self) -> str:
        """The key that names the model, which every config has."""
        return self.keys.keys_for("model")[0]

    def recognizes(self, config: Mapping[str, Any]) -> bool:
        """Whether the top-level entries of a config could be this peer's."""
        if not config.get(self.model_key):
            return False
        return not self.telltale_keys or not self.telltale_keys.isdisjoint(config)
