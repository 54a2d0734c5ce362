"""The one way into a sweep's folder, for `run`, `train` and `finish`.

`open_sweep` checks the sweep, claims the folder and reconciles the two. `OpenSweep.write` then makes the
first change to the folder.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from sweeps.folder.manifest import SweepManifest
from sweeps.folder.opening import StoredSweep, clear_empty, stored_sweep, write_manifest
from sweeps.folder.storage import Storage
from sweeps.preflight.reconcile import Reconciliation, reconcile
from sweeps.preflight.references import remove_unused, with_references
from sweeps.preflight.resuming import update_trials
from sweeps.summary.references import failures
from sweeps.tracking.store import follow_move
from sweeps.tracking.team import Mirroring, mirroring

# Given the sweep that has begun in the folder, if any, it returns the wanted manifest and notes for the user.
Check = Callable[[SweepManifest | None], tuple[SweepManifest, list[str]]]


@dataclass(frozen=True)
class OpenSweep:
    """A claimed folder, and the sweep that is about to start in it."""

    storage: Storage
    stored: StoredSweep | None
    plan: Reconciliation
    team: Mirroring
    notes: list[str]  # `write` adds to them

    @property
    def manifest(self) -> SweepManifest:
        """The sweep, with its tokens still in the cache."""
        return self.plan.manifest.having(team_store=self.team.store)

    def write(self) -> SweepManifest:
        """Bring the folder up to date, and return the manifest as it is stored there."""
        stored, plan = self.stored, self.plan
        if stored and plan.clears:
            clear_empty(stored, plan.manifest, self.storage)
        elif stored and stored.results and plan.is_resumed and not plan.manifest.is_single:
            self.notes.extend(update_trials(stored.manifest, plan, self.storage))
        earlier = stored.manifest if stored else None
        written = write_manifest(with_references(self.manifest, earlier, self.storage), self.storage)
        remove_unused(earlier, written, self.storage)
        self.notes.extend(failures(written.references))
        follow_move(self.storage.folder)
        return written


@contextmanager
def open_sweep(storage: Storage, check: Check, *, mirrors: bool = True) -> Iterator[OpenSweep]:
    """Check a sweep, and hold its folder for as long as the block runs. Nothing in the folder changes yet.

    `mirrors` says whether the sweep may go to the team's MLflow too.
    """
    stored = stored_sweep(storage)
    wanted, notes = check(_begun(stored))
    reconcile(stored, wanted, str(storage))  # a refusal need not wait for the claim
    with storage.claimed():
        stored = stored_sweep(storage)  # another start may have come in between
        plan = reconcile(stored, wanted, str(storage))
        team = mirroring(plan.manifest, _begun(stored), storage) if mirrors else Mirroring()
        yield OpenSweep(storage, stored, plan, team, [*notes, *plan.notes, *filter(None, [team.note])])


def _begun(stored: StoredSweep | None) -> SweepManifest | None:
    return stored.manifest if stored and not stored.is_empty else None
