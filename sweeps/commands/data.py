"""`sweepwright data` and `sweeps.data`: how the rows were read, without fetching any weights."""

from typing import Any

from sweeps.config.overrides import Overrides
from sweeps.config.sweep_file import SweepSource, read_sweep
from sweeps.preflight.preparation import find_models, tokenize, within_context
from sweeps.terminal.data_view import describe, describe_corpus
from trainables.errors import InputError
from trainables.models.files import empty_model


def data(sweep: SweepSource, overrides: Overrides = (), *, rows: int = 3) -> dict[str, Any]:
    """Counts, notes and the first `rows` examples of each split, as the sweep's first model gets them."""
    if rows < 0:
        raise InputError(f"rows is {rows}; it should be 0 or more.")
    file = read_sweep(sweep, overrides)
    models = find_models(file, None, weights=False)
    checked = within_context(
        file.sweep, {name: empty_model(source).config for name, source in models.items()}
    )
    folder = next(iter(tokenize(checked, file.base, models).values()))
    max_length = max(checked.values_of("max_length"))
    if checked.task == "pretrain":
        return describe_corpus(folder, rows, max_length)
    return describe(folder, rows, max_length, checked.values_of("loss_on")[0])
