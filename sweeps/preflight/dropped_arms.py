"""Arms that leave a sweep that has begun, and come back.

A dropped arm's trials are set aside with all their files. The manifest keeps, under `dropped`, the last one
that had the arm. An arm that comes back is prepared and checked against that, as if it had never left.
"""

from collections.abc import Collection
from typing import TypeVar

from sweeps.folder.changes import changes, changes_of_arm
from sweeps.folder.manifest import SweepManifest
from sweeps.folder.results import Results
from sweeps.wording import listed

Value = TypeVar("Value")


def recalling(earlier: SweepManifest, arms: Collection[str]) -> SweepManifest:
    """Return `earlier` with what was pinned and chosen for those of `arms` that it had dropped."""
    for arm, then in earlier.dropped.items():
        if arm in arms:
            models, data, search = earlier.models, earlier.data, earlier.search
            own = then.sweep.model_copy(update={"arms": {arm: then.sweep.arms[arm]}}).models()
            earlier = earlier.having(
                implied=then.implied | earlier.implied,
                models=models.having(
                    sources=_of(then.models.sources, own) | models.sources,
                    fingerprints=models.fingerprints | _of(then.models.fingerprints, own),
                ),
                data=data.having(
                    tokenizer_fingerprints=_of(then.data.tokenizer_fingerprints, own)
                    | data.tokenizer_fingerprints,
                    retain_fingerprints=_of(then.data.retain_fingerprints, own) | data.retain_fingerprints,
                ),
                search=search.having(
                    priors=then.search.priors | search.priors,
                    proxy_rates=then.search.proxy_rates | search.proxy_rates,
                ),
            )
    return earlier


def _of(by_model: dict[str, Value], models: Collection[str]) -> dict[str, Value]:
    return {name: value for name, value in by_model.items() if name in models}


def dropped_by(earlier: SweepManifest, wanted: SweepManifest) -> dict[str, SweepManifest]:
    """Return the `dropped` of the wanted manifest: the arms that are gone now, or were before."""
    known = earlier.dropped | dict.fromkeys(earlier.sweep.arms, earlier.having(dropped={}))
    return {arm: then for arm, then in known.items() if arm not in wanted.sweep.arms}


def refused_changes(earlier: SweepManifest, results: Results | None, wanted: SweepManifest) -> list[str]:
    """Describe each change after which the stored trials, a returning arm's too, would not compare."""
    tried = {trial.arm for trial in results.all_trials} if results else set()
    back = [arm for arm in earlier.dropped if arm in wanted.sweep.arms and arm in tried]
    gone = [arm for arm in earlier.sweep.arms if arm not in wanted.sweep.arms]
    # Only the user drops an arm, and not a prediction of its memory.
    if unfit := [wanted.search.left_out[arm].rstrip(".") for arm in gone if arm in wanted.search.left_out]:
        return unfit
    found = [one for arm in back for one in changes_of_arm(earlier.dropped[arm].sweep, wanted.sweep, arm)]
    found = found or changes(recalling(earlier, back), wanted, may_grow=True)
    return [f"without {listed(gone)}, {found[0]}", *found[1:]] if found and gone else found
