"""The values of `export --format`: one for each file here, and one for each peer in `sweeps.interop`."""

from collections.abc import Iterator, Mapping

from sweeps.exports.formats.export_format import ExportFormat
from sweeps.exports.formats.tool_config import ToolFormat
from sweeps.interop import PEERS
from trainables.extensions.table import Table

_OF_FILES = Table(__name__, ExportFormat, "a format")


class _Formats(Mapping[str, ExportFormat]):
    """Both tables as one, in alphabetical order. Like them, it loads no format until it is first used."""

    def __getitem__(self, name: str) -> ExportFormat:
        return ToolFormat(PEERS[name]) if name in PEERS else _OF_FILES[name]

    def __iter__(self) -> Iterator[str]:
        return iter(sorted([*_OF_FILES, *PEERS]))

    def __len__(self) -> int:
        return len(_OF_FILES) + len(PEERS)


EXPORT_FORMATS = _Formats()
