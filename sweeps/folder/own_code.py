"""Tracks the user's own functions in a sweep, since trials from before and after an edit may not compare."""

from collections import Counter
from collections.abc import Iterator

from sweeps.config.sweep import Sweep
from sweeps.folder.manifest import SweepManifest
from sweeps.folder.results import Cause, Results, Trial
from sweeps.folder.storage import LOG
from trainables.extensions.fingerprint import fingerprint
from trainables.scoring.metrics import on_split

_SETTINGS = ("method", "optimizer", "backend")  # those that may name a user's function


def training_parts(sweep: Sweep) -> list[str]:
    named = [sweep.trainer] if sweep.trainer else [one for name in _SETTINGS for one in sweep.values_of(name)]
    return [name for name in named if ":" in name]


def own_parts(sweep: Sweep) -> list[str]:
    """Return each `module:function` of the user's that the sweep runs."""
    return [*training_parts(sweep), *(metric.function for metric in sweep.metrics if metric.function)]


def trained_with(trial: Trial, part: str, sweep: Sweep) -> bool:
    return part == sweep.trainer or part in map(trial.settings.get, _SETTINGS)


def code_of(manifest: SweepManifest) -> dict[str, str]:
    """Return a fingerprint of each of the user's functions, as their files are now."""
    found = {name: fingerprint(name, manifest.base) for name in own_parts(manifest.sweep)}
    return {name: digest for name, digest in found.items() if digest}


def edited(earlier: SweepManifest, code: dict[str, str]) -> list[str]:
    """Return the functions whose fingerprint in `code` differs from the one that `earlier` recorded."""
    return [name for name, digest in (earlier.code or {}).items() if code.get(name, digest) != digest]


def code_warnings(manifest: SweepManifest, results: Results) -> Iterator[tuple[str, Cause]]:
    """Yield a sweep's closing warnings: of code that was edited meanwhile, and of metrics that raised."""
    for name in edited(manifest, code_of(manifest)) if manifest.command == "run" else ():
        warning = (
            f"{name} was edited while the sweep ran, so its trials may not compare. Run the same command "
            "again: a metric then scores the stored answers anew. Any other edit must be undone first."
        )
        yield warning, Cause(kind="changed_code")
    counts = [(trial.arm, trial.raised) for trial in results.trials]
    counts += [(f"the untrained {model}", raised) for model, raised in results.untrained_raised.items()]
    for metric in results.metrics:
        totals = Counter[str]()
        for owner, raised in counts:
            totals[owner] += raised.get(metric, 0) + raised.get(on_split(metric, "test"), 0)
        if each := ", ".join(f"{count:,} of {owner}" for owner, count in totals.items() if count):
            warning = (
                f"{metric} raised or hung on some answers, over all trials: {each}. "
                f"They count with the worst score that any answer got. See {LOG} for the errors."
            )
            yield warning, Cause(kind="raised")
