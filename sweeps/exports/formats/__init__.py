"""One file for each value of `--format`."""

from sweeps.exports.formats.export_format import ExportFormat
from trainables.extensions.table import Table

EXPORT_FORMATS = Table(__name__, ExportFormat, "a format")
