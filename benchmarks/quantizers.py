"""Each quantizer's error, perplexity, size and time to quantize.

    python benchmarks/quantizers.py WIKITEXT2_TEST_FILE --model openai-community/gpt2

Perplexity is taken in fp32 over the text's first 4,096 tokens, in rows of 512.
"""

import argparse
import math
import os
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download
from transformers.utils import logging

from trainables.models.quantization.base import load_base
from trainables.models.quantization.bnb import bnb
from trainables.models.quantization.layer import block_layers, dense_weight
from trainables.models.quantization.spec import Quantization
from trainables.models.source import ModelSource

CPU = torch.device("cpu")
QUANTIZERS = {
    "none": Quantization(),
    "NF4, 64": Quantization(format="nf4", double_quantization=False),
    "NF4, 64, double": Quantization(format="nf4"),
    "FigQuant, 64": Quantization(format="figquant", group_size=64),
    "FigQuant, 128": Quantization(format="figquant", group_size=128),
    "FP4, 64": Quantization(format="fp4", double_quantization=False),
    "int8": Quantization(format="int8"),
}


def find_model(name: str) -> ModelSource:
    if Path(name).is_dir():
        return ModelSource(name=name, path=Path(name))
    for file in ("config.json", "tokenizer.json", "model.safetensors"):
        folder = Path(hf_hub_download(name, file)).parent
    return ModelSource(name=name, path=folder, revision=folder.name)


@torch.no_grad()
def perplexity(model: Any, rows: torch.Tensor) -> float:
    return math.exp(sum(model(row[None], labels=row[None]).loss.item() for row in rows) / len(rows))


def nf4_in_groups_of_128(source: ModelSource) -> tuple[Any, dict[str, float]]:
    """FigQuant's like-for-like rival. It is no setting, because stock transformers could not load it."""
    model = load_base(source, Quantization(), torch.float32, CPU).model
    error, bits, count = 0.0, 0, 0
    layers = block_layers(model).values()
    for layer in layers:
        weight = dense_weight(layer)
        codes, state = bnb.functional.quantize_4bit(weight.contiguous(), blocksize=128, quant_type="nf4")
        restored = bnb.functional.dequantize_4bit(codes, state)
        error += (restored - weight).square().mean().item()
        bits += 8 * (codes.nbytes + state.absmax.nbytes + state.code.nbytes)
        count += weight.numel()
        weight.copy_(restored)
    return model, {"bits_per_weight": bits / count, "quantization_error": error / len(layers)}


def show(name: str, metrics: dict[str, float], score: float, seconds: list[float]) -> None:
    cells = [
        f"{metrics['bits_per_weight']:.3f}",
        f"{metrics['quantization_error'] * 1e4:.3f}",
        f"{score:.2f}",
    ]
    times = [f"{value:.2f}" for value in seconds] or ["", ""]
    print("| " + " | ".join([name, *cells, *times]) + " |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("text", type=Path, help="the test split of WikiText-2, as plain text")
    parser.add_argument("--model", default="openai-community/gpt2", help="a hub name or a folder")
    parser.add_argument("--rows", type=int, default=8, help="rows of 512 tokens")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    logging.set_verbosity_error()
    logging.disable_progress_bar()

    source = find_model(arguments.model)
    tokens = source.tokenizer()(arguments.text.read_text(encoding="utf-8"))["input_ids"]
    rows = torch.tensor(tokens[: arguments.rows * 512]).view(-1, 512)
    print("| quantizer | bits per weight | squared error ×1e-4 | perplexity | first load, s | next load, s |")
    print("|---|---|---|---|---|---|")
    for name, quantization in QUANTIZERS.items():
        with tempfile.TemporaryDirectory() as cache:
            os.environ["SWEEPWRIGHT_CACHE"] = cache
            seconds = []
            for _ in range(2):
                started = time.perf_counter()
                base = load_base(source, quantization, torch.float32, CPU)
                seconds.append(time.perf_counter() - started)
        show(name, base.metrics, perplexity(base.model, rows), seconds)
    model, metrics = nf4_in_groups_of_128(source)
    show("NF4, 128", metrics, perplexity(model, rows), [])


if __name__ == "__main__":
    main()
