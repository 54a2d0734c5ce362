"""Full fine-tuning with weights in bf16 against fp32, seed by seed.

python -m benchmarks.weight_precision banking77/train.csv
"""

import argparse
import statistics
import tempfile
from pathlib import Path

import sweeps


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--rates", type=float, nargs="+", default=[2e-5, 2e-4])
    parser.add_argument("--seeds", type=int, default=3)
    given = parser.parse_args()
    data = {"train": str(given.data.absolute()), "test": None, "limit": {"train": 320, "eval": 100}}
    sweep = {
        "model": given.model,
        "data": data | {"prompt": "Request: {text}\nIntent:", "completion": " {category}"},
        "train": {"steps": 40, "batch_size": 8, "max_length": 128},
        "arms": {"full": {"method": "full"}},
    }
    for rate in given.rates:
        for computed, held in (("fp32", "fp32"), ("bf16", "fp32"), ("bf16", "bf16")):
            trials = []
            for seed in range(given.seeds):
                settings = {"train.lr": rate, "train.seed": seed, "train.weight_precision": held}
                settings["train.precision"] = computed
                with tempfile.TemporaryDirectory() as out:
                    trials += sweeps.train(sweep, settings, out=out, quiet=True).raise_for_status().trials
            losses = [trial.metrics["eval_loss"] for trial in trials]
            spread = f"{statistics.mean(losses):.4f} ± {statistics.stdev(losses):.4f}"
            each, peak = " ".join(f"{loss:.4f}" for loss in losses), trials[-1].metrics["peak_memory_mb"]
            name = f"lr {rate:g}, precision {computed}, weight_precision {held}"
            print(f"{name}: eval_loss {spread} ({each}), peak {peak:,.0f} MiB", flush=True)


if __name__ == "__main__":
    main()
