"""The three tools behind one call: give a sweep, and get its time, its peak memory and its trials."""

import json
import shutil
from pathlib import Path

from benchmarks.side_by_side.processes import FOR_PEERS, OFFLINE, Process
from sweeps.folder.storage import load_results
from trainables.storage.cache import content_key
from trainables.storage.files import replace_text
from trainables.training.trial_files import read_points

_HERE = "benchmarks.side_by_side"


class Tools:
    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch
        self._cache = {"SWEEPWRIGHT_CACHE": str(scratch / "cache")}

    def product(self, command: str, content: dict, out: Path) -> Process:
        return self.command([command, self._file(content)], out)

    def command(self, arguments: list, out: Path) -> Process:
        return Process(["sweeps", *arguments, "--out", out], out.with_suffix(".log"), self._cache | OFFLINE)

    def forget_rows(self) -> None:
        """Their tokens, and the reference's log-probabilities."""
        cache = self._scratch / "cache"
        for folder in [*cache.glob("data"), *cache.glob("reference-*")]:
            shutil.rmtree(folder)

    def peer(self, name: str, content: dict, out: Path, processes: int) -> Process:
        out.mkdir()
        arguments = [f"{_HERE}.peers.{name}", self._file(content).with_suffix(".plan"), out, processes]
        return Process(arguments, out.with_suffix(".log"), FOR_PEERS)

    def prepare(self, contents: list[dict]) -> None:
        """Write each sweep as the peers take it, and check that their packed rows are kept apart."""
        sweeps = [self._file(content) for content in contents]
        if new := [sweep for sweep in sweeps if not sweep.with_suffix(".checked").exists()]:
            self._step("peer_plan", new, self._cache)
            self._step("peers.isolation", [sweep.with_suffix(".plan") for sweep in new], FOR_PEERS)
            for sweep in new:
                sweep.with_suffix(".checked").touch()

    def random_llama(self, shape: str) -> Path:
        folder = self._scratch / f"llama-{shape}"
        if not folder.exists():
            self._step("random_llama", [shape, folder], {})
        return folder

    def _step(self, module: str, arguments: list, environment: dict[str, str]) -> None:
        Process([f"{_HERE}.{module}", *arguments], self._scratch / f"{module}.log", environment).wait()

    def _file(self, content: dict) -> Path:
        text = json.dumps(content, indent=1)
        path = self._scratch / f"sweep-{content_key(text)}.yaml"
        replace_text(path, text)
        return path


def product_trials(out: Path) -> list[dict]:
    trials = []
    for trial in load_results(out).trials:
        if trial.status != "finished":
            raise RuntimeError(f"{out}: {trial.id} is {trial.status}: {trial.error}")
        points = read_points(out / trial.folder)
        steps = [point for point in points if "loss" in point.metrics]
        # Steps are stamped in groups, when they are read, so the first group's own duration is taken off.
        first_group = sum(point.time == steps[0].time for point in steps)
        seconds = trial.metrics["train_seconds"]
        trials.append(
            {
                "method": trial.settings["method"],
                "lr": trial.settings["lr"],
                "beta": trial.settings.get("beta"),
                "losses": [point.metrics["loss"] for point in steps],
                "eval_loss": trial.metrics["eval_loss"],
                "train_seconds": seconds,
                "began_at": steps[0].time - seconds * first_group / len(steps),
                "trained_at": steps[-1].time,
                "scored_at": points[-1].time,
            }
        )
    return trials


def peer_trials(out: Path) -> list[dict]:
    return [json.loads(path.read_text()) for path in out.glob("trial-*.json")]
