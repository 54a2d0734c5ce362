"""What is trained: sweep files for the product, from which the peers get their tokens and settings too."""

import csv
import json
import random
from dataclasses import dataclass
from pathlib import Path

import joblib
import pandas as pd

from benchmarks.side_by_side import curves
from benchmarks.side_by_side.sizes import Sizes
from trainables.methods import METHODS

CORES = joblib.cpu_count()
DISTILGPT2 = "distilbert/distilgpt2"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_UNPRUNED = {"seeds": 0, "prune": False}


@dataclass(frozen=True)
class Workloads:
    data: Path
    scratch: Path
    sizes: Sizes

    def twelve_trials(self) -> dict:
        sizes = self.sizes
        content = self._intents(sizes.intent_steps, sizes.intent_eval_rows)
        content["arms"]["full"] |= {"lr": {"grid": sizes.full_rates}}
        content["arms"]["lora"] |= {"lr": {"grid": sizes.lora_rates}, "rank": 8, "alpha": 16}
        return content | {"search": _UNPRUNED | {"trials": len(sizes.lora_rates)}}

    def search(self) -> dict:
        """The sweep whose curves are recorded: both presets, pruned."""
        content = self._intents(curves.STEPS, curves.EVAL_ROWS)
        return content | {"search": {"trials": curves.MOST_TRIALS, "seeds": 0}}

    def every_method(self) -> dict:
        """Short trials for one warm worker. The arms take turns, so most trials load their base anew."""
        content = self._intents(steps=2, eval_rows=4, cpus=CORES)
        content["arms"] = {method: {"method": method} for method in METHODS if METHODS[method].trains}
        content["arms"]["qlora"] = {"method": "lora", "quantization": "nf4"}
        return content | {"search": _UNPRUNED | {"trials": self.sizes.warm_trials}}

    def many_trials(self, model: Path) -> dict:
        content = self._intents(steps=1, eval_rows=4, cpus=CORES)
        content |= {
            "model": str(model),
            "arms": {"lora": {"method": "lora", "batch_size": 2, "max_length": 512}},
        }
        return content | {"search": _UNPRUNED | {"trials": self.sizes.many_trials}}

    def alpaca(self, **changes) -> dict:
        """LoRA on SmolLM2's attention, for one pass over Alpaca's first rows."""
        train = {"steps": self.sizes.alpaca_steps, "batch_size": self.sizes.alpaca_batch, "max_length": 512}
        train |= {"method": "lora", "rank": 16, "targets": "attention", "loss_on": "all"}
        train |= {"lr": 1e-3, "schedule": "constant", "warmup": 0} | changes
        rows, count = self._alpaca_rows(), train["steps"] * train["batch_size"]
        return {
            "name": "alpaca",
            "model": SMOL,
            "data": {
                "train": self._written(f"alpaca-{count}", rows[:count]),
                "eval": self._written("alpaca-eval", rows[64:68]),
                "test": None,
            },
            "train": train,
            "arms": {"lora": {}},
            "search": _UNPRUNED,
            "resources": {"device": "cpu", "cpus": 1},
        }

    def instructions(self) -> dict:
        """The same trial on short rows: Gretel's questions, each answered with its kind of task."""
        content, table = self.alpaca(), pd.read_parquet(next((self.data / "gretel_sql").glob("*.parquet")))
        rows = table[["sql_prompt", "sql_task_type"]].set_axis(["instruction", "output"], axis=1)
        count = self.sizes.alpaca_steps * self.sizes.alpaca_batch
        content["data"]["train"] = self._written(f"instructions-{count}", rows[:count].to_dict("records"))
        return content | {"name": "instructions"}

    def long_rows(self) -> dict:
        """The same trial, for two steps of one row that fills `max_length`."""
        content = self.alpaca(steps=2, batch_size=1, max_length=self.sizes.long_row)
        rows = self._alpaca_rows()
        joined = [
            rows[start] | {"output": "\n".join(row["output"] for row in rows[start : start + 80])}
            for start in (100, 200)
        ]
        content["data"]["train"] = self._written("long-rows", joined)
        return content

    def pairs(self) -> dict:
        """DPO on SmolLM2 with the default LoRA, for each rate and β.

        It is in fp32, since on so few pairs the rounding of bf16 hides whether the tools agree.
        """
        sizes = self.sizes
        train = {"steps": sizes.pair_steps, "batch_size": sizes.pair_batch, "max_length": sizes.pair_length}
        return {
            "name": "pairs",
            "task": "preference",
            "model": SMOL,
            "data": {
                "train": str(self.data / "preferences" / "dpo_en_demo.json"),
                "eval": 0.1,
                "test": None,
                "limit": {"eval": sizes.pair_eval_rows},
            },
            "train": train | {"method": "lora", "rank": 16, "loss": "dpo", "precision": "fp32"},
            "arms": {"dpo": {"lr": {"grid": sizes.pair_rates}, "beta": {"grid": sizes.betas}}},
            "search": _UNPRUNED | {"trials": len(sizes.pair_rates) * len(sizes.betas)},
            "resources": {"device": "cpu", "cpus": 1},
        }

    def one_pair_trial(self) -> dict:
        arms = {"dpo": {"lr": self.sizes.pair_rates[-1], "beta": self.sizes.betas[-1]}}
        # `train` would also generate answers, to compare their lengths. The peer does not.
        return self.pairs() | {"arms": arms, "search": _UNPRUNED, "max_new_tokens": 1}

    def _intents(self, steps: int, eval_rows: int, cpus: int = 1) -> dict:
        """distilgpt2 on every eighth intent of banking77. Without dropout, tools can agree on a loss."""
        paths = {}
        for split, name, most in (("train", "train.csv", None), ("eval", "test.csv", eval_rows)):
            with (self.data / "banking77" / name).open(newline="", encoding="utf-8") as file:
                rows = list(csv.DictReader(file))
            kept = sorted({row["category"] for row in rows})[::8]
            rows = [row for row in rows if row["category"] in kept]
            random.Random(0).shuffle(rows)
            paths[split] = self._written(f"intents-{split}-{most or 'all'}", rows[:most])
        return {
            "name": "intents",
            "model": DISTILGPT2,
            "data": paths | {"test": None, "prompt": "Request: {text}\nIntent:", "completion": " {category}"},
            "train": {"steps": steps, "batch_size": 8, "max_length": 128, "dropout": 0},
            "arms": {"full": {"method": "full"}, "lora": {"method": "lora"}},
            "resources": {"device": "cpu", "cpus": cpus},
        }

    def _alpaca_rows(self) -> list[dict]:
        return json.loads(min((self.data / "alpaca").glob("*.json")).read_text(encoding="utf-8"))

    def _written(self, name: str, rows: list[dict]) -> str:
        path, text = self.scratch / f"{name}.json", json.dumps(rows)
        if not path.exists() or path.read_text() != text:
            path.write_text(text)
        return str(path)
