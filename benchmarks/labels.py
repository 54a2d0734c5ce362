"""What `labels: auto` costs beside free answers, in CPU-seconds of a whole `sweepwright train`.

python -m benchmarks.labels banking77/train.csv

banking77's intents are each split in two by the request's length, which gives about 150 labels. Last, the
trial's answers are compared with those of `predict`, which reads the whole distribution.
"""

import json
import resource
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import fmean

import pandas as pd

import sweeps
from trainables.training.trial_files import read_scores


def cpu_seconds(sweep: dict, folder: Path) -> float:
    (file := folder.with_suffix(".yaml")).write_text(json.dumps(sweep))
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    command = [sys.executable, "-m", "sweeps", "train", file, "--arm", "lora", "--out", folder]
    subprocess.run(command, check=True, capture_output=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def agreement(folder: Path) -> str:
    found = read_scores(folder / sweeps.load_results(folder).trials[0].folder, "eval").predictions[-100:]
    whole = sweeps.predict(folder, [{"text": one.prompt.removesuffix("\nIntent:")} for one in found])
    pairs = list(zip(found, whole, strict=True))
    same = sum(one.prediction == row["answer"] for one, row in pairs)
    gap = fmean(abs(one.confidence - row["confidence"]) for one, row in pairs)
    return f"{same} of {len(pairs)} answers are the same, and the confidence differs by {gap:.3f} on average"


def main() -> None:
    rows = pd.read_csv(sys.argv[1])
    rows["category"] += rows["text"].str.len().gt(45).map({True: "_long", False: "_short"})
    with tempfile.TemporaryDirectory() as name:
        rows.to_csv(data := Path(name) / "rows.csv", index=False)
        free = {
            "model": "distilbert/distilgpt2",
            "data": {"train": str(data), "prompt": "{text}\nIntent:", "completion": " {category}"},
            "train": {"steps": 100, "max_length": 128},
            "arms": {"lora": {}},
            "metrics": ["accuracy"],
            "resources": {"device": "cpu", "cpus": 1},
        }
        # With a test split, `train` would score the untrained model too.
        free["data"] |= {"limit": {"eval": 300}, "test": None}
        for title, sweep in (("free", free), ("labels", free | {"labels": "auto"})):
            print(f"{title}: {cpu_seconds(sweep, Path(name) / title):.0f} CPU-seconds", flush=True)
        print(agreement(Path(name) / "labels"))


if __name__ == "__main__":
    main()
