"""What Sweepwright knows of its peers: the fine-tuning tools Axolotl, LLaMA-Factory and TRL.

Each peer is one module, with its keys and their defaults, the hints for those keys, a reader of its configs
and a writer of them. Three parts of Sweepwright use them, through `PEERS`:

- checking a sweep file says what to write in place of a peer's key (`sweeps.config.hints`);
- `sweepwright init` turns a peer's config into a sweep (`sweeps.drafting.from_config`);
- `sweepwright export` writes a trial as a peer's config (`sweeps.exports.formats.tool_config`).

All peers build on transformers, so most of the work is shared, in `keys.py`, `reading.py` and `writing.py`.
To add a peer, add a module here that makes one `Peer`; `trl.py` is the shortest example.

This package imports nothing else from `sweeps`, and loads heavy libraries only inside functions, because
checking a sweep file must stay quick.
"""

from collections.abc import Mapping
from typing import Any

from sweeps.interop.keys import COMMON_HINTS, Hint
from sweeps.interop.peer import Peer
from trainables.extensions.table import Table

PEERS = Table(__name__, Peer, "a peer")


def key_hints() -> dict[str, Hint]:
    """Return the hint for every key that is known from any peer, or from the libraries that they build on."""
    return COMMON_HINTS | {key: hint for peer in PEERS.values() for key, hint in peer.keys.hints.items()}


def peer_of(config: Mapping[str, Any]) -> Peer | None:
    """Return the peer whose config has these top-level entries, if there is one."""
    specific_first = sorted(PEERS.values(), key=lambda peer: not peer.telltale_keys)
    return next((peer for peer in specific_first if peer.recognizes(config)), None)


def model_keys() -> list[str]:
    """Return the keys by which the peers name a model. A file that has one is probably a peer's config."""
    return list(dict.fromkeys(peer.model_key for peer in PEERS.values()))
