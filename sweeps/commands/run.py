"""`sweepwright run` and `sweeps.run`.

The user's process opens the sweep, hands it to the driver (`drive.py`), and follows the results until that
ends.
"""

import time
from contextlib import ExitStack, nullcontext
from functools import partial
from pathlib import Path

from sweeps.commands.opening import OpenSweep, open_sweep
from sweeps.config.overrides import Overrides, displaced_by
from sweeps.config.sweep_file import SweepFile, SweepSource
from sweeps.drafting.sources import read_or_draft
from sweeps.driver.launch import drive_and_follow, waiting_driver
from sweeps.driver.process import Start
from sweeps.folder.manifest import SweepManifest
from sweeps.folder.opening import begun_sweep, default_folder
from sweeps.folder.results import Results
from sweeps.folder.storage import LOG, Storage, load_results, open_storage
from sweeps.preflight.parts import refuse_unimportable
from sweeps.preflight.preparation import Site, prepare
from sweeps.preflight.references import wanted_references
from sweeps.resources.cluster import Workers, surveyed
from sweeps.resources.ray_job import cluster_address, explaining_missing_files
from sweeps.scheduling.halting import deadline_of, too_short
from sweeps.terminal.console import Terminal
from sweeps.terminal.progress import following
from sweeps.terminal.summary import show_start, show_summary
from sweeps.tracking.store import check_store, store_uri
from trainables.errors import InputError
from trainables.settings import flat


def run(
    sweep: SweepSource, overrides: Overrides = (), *, out: str | Path | None = None, quiet: bool = False
) -> Results:
    """Run a sweep, or resume it if `out` already holds it, and return its results.

    `sweep` is a YAML file, a recipe's name or the same content as a mapping; or a data file, with a `model`
    among the `overrides`. Those are `"key=value"` strings or a mapping from dotted keys. `out` is a folder or
    a URL. Bad input raises `InputError`. A trial that fails does not raise:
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
    if (finish_in := file.sweep.search.finish_in) and deadline and deadline < time.time():
        raise InputError(too_short(finish_in, "starting and closing alone take longer"))
    uri = tracking_uri(file, storage)
    with ExitStack() as stack:
        # Start the driver's process now, so that it imports Ray while the sweep is being checked.
        driver = stack.enter_context(waiting_driver("sweeps.commands.drive:drive_on_ray", file.sweep))
        with surveyed(address) if address else nullcontext() as cluster:
            workers = None if cluster is None else Workers(deadline, terminal.line)
            site = Site(None, cluster, workers.hardware, workers.call) if workers else Site()
            sweep = stack.enter_context(
                open_sweep(storage, partial(_check, terminal, file, storage, uri, site))
            )
            # Probing a worker may make the autoscaler start a node, so skip it if nothing is left to train.
            if workers and sweep.plan.needs_workers:
                _check_workers(workers, sweep, uri)
        doing = "Checking the stored trials" if sweep.plan.is_resumed else ""
        if wanted_references(sweep.manifest):
            doing = f"{doing}, and the references" if doing else "Scoring the references"
        with terminal.working(doing) if doing else nullcontext():
            manifest = sweep.write()
        if storage.uri and not uri and not sweep.team.uri:
            sweep.notes.append(
                f"Without a tracking.uri, MLflow is filled later, by sweepwright ui {storage}."
            )
        show_start(terminal, manifest, sweep.notes, storage, resumed=sweep.plan.is_resumed)
        start = Start(
            where=storage.address,
            log=storage.folder.absolute() / LOG,
            claim_token=storage.claim_token,
            tracking_uri=uri,
            mirror_uri=sweep.team.uri,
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


def _check(
    terminal: Terminal,
    file: SweepFile,
    storage: Storage,
    uri: str | None,
    site: Site,
    earlier: SweepManifest | None,
) -> tuple[SweepManifest, list[str]]:
    with terminal.working("Checking the sweep and tokenizing its data"), explaining_missing_files():
        check_tracking(file, uri)
        preparation = prepare(file, earlier, resumed_in=storage if earlier else None, site=site)
    return preparation.manifest, [*preparation.notes, *_shadowed_overrides(file)]


def _check_workers(workers: Workers, sweep: OpenSweep, uri: str | None) -> None:
    """Make sure that a cluster's workers can reach the sweep's folder."""
    storage, placement = sweep.storage, sweep.manifest.placement
    if sweep.plan.is_resumed:  # a new sweep has waited for a node already
        workers.hardware(placement)
    with storage.marker() as marker:
        sweep.notes.extend(workers.check_reach(placement, storage.address, marker, uri))


def _storage(out: str | Path | None, name: str) -> Storage:
    return open_storage(out or default_folder(name))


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
