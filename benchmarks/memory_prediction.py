"""Predicted against measured peak memory, for each method and three sizes of model, as a Markdown table.

    python benchmarks/memory_prediction.py banking77/train.csv [--models NAME ...] [--cases NAME ...]

The CSV needs the columns text and category. Each trial is one `sweepwright train`.
The model `llama-377m` is built here, with random weights and SmolLM2's tokenizer.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import sweeps

SMOL = "HuggingFaceTB/SmolLM2-135M"
RANDOM = "llama-377m"
CASES = {
    "full": {"method": "full"},
    "lora": {},
    "qlora": {"quantization": "nf4"},
    "dora": {"method": "dora"},
    "ia3": {"method": "ia3"},
    "int8": {"quantization": "int8"},
    "figquant": {"quantization": "figquant"},
    "lora-fp32": {"precision": "fp32"},
    "lora-batch-32": {"batch_size": 32, "loss_on": "all"},
    "lora-checkpointing": {"batch_size": 32, "gradient_checkpointing": True},
    "full-micro-2": {"method": "full", "micro_batch_size": 2},
}


def save_random_llama(folder):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    shape = {"hidden_size": 1536, "intermediate_size": 4096, "num_hidden_layers": 8}
    config = LlamaConfig(vocab_size=len(tokenizer), num_attention_heads=12, num_key_value_heads=12, **shape)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def measure(model, settings, options):
    data = {"train": str(options.csv.absolute()), "eval": 0.1, "limit": {"train": 1000, "eval": 8}}
    sweep = {
        "model": model,
        "data": data | {"test": None, "prompt": "Request: {text}\nIntent:", "completion": " {category}"},
        "train": {"steps": options.steps, "batch_size": 8, "max_length": 128, "lr": 1e-5},
        "arms": {"one": settings},
        "resources": {"cpus": 1, "device": options.device},
    }
    with tempfile.TemporaryDirectory() as out:
        Path(out, "sweep.yaml").write_text(json.dumps(sweep))
        command = [sys.executable, "-m", "sweeps", "train", f"{out}/sweep.yaml", "--out", f"{out}/run"]
        subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
        (trial,) = sweeps.load_results(f"{out}/run").trials
    seconds = sweeps.plan(sweep)["arms"]["one"]["seconds_per_trial"]
    return (
        trial.metrics["predicted_memory_mb"],
        trial.metrics["peak_memory_mb"],
        seconds / trial.metrics["train_seconds"],
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("csv", type=Path)
    parser.add_argument("--models", nargs="+", default=["distilbert/distilgpt2", SMOL, RANDOM])
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--device", default="auto")
    options = parser.parse_args()
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    print("| model | case | predicted MiB | measured MiB | error | planned time / training time |")
    print("|---|---|--:|--:|--:|--:|")
    errors = []
    with tempfile.TemporaryDirectory() as scratch:
        for name in options.models:
            model = save_random_llama(Path(scratch)) if name == RANDOM else name
            for case in options.cases:
                predicted, measured, time = measure(model, CASES[case], options)
                errors.append(predicted / measured - 1)
                cells = f"{predicted:.0f} | {measured:.0f} | {errors[-1]:+.0%} | {time:.2f}"
                print(f"| {name.rpartition('/')[2]} | {case} | {cells} |", flush=True)
    print(f"\nMedian error {statistics.median(map(abs, errors)):.0%}, worst {max(errors, key=abs):+.0%}.")


if __name__ == "__main__":
    main()
