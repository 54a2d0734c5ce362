"""The values of `export --format`: one for each file here, and one for each peer in `sweeps.interop`."""

from functools import cached_property

from sweeps.exports.formats.export_format import ExportFormat
from sweeps.exports.formats.tool_config import ToolFormat
from sweeps.interop import PEERS
from trainables.extensions.table import Table


class _Formats(Table[ExportFormat]):
    """Adds a format for each peer to those that the files of this folder make, in alphabetical order."""

    @cached_property
    def _entries(self) -> dict[str, ExportFormat]:
        formats = super()._entries | {name: ToolFormat(peer) for name, peer in PEERS.items()}
        return {name: formats[name] for name in sorted(formats)}


EXPORT_FORMATS = _Formats(__name__, ExportFormat, "a format")
