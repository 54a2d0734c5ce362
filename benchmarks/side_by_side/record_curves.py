"""Record the curves that the replay searches: every setting of a grid over the presets, trained to the end.

    python -m benchmarks.side_by_side.record_curves DATA

It adds what `curves.jsonl` lacks. Delete that file to record everything again.
"""

import argparse
import json
import tempfile
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from benchmarks.side_by_side import curves
from benchmarks.side_by_side.sizes import USUAL
from benchmarks.side_by_side.workloads import Workloads
from sweeps.config.sweep_file import read_sweep
from sweeps.preflight.preparation import prepare
from sweeps.scheduling.spaces import coverage_of
from trainables.hardware.detection import device_name
from trainables.training.loop import run_trial
from trainables.training.trial_model import ModelCache


def wanted(arm: str) -> Iterator[dict]:
    """The grid, and then other seeds of its best setting."""
    yield from curves.grid(arm)
    yield from (curves.best_of(arm)["settings"] | {"seed": seed} for seed in curves.EXTRA_SEEDS)


def record(data: Path, scratch: Path) -> Iterator[dict]:
    content = Workloads(data, scratch, USUAL).search()
    content["train"] |= {"eval_every": curves.EVAL_EVERY}
    manifest, cache = prepare(read_sweep(content, ())).manifest, ModelCache()
    if not curves.FILE.exists():
        _append(
            {
                "recorded_by": "benchmarks/side_by_side/record_curves.py",
                "data": "banking77 (PolyAI, CC BY 4.0), every eighth intent",
                "data_fingerprint": manifest.data.fingerprint,
                "model": content["model"],
                "train": content["train"] | {"precision": manifest.search.native_precision},
                "eval_rows": curves.EVAL_ROWS,
                "processor": device_name("cpu"),
                "versions": {name: metadata.version(name) for name in ("torch", "transformers", "peft")},
            }
        )
    for arm in curves.ARMS:
        for settings in wanted(arm):
            if any(trial["settings"] == settings for trial in curves.recorded()):
                continue
            space = coverage_of(manifest, arm).space.with_values(settings)
            job = manifest.job(space.point(space.known_good), scratch, "trial")
            records = list(run_trial(job.model_copy(update={"saves_model": False}), cache))
            if records[-1].status not in ("finished", "diverged"):
                raise SystemExit(f"{settings}: {records[-1].error}")
            losses = {r.step: round(r.metrics["eval_loss"], 4) for r in records if "eval_loss" in r.metrics}
            trial = {"settings": settings, "status": records[-1].status, "eval_loss": list(losses.values())}
            _append(trial)
            yield trial


def _append(line: dict) -> None:
    with curves.FILE.open("a") as file:
        file.write(json.dumps(line) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds banking77/")
    with tempfile.TemporaryDirectory() as scratch:
        for trial in record(parser.parse_args().data, Path(scratch)):
            print(trial, flush=True)


if __name__ == "__main__":
    main()
