"""A sweep that an earlier release began goes on with its own tokens, so that its trials stay comparable."""

import filecmp
from pathlib import Path

from sweeps.folder.manifest import Data, SweepManifest
from sweeps.folder.storage import Storage, load_results
from sweeps.preflight.inputs import tokenize
from trainables.data.readers.reading import READING, Recipe
from trainables.errors import InputError
from trainables.tasks import TASKS


def kept_tokens(now: SweepManifest, storage: Storage) -> tuple[Data, list[str]] | None:
    """Return the tokens that an earlier release made from this very input, with any warnings.

    Return None if the folder has no such tokens, in which case the data is tokenized as usual.
    """
    if not storage.has("sweep.json") or (earlier := storage.manifest()).data.reading == READING:
        return None
    stored, sweep = storage.to_read(), now.sweep
    versions = load_results(stored.folder).versions if (stored.folder / "results.json").exists() else {}
    longest = max(sweep.values_of("max_length"))
    # The last start named the folders, and it may have been the first or have had today's libraries.
    names = (
        TASKS[sweep.task].folder_names(
            sweep.data_spec,
            now.base,
            now.models.sources,
            longest,
            Recipe(earlier.data.reading, transformers),
            prompts=sweep.needs_row_text,
        )
        for transformers in (versions.get("transformers"), None)
    )
    if {model: folder.name for model, folder in earlier.data.dirs.items()} not in names:
        return None
    stored.fetch("tokens")
    kept = {model: (stored.folder / folder).absolute() for model, folder in earlier.data.dirs.items()}
    if not all(folder.is_dir() for folder in kept.values()):
        return None
    return now.data.having(dirs=kept, reading=earlier.data.reading), _differences(now, kept)


def _differences(now: SweepManifest, kept: dict[str, Path]) -> list[str]:
    keeps = "This sweep keeps the tokens that it began with."
    try:
        fresh = tokenize(now.sweep, now.base, now.models.sources)
    except InputError as error:
        return [f"{keeps} A new sweep would refuse its data: {error}"]
    for model, folder in kept.items():
        names = [path.name for path in folder.iterdir() if path.suffix in (".tokens", ".mask")]
        if any(filecmp.cmpfiles(folder, fresh[model], names, shallow=False)[1:]):
            return [
                f"{keeps} Its rows would now be read otherwise: see sweepwright data, "
                "and give a new --out to train on them."
            ]
    return []
