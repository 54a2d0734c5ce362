"""The commands: each one's arguments, its Python twin, and its plain way in `plain.py`."""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import sweeps
from benchmarks.side_by_side.workloads import SMOL
from benchmarks.wide.inputs import NEW_TOKENS, Inputs
from benchmarks.wide.plain import CONVERTER


class Command(NamedTuple):
    size: str  # of the small input
    arguments: list
    twin: Callable[[], object]
    plain: str | None = None


def commands(inputs: Inputs, out: Path) -> dict[str, Command]:
    """`out` does not exist yet."""
    rows, many, store = inputs / "rows.yaml", inputs / "many", f"sqlite:///{out}.db"
    converting = "convert_and_check" if shutil.which(CONVERTER) else None

    def train(sweep: str, size: str, plain: str | None = None, arm: str = "lora") -> Command:
        file = inputs / f"{sweep}.yaml"
        arguments = ["train", file, "--arm", arm, "--out", out]
        return Command(size, arguments, lambda: sweeps.train(file, arm=arm, out=out, quiet=True), plain)

    def predict(sweep: str, file: str, size: str, plain: str) -> Command:
        folder, path = inputs / sweep, inputs / file
        arguments = ["predict", folder, path, "--max-new-tokens", NEW_TOKENS]
        return Command(
            size, arguments, lambda: sweeps.predict(folder, path, max_new_tokens=NEW_TOKENS), plain
        )

    def export(format: str, plain: str | None = None) -> Command:
        folder = inputs / "exported"
        arguments = ["export", folder, "--format", format, "--to", out]
        return Command("13M weights", arguments, lambda: sweeps.export(folder, out, format=format), plain)

    return {
        "init": Command(
            "5,000 rows",
            ["init", inputs / "rows.csv", "--model", SMOL, "--to", out],
            lambda: sweeps.init(inputs / "rows.csv", model=SMOL, to=out, quiet=True),
            "tokenize",
        ),
        "data": Command("5,000 rows", ["data", rows], lambda: sweeps.data(rows), "tokenize"),
        "plan": Command("5,000 rows", ["plan", rows], lambda: sweeps.plan(rows), "tokenize"),
        "train": train("steps", "4 steps", "train"),
        "train, preferences": train("pairs", "4 steps"),
        "train, retain": train("retain", "50 rows"),
        "train, prompt": train("prompt", "5 rows", "prompt", arm="prompt"),
        "run": Command(
            "4 trials",
            ["run", inputs / "many.yaml", "--out", out],
            lambda: sweeps.run(inputs / "many.yaml", out=out, quiet=True),
        ),
        "finish": Command(
            "4 trials",
            ["finish", many, "batch_size=64", "--out", out],
            lambda: sweeps.finish(many, ["batch_size=64"], out=out, quiet=True),
        ),
        "status": Command("4 trials", ["status", many], lambda: sweeps.status(many)),
        "report": Command("4 trials", ["report", many], lambda: sweeps.write_report(many)),
        "sync": Command(
            "4 trials", ["sync", many, "--to", store], lambda: sweeps.sync(many, store), "log_runs"
        ),
        "predict": predict("tuned", "questions.csv", "10 rows", "generate"),
        "predict, labels": predict("labels", "requests.csv", "2 rows", "rank_labels"),
        "export adapter": export("adapter", "copy_and_check"),
        "export merged": export("merged", "merge_and_check"),
        "export gguf": export("gguf", converting),
        "export ollama": export("ollama", converting),
        "export trl": export("trl"),
    }
