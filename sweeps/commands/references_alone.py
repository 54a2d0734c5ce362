"""`sweepwright run` for a sweep without arms. Opening it scores its references, and that is all."""

from sweeps.commands.final_run import report_and_log
from sweeps.commands.opening import Check, open_sweep
from sweeps.folder.recorder import Recorder
from sweeps.folder.results import Conclusion, Results
from sweeps.folder.storage import Storage
from sweeps.summary.references import failures
from sweeps.terminal.console import Terminal
from sweeps.terminal.summary import show_summary
from sweeps.verdict.references import rank_references


def compare_alone(terminal: Terminal, check: Check, storage: Storage, uri: str | None) -> Results:
    with open_sweep(storage, check) as sweep:
        terminal.line(f"Sweep {sweep.manifest.sweep.name} in {storage}", "bold")
        for note in sweep.notes:
            terminal.note(note)
        with terminal.working("Scoring the references"):
            recorder = Recorder(sweep.write(), storage)
        results = recorder.results
        recorder.follow_manifest()
        recorder.start(uri)
        recorder.note_conclusion(Conclusion(rank_references(results, storage.folder), [], None))
        recorder.close("finished" if results.verdict else "failed")
        for failure in () if results.verdict else failures(results.references):
            recorder.warn(failure)
        recorder.save()
        with terminal.working("Writing the report and logging to MLflow"):
            report_and_log(Terminal(quiet=True), recorder, uri, sweep.team.uri)
        show_summary(terminal, results, storage)
    return results
