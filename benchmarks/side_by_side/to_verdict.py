"""From the command to the verdict on two real tasks: a default search, beside the expert's eight and three.

python -m benchmarks.side_by_side.to_verdict DATA [--steps 40]
"""

import argparse
import json
import tempfile
from pathlib import Path
from statistics import fmean

from benchmarks.side_by_side.peer_plan import labelled
from benchmarks.side_by_side.processes import FOR_PEERS, Process
from benchmarks.side_by_side.tools import Tools
from benchmarks.side_by_side.workloads import CORES, DISTILGPT2
from sweeps.config.sweep_file import read_sweep
from sweeps.folder.storage import load_results
from sweeps.preflight.preparation import prepare
from sweeps.summary.headline import headline
from trainables.methods.targets import target_names
from trainables.models.files import empty_model
from trainables.tasks import TASKS
from trainables.training.schedules import lr_factor

TASK_DATA = {
    "intents": {
        "train": "banking77/train.csv",
        "prompt": "Request: {text}\nIntent:",
        "completion": " {category}",
    },
    "sql": {"train": "gretel_sql", "prompt": "Question: {sql_prompt}\nSQL:", "completion": " {sql}"},
}


def sweep_of(task: str, data: Path, steps: int) -> dict:
    """Nothing is set under `search`. Without dropout, both tools train the same model."""
    rows = TASK_DATA[task] | {"train": str(data / TASK_DATA[task]["train"])}
    return {
        "name": task,
        "model": DISTILGPT2,
        "data": rows | {"limit": {"train": 8 * steps, "eval": 64, "test": 128}},
        "train": {"steps": steps, "batch_size": 8, "max_length": 96, "dropout": 0},
        "arms": {"full": {"method": "full"}, "lora": {"method": "lora"}},
        "resources": {"device": "cpu", "cpus": 1},
    }


def plan_of(content: dict, folder: Path) -> dict:
    """The product's tokens, schedule, ranges and first guesses, for the peer."""
    preparation, arms = prepare(read_sweep(content)), {}
    for name, coverage in preparation.coverages.items():
        first = coverage.space.point(coverage.space.known_good)
        arms[name] = {
            "first": first,
            "searched": {k: d.as_written() for k, d in coverage.searched(first).items()},
        }
    job = preparation.manifest.job(arms["lora"]["first"], folder, "unused")
    settings, data = job.settings, job.open_data()
    return {
        "model": str(job.source.path),
        "targets": target_names(empty_model(job.source), settings.targets),
        "rows_a_pass": 8,
        "arms": arms,
        "rates": [lr_factor(settings, step + 1, settings.steps) for step in range(settings.steps)],
        "train": list(map(labelled, TASKS[job.task].training(data, settings))),
        **{
            split: list(map(labelled, data.scoring(split, settings.max_length))) for split in ("eval", "test")
        },
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--steps", type=int, default=40)
    asked = parser.parse_args()
    print("| task | runs | seconds | the expert's | ratio | test loss | the expert's |\n" + "|---" * 7 + "|")
    with tempfile.TemporaryDirectory() as name:
        folder, tools = Path(name), Tools(Path(name))
        for task in TASK_DATA:
            content = sweep_of(task, asked.data.absolute(), asked.steps)
            (plan := folder / f"{task}.plan").write_text(json.dumps(plan_of(content, folder)))
            ours = tools.product("run", content, folder / task).wait()["seconds"]
            arguments = ["benchmarks.side_by_side.peers.searcher", plan, folder, CORES]
            theirs = Process(arguments, folder / "peer.log", FOR_PEERS).wait()["seconds"]
            results = load_results(folder / task)
            loss = results.trial(results.best).metrics["test_loss"]
            their_loss = min(map(fmean, json.loads((folder / "losses.json").read_text()).values()))
            times = f"{ours:.0f} | {theirs:.0f} | {theirs / ours:.1f}×"
            print(f"| {task} | {len(results.trials)} | {times} | {loss:.3f} | {their_loss:.3f} |")
            print(headline(results), flush=True)


if __name__ == "__main__":
    main()
