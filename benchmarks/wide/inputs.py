"""What the cases work on, small and ten times as large. All of it is made before any timing."""

import json
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from benchmarks.side_by_side.processes import OFFLINE, Process
from benchmarks.side_by_side.workloads import DISTILGPT2, SMOL

SCALES = (1, 10)
NEW_TOKENS = 32
ON_CPU = {"resources": {"device": "cpu"}}


@dataclass(frozen=True)
class Inputs:
    data: Path
    scratch: Path
    scale: int

    @property
    def folder(self) -> Path:
        return self.scratch / f"inputs-{self.scale}"

    def __truediv__(self, name: str) -> Path:
        return self.folder / name

    def queries(self, rows: int) -> pd.DataFrame:
        """Gretel's text-to-SQL. Past its 5,851 rows they come again, with other words."""
        table = pd.read_parquet(next((self.data / "gretel_sql").glob("*.parquet")))
        again = [
            table.assign(sql_prompt=f"Task {n}. " + table["sql_prompt"]) for n in range(rows // len(table))
        ]
        return pd.concat([table, *again]).head(rows)

    def intents(self, rows: int) -> pd.DataFrame:
        return pd.read_csv(self.data / "banking77" / "test.csv").sample(rows, random_state=0)

    def make(self) -> None:
        if (done := self / "done").exists():
            return
        self.folder.mkdir(parents=True, exist_ok=True)
        pairs = self.queries(5000 * self.scale)[["sql_prompt", "sql"]].set_axis(
            ["question", "answer"], axis=1
        )
        pairs.to_csv(self / "rows.csv", index=False)
        pairs.head(400).to_csv(self / "few.csv", index=False)
        pairs.tail(10 * self.scale)[["question"]].to_csv(self / "questions.csv", index=False)
        self.intents(2000).to_csv(self / "intents.csv", index=False)
        self.intents(3000).tail(2 * self.scale)[["text"]].to_csv(self / "requests.csv", index=False)
        for shape in ("tiny", "13m"):
            if not (model := self.scratch / shape).exists():
                self._python("benchmarks.side_by_side.random_llama", shape, model)
        for name, sweep in self._sweeps().items():
            (self / f"{name}.yaml").write_text(json.dumps(sweep | ON_CPU))
        for name in ("tuned", "labels", "exported"):
            # Only the exported model differs by size.
            shared = self.scratch / (f"{name}-{self.scale}" if name == "exported" else name)
            if not shared.exists():
                self._python("sweeps", "train", self / f"{name}.yaml", "--arm", "lora", "--out", shared)
            (self / name).unlink(missing_ok=True)
            (self / name).symlink_to(shared)
        self._python("sweeps", "run", self / "many.yaml", "--out", self / "many")
        done.touch()

    def _sweeps(self) -> dict[str, dict]:
        lora = {"arms": {"lora": {"method": "lora", "rank": 16, "lr": 2e-3}}}
        few = {"train": "few.csv", "eval": 0.1, "test": None}
        tuned = lora | {"model": SMOL, "data": few, "train": {"steps": 2, "max_length": 256}}
        small = tuned | {"model": str(self.scratch / "13m")}
        intents = {"train": "intents.csv", "prompt": "{text}\nIntent:", "completion": " {category}"}
        pairs = {"train": str(self.data / "preferences" / "dpo_en_demo.json"), "eval": 0.02, "test": None}
        steps = {"steps": 4 * self.scale, "max_length": 256}
        return {
            "rows": lora | {"model": SMOL, "data": {"train": "rows.csv"}},
            "tuned": tuned,
            "exported": small if self.scale == 1 else tuned,
            "steps": small | {"train": steps},
            "retain": small | {"data": few | {"retain": "rows.csv", "limit": {"retain": 50 * self.scale}}},
            "pairs": small | {"task": "preference", "data": pairs, "train": steps, "max_new_tokens": 1},
            "labels": lora
            | {
                "model": DISTILGPT2,
                "data": intents | {"eval": 0.01, "test": None},
                "train": {"steps": 100, "max_length": 128},
                "metrics": ["accuracy"],
                "labels": "auto",
            },
            "prompt": {
                "model": SMOL,
                "data": intents | {"test": None, "limit": {"eval": 5 * self.scale}},
                "arms": {"prompt": {"method": "prompt", "shots": 32}},
                "metrics": ["accuracy"],
                "labels": "auto",
            },
            "many": {
                "model": str(self.scratch / "tiny"),
                "data": intents | {"eval": 0.01, "test": None},
                "train": {"steps": 10, "batch_size": 2, "max_length": 512},
                "arms": {"lora": {"method": "lora"}},
                "search": {"trials": 4 * self.scale, "seeds": 0, "prune": False},
            },
        }

    def _python(self, *arguments: object) -> None:
        cache = {"SWEEPWRIGHT_CACHE": str(self.scratch / "cache")}
        Process(list(arguments), self.scratch / "making.log", OFFLINE | cache).wait()
