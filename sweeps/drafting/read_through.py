"""Read all the rows as a drafted sweep will, so that `init` writes no sweep that `run` would refuse."""

import tempfile
from contextlib import ExitStack
from pathlib import Path

from sweeps.config.sweep_file import SweepFile
from sweeps.wording import counted
from trainables.data.finetune.splits import make_splits, sources_of
from trainables.data.readers.arrow_rows import is_saved_dataset
from trainables.data.readers.sources import resolve_files
from trainables.data.spec import AnySource, Mix
from trainables.errors import InputError, MissingFileError
from trainables.storage.remote import is_uri
from trainables.tasks import TASKS


def read_through(file: SweepFile, *, with_notes: bool) -> list[str]:
    """Say which rows are dropped and, `with_notes`, what else the readers noted. Nothing is downloaded."""
    spec = file.sweep.data_spec
    if not file.sweep.kind.is_prepared or not (reader := TASKS[file.sweep.task].reader(spec)):
        return []
    if not all(_is_here(source, file.base) for source in sources_of(spec).values()):
        return ["The rows are not on this machine, and were not read. Check them with sweepwright data."]
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        try:
            splits = make_splits(reader, file.base, Path(scratch), stack)
        except InputError as error:
            raise InputError(
                f"{error}\nNo sweep was written, since it could not read these rows. "
                "init takes any key of a sweep as key=value."
            ) from None
    spools = {name: splits[name].spool for name in sources_of(spec)}
    dropped = [
        f"data.{name} drops {counted(count, 'row')}: {reason}."
        for name, spool in spools.items()
        for reason, count in spool.dropped.items()
    ]
    notes = [note for spool in spools.values() for note in spool.notes] if with_notes else []
    return list(dict.fromkeys([*dropped, *notes]))


def _is_here(source: AnySource, base: Path) -> bool:
    if isinstance(source, Mix):
        return all(_is_here(part.source, base) for part in source.root)
    if not isinstance(source, str) or is_uri(source):
        return False
    try:
        return resolve_files(source, base) is not None or is_saved_dataset(base / Path(source).expanduser())
    except MissingFileError:
        return False
