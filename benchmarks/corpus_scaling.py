"""Time and peak memory of preparing a corpus for pretraining, as the text grows.

    python benchmarks/corpus_scaling.py wikitext2/test.txt --megabytes 50 500

The corpus is one file of words drawn from the given text. One word in fifty is new, so that the number
of different words keeps growing, as it does in real text. Each size runs in a fresh process.
"""

import argparse
import multiprocessing
import os
import random
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from trainables.data.pretrain.prepare import prepare_corpus
from trainables.data.pretrain.store import Corpus
from trainables.data.spec import DataSpec


def write_text(path: Path, words: list[str], megabytes: int) -> None:
    chance = random.Random(0)
    with path.open("wb") as file:
        while file.tell() < megabytes * 10**6:
            file.write(f"{' '.join(chance.choices(words, k=49))} {chance.getrandbits(32):x}\n".encode())


def measure(path: Path, tokenizer: str) -> str:
    import transformers.tokenization_utils_tokenizers  # noqa: F401 (loaded before the clock starts)

    os.environ["SWEEPWRIGHT_CACHE"] = str(path.parent / "cache")
    start = time.perf_counter()
    folder = prepare_corpus(DataSpec(train=path.name, tokenizer=tokenizer), path.parent)
    prepared = time.perf_counter()
    corpus = Corpus(folder)
    corpus.training(512)[-1]
    opened = time.perf_counter()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    tokens = sum(corpus.token_counts.values())
    return f"{tokens:,} | {prepared - start:.1f} | {peak:.0f} | {1000 * (opened - prepared):.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("text", type=Path, help="a UTF-8 file to draw words from")
    parser.add_argument("--megabytes", type=int, nargs="+", default=[50, 500])
    parser.add_argument("--tokenizer", default="bpe")
    arguments = parser.parse_args()
    words = arguments.text.read_text(encoding="utf-8").split()
    print("| text, MB | tokens | prepare, s | peak memory, MiB | open, ms |\n|---|---|---|---|---|")
    for megabytes in arguments.megabytes:
        fresh = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        with tempfile.TemporaryDirectory() as folder, fresh:
            path = Path(folder) / "text.txt"
            write_text(path, words, megabytes)
            print(
                f"| {megabytes} | {fresh.submit(measure, path, arguments.tokenizer).result()} |", flush=True
            )


if __name__ == "__main__":
    main()
