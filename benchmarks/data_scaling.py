"""Time and peak memory of preparing data, as the rows grow.

    python benchmarks/data_scaling.py MODEL_FOLDER [--rows 100000 300000 1000000] [--formats jsonl csv]

Each size is prepared in a fresh process with an empty cache. The time leaves out importing transformers.
"""

import argparse
import csv
import json
import multiprocessing
import os
import random
import resource
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from pathlib import Path

FORMATS = ["jsonl", "json", "csv", "parquet"]
SYLLABLES = [consonant + vowel for consonant in "bdfklmnprst" for vowel in "aeiou"]


def made_up_rows(count: int) -> Iterator[dict[str, str]]:
    chance = random.Random(0)
    words = ["".join(chance.choices(SYLLABLES, k=2)) for _ in range(2000)]
    for _ in range(count):
        prompt, completion = (" ".join(chance.choices(words, k=chance.randint(3, most))) for most in (25, 10))
        yield {"prompt": prompt + "\n", "completion": completion}


def write_rows(path: Path, count: int) -> None:
    rows = made_up_rows(count)
    if path.suffix == ".parquet":
        import pyarrow as pa
        import pyarrow.parquet as pq

        with pq.ParquetWriter(path, pa.schema({"prompt": pa.string(), "completion": pa.string()})) as writer:
            while batch := list(islice(rows, 50_000)):
                writer.write_table(pa.Table.from_pylist(batch))
        return
    with path.open("w", encoding="utf-8", newline="") as file:
        if path.suffix == ".csv":
            table = csv.DictWriter(file, ["prompt", "completion"])
            table.writeheader()
            table.writerows(rows)
        elif path.suffix == ".jsonl":
            file.writelines(json.dumps(row) + "\n" for row in rows)
        else:
            file.writelines(("," if number else "[") + json.dumps(row) for number, row in enumerate(rows))
            file.write("]")


def peak_mib() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def measure(path: Path, model_folder: Path, count: int) -> str:
    from trainables.data.finetune.prepare import prepare_data
    from trainables.data.finetune.store import Dataset
    from trainables.data.spec import DataSpec
    from trainables.models.source import ModelSource

    os.environ["SWEEPWRIGHT_CACHE"] = str(path.parent / "cache")
    model = ModelSource(name=model_folder.name, path=model_folder)
    model.tokenizer()
    loaded, seconds, busy = peak_mib(), [], time.process_time()
    for _ in ("cold", "cached"):
        started = time.perf_counter()
        (folder,) = prepare_data(DataSpec(train=path.name), path.parent, [model], 512)
        seconds.append(time.perf_counter() - started)
    peak, data, busy = peak_mib(), Dataset(folder), time.process_time() - busy
    if (kept := len(data.training(512, "completion")) + len(data.scoring("eval", 512))) != count:
        raise RuntimeError(f"{kept} of {count} rows were kept")
    return (
        f"| {path.suffix[1:]} | {count:,} | {path.stat().st_size / 2**20:.0f} | {seconds[0]:.1f} "
        f"| {busy / count * 1e6:.0f} | {seconds[1]:.2f} | {loaded:.0f} | {peak:.0f} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", type=Path, help="a folder with a model's tokenizer")
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 300_000, 1_000_000])
    parser.add_argument("--formats", choices=FORMATS, nargs="+", default=["jsonl"])
    arguments = parser.parse_args()
    print("| format | rows | file MiB | seconds | CPU µs a row | cached, seconds | MiB before | peak MiB |")
    print("|---" * 8 + "|")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as fresh:
        for suffix in arguments.formats:
            for count in arguments.rows:
                with tempfile.TemporaryDirectory() as folder:
                    path = Path(folder) / f"rows.{suffix}"
                    fresh.submit(write_rows, path, count).result()
                    print(fresh.submit(measure, path, arguments.model, count).result(), flush=True)


if __name__ == "__main__":
    main()
