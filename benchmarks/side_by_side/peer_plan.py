"""A sweep of fixed settings, written out for the peers: the product's tokens, masks, order and rates.

python -m benchmarks.side_by_side.peer_plan SWEEP...   (writes SWEEP's name with .plan)
"""

import json
import sys
from itertools import chain, zip_longest
from pathlib import Path

import numpy as np

from sweeps.config.sweep_file import read_sweep
from sweeps.preflight.preparation import prepare
from sweeps.scheduling.spaces import coverage_of
from trainables.data.examples import Example
from trainables.data.preference.store import Preference
from trainables.hardware.host_memory import host_memory_mb
from trainables.methods.targets import target_names
from trainables.models.files import empty_model
from trainables.tasks import TASKS
from trainables.training.schedules import lr_factor, rows_of_step

# The peers' fastest split of a step, by the sweep's name. A packed pass pays for attention across its rows,
# and DPOTrainer, which cannot pack, pays for padding.
ROWS_A_PASS = {"alpaca": 2, "instructions": 8, "intents": 8, "pairs": 1}


def labelled(example: Example) -> dict:
    labels = np.where(example.supervised, example.ids, -100)
    return {"input_ids": example.ids.tolist(), "labels": labels.tolist()}


def paired(pair: Preference) -> dict:
    prompt = pair.prompt_length
    chosen, rejected = (answer.ids[prompt:][answer.supervised[prompt:]].tolist() for answer in pair.answers)
    return {"prompt_ids": pair.chosen.ids[:prompt].tolist(), "chosen_ids": chosen, "rejected_ids": rejected}


def plan_of(sweep: Path) -> dict:
    manifest = prepare(read_sweep(sweep, ())).manifest
    by_arm = [coverage_of(manifest, arm).listed for arm in manifest.sweep.arms]
    trials = [point for point in chain(*zip_longest(*by_arm)) if point]  # the arms take turns
    job = manifest.job(trials[-1], sweep.parent, "unused")
    settings, data = job.settings, job.open_data()
    rows, steps = TASKS[job.task].training(data, settings), range(1, settings.steps + 1)
    if settings.loss:
        written, held_out = paired, data.preferences("eval", settings.max_length)
    else:
        written, held_out = labelled, data.scoring("eval", settings.max_length)
    order = [rows_of_step(step, len(rows), settings.batch_size, settings.seed) for step in steps]
    return {
        "trainer": settings.loss or "sft",
        "model": str(job.source.path),
        "targets": target_names(empty_model(job.source), settings.targets),
        "rows_a_pass": ROWS_A_PASS[manifest.sweep.name],
        "trials": trials,
        "rates": [lr_factor(settings, step, len(steps)) for step in steps],
        "train": [written(rows[row]) for row in chain(*order)],
        "eval": list(map(written, held_out)),
    }


def main() -> None:
    for sweep in map(Path, sys.argv[1:]):
        sweep.with_suffix(".plan").write_text(json.dumps(plan_of(sweep)))
    host_memory_mb()  # the product measures its libraries once on a machine; here that is outside the clock


if __name__ == "__main__":
    main()
