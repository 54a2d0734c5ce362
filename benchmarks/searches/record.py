"""Record how the best rate of small models moves with the batch and the steps.

    python -m benchmarks.searches.record DATA

It adds what `small_models.csv` lacks. Delete that file to record everything again.
"""

import argparse
import csv
import tempfile
from pathlib import Path

from sweeps.config.sweep_file import read_sweep
from sweeps.preflight.preparation import prepare
from trainables.training.loop import run_trial
from trainables.training.trial_model import ModelCache

FILE = Path(__file__).with_name("small_models.csv")
COLUMNS = ("model", "method", "steps", "batch_size", "lr", "parameters", "eval_loss")
GPT2, SMOL = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGER = "HuggingFaceTB/SmolLM2-360M-Instruct"  # kept out of the laws' fit, to judge a proxy on
NEW = "a new GPT-2 of size tiny"
# Model, method, steps, rows a step, and rates that double.
SEARCHES = (
    (GPT2, "lora", 30, 2, (5e-4, 1e-3, 2e-3, 4e-3, 8e-3)),
    (GPT2, "lora", 30, 8, (1e-3, 2e-3, 4e-3, 8e-3, 1.6e-2)),
    (NEW, "full", 200, 12, (1e-3, 2e-3, 4e-3, 8e-3)),
    (GPT2, "lora", 120, 2, (5e-4, 1e-3, 2e-3, 4e-3)),
    (SMOL, "lora", 30, 8, (1e-3, 2e-3, 4e-3, 8e-3)),
    (LARGER, "lora", 30, 8, (1e-3, 2e-3, 4e-3, 8e-3)),
)


def _recorded() -> list[list[str]]:
    return [row[:5] for row in csv.reader(FILE.read_text().splitlines())]


def _sweep(data: Path, settings: dict) -> dict:
    if settings["model"] == NEW:
        arm = {name: value for name, value in settings.items() if name != "model"}
        text = {
            "train": str(data / "tinyshakespeare/input.txt"),
            "tokenizer": "char",
            "eval": 0.01,
            "test": None,
        }
        return {
            "task": "pretrain",
            "data": text,
            "arms": {"one": arm | {"max_length": 64, "precision": "fp32"}},
        }
    rows = {"prompt": "Request: {text}\nIntent:", "completion": " {category}"}
    rows |= {"train": str(data / "banking77/train.csv"), "limit": {"train": 2000, "eval": 100}}
    rows |= {"eval": 0.1, "test": None}
    return {"data": rows, "arms": {"one": settings | {"rank": 16, "max_length": 128, "dropout": 0}}}


def _train(data: Path, scratch: Path, cache: ModelCache, settings: dict) -> tuple[int, float | str]:
    preparation = prepare(read_sweep(_sweep(data, settings)))
    manifest, (point,) = preparation.manifest, preparation.coverages["one"].workable
    job = manifest.job(point, scratch, "trial").model_copy(update={"saves_model": False, "threads": 1})
    *_, last = run_trial(job, cache)
    if last.status not in ("finished", "diverged"):
        raise SystemExit(f"{settings}: {last.error}")
    loss = round(last.metrics["eval_loss"], 4) if last.status == "finished" else last.status
    return manifest.workload(point).model.parameters, loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds banking77/ and tinyshakespeare/")
    data, cache = parser.parse_args().data, ModelCache()
    if not FILE.exists():
        FILE.write_text(",".join(COLUMNS) + "\n")
    for *search, rates in SEARCHES:
        for values in ([*search, rate] for rate in rates):
            if list(map(str, values)) not in _recorded():
                with tempfile.TemporaryDirectory() as scratch, FILE.open("a") as file:
                    found = _train(data, Path(scratch), cache, dict(zip(COLUMNS, values, strict=False)))
                    print(*values, *found, sep=",", file=file)


if __name__ == "__main__":
    main()
