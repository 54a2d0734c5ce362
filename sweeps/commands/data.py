"""`sweepwright data` and `sweeps.data`: how the rows were read, without fetching any weights."""

from typing import Any

from sweeps.config.overrides import Overrides
from sweeps.config.sweep_file import SweepSource
from sweeps.drafting.sources import read_or_draft
from sweeps.preflight.defaults import with_defaults
from sweeps.preflight.inputs import find_models, tokenize, within_context
from sweeps.preflight.labels import find_labels
from trainables.errors import InputError
from trainables.estimates.outline import outline_of
from trainables.tasks import TASKS


def data(sweep: SweepSource, overrides: Overrides = (), *, rows: int = 3) -> dict[str, Any]:
    """Counts, notes and the first `rows` examples of each split, as the sweep's first model gets them."""
    if rows < 0:
        raise InputError(f"rows is {rows}; it should be 0 or more.")
    file = read_or_draft(sweep, overrides)
    if not file.sweep.kind.is_prepared:
        raise InputError(
            f"{file.sweep.trainer} reads this sweep's data itself, so there are no tokens to show."
        )
    models = find_models(file, None, weights=False)
    configs = {name: outline_of(source).config for name, source in models.items()}
    compared = {name: config for name, config in configs.items() if name != file.sweep.proxy_model}
    filled, _, on_defaults = with_defaults(file, models, compared)
    checked = within_context(filled, configs)
    name, folder = next(iter(tokenize(checked, file.base, models).items()))
    tokens, max_length = TASKS[checked.task].open(folder), max(checked.values_of("max_length"))
    found = tokens.describe(rows, max_length, checked.values_of("loss_on")[0])
    labels = find_labels(checked, {name: tokens}, models, configs)
    notes = [*file.document.warnings, *on_defaults, *found["notes"], *labels.cautions, *labels.advice]
    return found | {"notes": notes, "labels": labels.names}
