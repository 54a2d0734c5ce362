"""`sweepwright run` and `sweeps.run`.

The user's process opens the sweep, hands it to the driver (`drive.py`), and follows the results until that
ends. A final run (`final_run.py`) then takes the same way.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path

from sweeps.commands.final_run import is_due, report_and_log, spare_untrained, train_choice
from sweeps.commands.opening import OpenSweep, open_sweep
from sweeps.commands.references_alone import compare_alone
from sweeps.config.overrides import Overrides, displaced_by
from sweeps.config.sweep_file import SweepFile, SweepSource
from sweeps.drafting.sources import read_or_draft
from sweeps.driver.launch import drive_and_follow, waiting_driver
from sweeps.driver.process import Start
from sweeps.folder.manifest import SweepManifest, load_manifest
from sweeps.folder.opening import begun_sweep, default_folder
from sweeps.folder.recorder import Recorder
from sweeps.folder.results import Results
from sweeps.folder.storage import LOG, Storage, load_results, open_storage
from sweeps.preflight.final_run import final_share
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
    search = file.sweep.search
    deadline = deadline_of(search, started_at)
    if search.finish_in and deadline and deadline < time.time():
        raise InputError(too_short(search.finish_in, "starting and closing alone take longer"))
    uri = tracking_uri(file, storage)

    if not file.sweep.arms:
        return compare_alone(terminal, partial(_check, terminal, file, storage, uri, Site()), storage, uri)

    def search_ends(manifest: SweepManifest) -> float | None:
        return deadline_of(search, started_at, final_share(manifest))

    def train_final(final: SweepFile, inner: Storage) -> Results:
        # It logs nothing itself, since the sweep's MLflow gets its trial and its model.
        with _driven(terminal, final, inner, None, deadline, lambda _: deadline, is_within_sweep=True):
            return load_results(inner.folder)

    with _driven(terminal, file, storage, uri, deadline, search_ends) as sweep:
        results = load_results(storage.folder)
        if results.halted_by == "finish_in":
            raise InputError(
                next(text for text, cause in results.causes.items() if cause.kind == "finish_in")
            )
        if is_due(results):
            # A stored sweep holds no cluster's address, so this start's resources are put back.
            stored = load_manifest(storage.folder)
            resources = stored.sweep.model_copy(update={"resources": file.sweep.resources})
            recorder = Recorder(stored.having(sweep=resources), storage)
            train_choice(terminal, recorder, deadline, train_final)
            with terminal.working("Writing the report and logging to MLflow"):
                report_and_log(Terminal(quiet=True), recorder, uri, sweep.team.uri)
            results = load_results(storage.folder)
        show_summary(terminal, results, storage)
    return results


@contextmanager
def _driven(
    terminal: Terminal,
    file: SweepFile,
    storage: Storage,
    uri: str | None,
    deadline: float | None,
    trials_end: Callable[[SweepManifest], float | None],
    *,
    is_within_sweep: bool = False,
) -> Iterator[OpenSweep]:
    """Open the sweep and drive it until it ends or stops. The folder is held while the block runs.

    `deadline` is the whole command's, and `trials_end` gives that of this sweep's trials.
    """
    address = cluster_address(file.sweep.resources)
    refuse_unimportable(file, on_cluster=bool(address))
    with ExitStack() as stack, ExitStack() as driving:
        # Start the driver's process now, so that it imports Ray while the sweep is being checked.
        driver = driving.enter_context(waiting_driver("sweeps.commands.drive:drive_on_ray", file.sweep))
        with surveyed(address) if address else nullcontext() as cluster:
            workers = None if cluster is None else Workers(deadline, terminal.line)
            site = Site(None, cluster, workers.hardware, workers.call) if workers else Site()
            check = partial(_check, terminal, file, storage, uri, site)
            sweep = stack.enter_context(open_sweep(storage, check, mirrors=not is_within_sweep))
            # Probing a worker may make the autoscaler start a node, so skip it if nothing is left to train.
            if workers and sweep.plan.needs_workers:
                _check_workers(workers, sweep, uri)
        doing = "Checking the stored trials" if sweep.plan.is_resumed else ""
        if wanted_references(sweep.manifest):
            doing = f"{doing}, and the references" if doing else "Scoring the references"
        with terminal.working(doing) if doing else nullcontext():
            manifest = sweep.write()
        if is_within_sweep:
            spare_untrained(file, manifest, storage)
        else:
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
            deadline=trials_end(sweep.manifest),
        )
        with following(terminal, manifest, storage.folder) as show:
            drive_and_follow(driver, start, storage.folder, show)
        driving.close()
        yield sweep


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
        if judge := preparation.manifest.judge:
            judge.key()
            if not earlier or judge != earlier.judge:  # resuming pays for no call twice
                judge.check()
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
