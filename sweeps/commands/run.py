"""`sweepwright run` and `sweeps.run`."""

import time
from contextlib import ExitStack, nullcontext
from pathlib import Path

from sweeps.config.overrides import Overrides, displaced_by
from sweeps.config.sweep_file import SweepFile, SweepSource
from sweeps.drafting.sources import read_or_draft
from sweeps.driver.launch import drive_and_follow, waiting_driver
from sweeps.driver.process import Start
from sweeps.folder.manifest import SweepManifest
from sweeps.folder.opening import begun_sweep, clear_unbegun, default_folder, refuse_changes, settle
from sweeps.folder.own_code import edited
from sweeps.folder.results import Results
from sweeps.folder.storage import LOG, Storage, load_results, open_storage
from sweeps.preflight.growing import has_grown
from sweeps.preflight.parts import refuse_unimportable
from sweeps.preflight.preparation import prepare
from sweeps.preflight.resuming import bring_up_to_date
from sweeps.resources.cluster import Workers, surveyed
from sweeps.resources.ray_job import cluster_address, explaining_missing_files
from sweeps.scheduling.halting import deadline_of, too_short
from sweeps.terminal.console import Terminal
from sweeps.terminal.progress import following
from sweeps.terminal.summary import show_start, show_summary
from sweeps.tracking.store import check_store, follow_move, store_uri
from sweeps.tracking.team import mirroring
from trainables.errors import InputError
from trainables.settings import flat


def run(
    sweep: SweepSource, overrides: Overrides = (), *, out: str | Path | None = None, quiet: bool = False
) -> Results:
    """Run a sweep, or resume it if `out` already holds it, and return its results.

    `sweep` is a YAML file, a recipe's name or the same content as a mapping; or a data file, with a `model`
    among the `overrides`. Those are `"key=value"` strings or a mapping from dotted keys. `out` is a folder or
    a URL. Bad input raises `InputError` before any training. A trial that fails does not raise:
    see `Results.raise_for_status`.
    """
    return run_in(Terminal(quiet=quiet), sweep, overrides, out)


def run_in(terminal: Terminal, sweep: SweepSource, overrides: Overrides, out: str | Path | None) -> Results:
    started_at = time.time()
    with explaining_missing_files():
        file = read_or_draft(sweep, overrides, lambda name: begun_sweep(_storage(out, name)))
    return run_file(terminal, file, _storage(out, file.sweep.name), started_at)


def run_file(terminal: Terminal, file: SweepFile, storage: Storage, started_at: float) -> Results:
    deadline = deadline_of(file.sweep.search, started_at)
    address = cluster_address(file.sweep.resources)
    refuse_unimportable(file, on_cluster=bool(address))
    earlier = begun_sweep(storage)
    if (finish_in := file.sweep.search.finish_in) and deadline and deadline < time.time():
        raise InputError(too_short(finish_in, "starting and closing alone take longer"))
    uri, notes = tracking_uri(file, storage), []
    with ExitStack() as stack:
        driver = stack.enter_context(waiting_driver("sweeps.commands.drive:drive", file.sweep))
        with surveyed(address) if address else nullcontext() as cluster:
            workers = None if cluster is None else Workers(deadline, terminal.line)
            with terminal.working("Checking the sweep and tokenizing its data"), explaining_missing_files():
                check_tracking(file, uri)
                preparation = prepare(
                    file,
                    earlier,
                    resumed_in=storage if earlier else None,
                    cluster=cluster,
                    hardware_on=workers.hardware if workers else None,
                    on_worker=workers.call if workers else None,
                )
                if earlier:
                    refuse_changes(earlier, preparation.manifest, storage)
            stack.enter_context(storage.claimed())
            if workers and not _has_finished(earlier, preparation.manifest, storage):
                placement = preparation.manifest.placement
                if earlier:  # a new sweep has waited for a node already
                    workers.hardware(placement)
                with storage.marker() as marker:
                    notes += workers.check_reach(placement, storage.address, marker, uri)
        preparation.notes.extend([*_shadowed_overrides(file), *notes])
        manifest = preparation.manifest
        if now := begun_sweep(storage):  # another start may have come between the check and the claim
            refuse_changes(now, manifest, storage)
            # A trial that is set aside may come back, and with it the code that it was trained with.
            code = (now.code or {}) | (manifest.code or {})
            kept = {"id": now.id, "native_precision": now.native_precision, "code": code}
            manifest = manifest.model_copy(update=kept)
            with terminal.working("Checking the stored trials"):
                preparation.notes.extend(bring_up_to_date(now, manifest, storage))
        else:
            manifest = clear_unbegun(manifest, storage)
        team = mirroring(manifest, now, storage)
        if team.note:
            preparation.notes.append(team.note)
        if storage.uri and not uri and not team.uri:
            preparation.notes.append(
                f"Without a tracking.uri, MLflow is filled later, by sweepwright ui {storage}."
            )
        manifest = settle(manifest.model_copy(update={"team_store": team.store}), storage)
        follow_move(storage.folder)
        show_start(terminal, preparation, storage, resumed=now is not None)
        start = Start(
            where=storage.address,
            log=storage.folder.absolute() / LOG,
            claim_token=storage.claim_token,
            tracking_uri=uri,
            mirror_uri=team.uri,
            deadline=deadline,
        )
        with following(terminal, manifest, storage.folder) as show:
            drive_and_follow(driver, start, storage.folder, show)
        results = load_results(storage.folder)
        if results.halted_by == "finish_in":
            raise InputError(
                next(text for text, cause in results.causes.items() if cause.kind == "finish_in")
            )
        show_summary(terminal, results, storage)
    return results


def _storage(out: str | Path | None, name: str) -> Storage:
    return open_storage(out or default_folder(name))


def _has_finished(earlier: SweepManifest | None, manifest: SweepManifest, storage: Storage) -> bool:
    """Then no worker is needed, and asking for one could start a machine."""
    if not earlier or not (storage.folder / "results.json").exists():
        return False
    if edited(earlier, manifest.code or {}) or has_grown(earlier, manifest):  # there may be new finalists
        return False
    then, now = earlier.sweep.search, manifest.sweep.search
    return (
        load_results(storage.folder).status == "finished"
        and now.trials <= then.trials
        and now.finish_in == then.finish_in
        and now.most_seeds <= then.most_seeds
        and ("auto" not in (now.seeds, then.seeds) or now == then)
    )


def tracking_uri(file: SweepFile, storage: Storage) -> str | None:
    given = file.sweep.tracking.uri
    if not given and storage.uri:
        return None
    typed_in_shell = file.document.origin(("tracking", "uri")) == "command line"
    base = Path.cwd() if typed_in_shell else file.base
    return store_uri(given, storage, base, "tracking.uri")


def check_tracking(file: SweepFile, uri: str | None) -> None:
    """Only a store that the user named: the folder's own may not exist yet."""
    if uri and file.sweep.tracking.uri:
        check_store(uri, "tracking.uri:", "Mend it, or set tracking.uri=null.")


def _shadowed_overrides(file: SweepFile) -> list[str]:
    typed = [
        name
        for name in flat(file.sweep.train)
        if file.document.origins.get(("train", *name.split("."))) == "command line"
    ]
    return [
        f"train.{name} does not reach {arm}, which sets its own. Override arms.{arm}.{name} for that."
        for name in typed
        for arm, own in file.sweep.arms.items()
        if name in flat(own) or name in displaced_by(own)
    ]
