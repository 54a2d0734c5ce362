"""Time every command, its Python twin and each feature, on a small input and one ten times as large.

A command is timed from outside, beside a script that does the same. A call from Python is timed in a fork of
this process, which has imported the libraries of both sides. No tokens are cached for either. Linux only.
"""

import argparse
import importlib
import os
import shutil
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from benchmarks.side_by_side.processes import OFFLINE, ROOT, Process
from benchmarks.wide import plain
from benchmarks.wide.commands import commands
from benchmarks.wide.inputs import SCALES, Inputs

SCRATCH = ROOT / "runs" / "bench-wide"
_OUT, _LOG = SCRATCH / "out" / "case", SCRATCH / "case.log"
_IMPORTED = (
    "benchmarks.wide.features",
    "trainables.training.loop",
    "datasets",
    "mlflow",
    "transformers.trainer",
)


def _clear() -> None:
    for folder in (_OUT.parent, SCRATCH / "cache" / "data", *SCRATCH.glob("cache/reference-*")):
        shutil.rmtree(folder, ignore_errors=True)
    _OUT.parent.mkdir(parents=True)


def _in_process(*arguments: object) -> dict:
    _clear()
    return Process(list(arguments), _LOG, {}).wait()


def _in_fork(call: Callable[[], object]) -> float:
    _clear()
    if not (pid := os.fork()):
        try:
            with _LOG.open("w") as log:
                os.dup2(log.fileno(), 1)
                os.dup2(log.fileno(), 2)
            began = time.perf_counter()
            call()
            (SCRATCH / "seconds").write_text(str(time.perf_counter() - began))
            os._exit(0)
        except Exception:
            traceback.print_exc()
        finally:
            os._exit(1)
    if os.waitpid(pid, 0)[1]:
        raise RuntimeError(_LOG.read_text()[-2000:])
    return float((SCRATCH / "seconds").read_text())


def _cell(ours: float, theirs: float | None) -> str:
    def short(number: float) -> str:
        return f"{number:.0f}" if number >= 9.95 else f"{number:#.2g}"

    return f"{short(ours)} s" if theirs is None else f"{short(ours)} s, {short(theirs / ours)}×"


def _command_rows(sized: list[Inputs], only: list[str]) -> Iterator[list[str]]:
    """The commands come first, since a process's peak memory counts that of the one that started it."""
    tables = [commands(inputs, _OUT) for inputs in sized]
    rows = {name: [f"`{name}`", one.size] for name, one in tables[0].items() if not only or name in only}
    peaks: dict[str, list[str]] = {name: [] for name in rows}
    for name, row in rows.items():
        for inputs, table in zip(sized, tables, strict=True):
            ours, way = _in_process("sweeps", *table[name].arguments), table[name].plain
            theirs = way and _in_process(plain.__name__, way, inputs.folder, _OUT)["seconds"]
            row.append(_cell(ours["seconds"], theirs))
            print(f"{name}, {inputs.scale}×: {row[-1]}", file=sys.stderr)
            peaks[name].append(f"{ours['peak_mb']:,.0f}")
    _import_libraries()
    for name, row in rows.items():
        for inputs, table in zip(sized, tables, strict=True):
            way = table[name].plain
            theirs = way and _in_fork(partial(getattr(plain, way), inputs.folder, _OUT))
            row.append(_cell(_in_fork(table[name].twin), theirs))
        yield [*row, ", ".join(peaks[name])]


def _import_libraries() -> None:
    from trainables.models.adapters import import_peft

    import_peft()
    for module in _IMPORTED:
        importlib.import_module(module)


def _feature_rows(sized: list[Inputs], only: list[str]) -> Iterator[list[str]]:
    from benchmarks.wide.features import features

    tables = [features(inputs, _OUT) for inputs in sized]
    for name, small in tables[0].items():
        if not only or name in only:
            cells = [_cell(_in_fork(table[name].ours), _in_fork(table[name].plain)) for table in tables]
            yield [f"`{name}`", small.size, *cells]


def _print(headings: list[str], rows: Iterator[list[str]]) -> None:
    print(f"| {' | '.join(headings)} |\n{'|---' * len(headings)}|")
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)
    print()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.wide", description=__doc__)
    parser.add_argument(
        "data", type=Path, help="the folder that holds banking77/, gretel_sql/ and preferences/"
    )
    parser.add_argument("only", nargs="*", help="the cases to run, by default all")
    chosen = parser.parse_args()
    os.environ |= OFFLINE | {"SWEEPWRIGHT_CACHE": str(SCRATCH / "cache")}
    sized = [Inputs(chosen.data.absolute(), SCRATCH, scale) for scale in SCALES]
    print("Making the inputs", file=sys.stderr)
    for inputs in sized:
        _in_fork(inputs.make)
    headings = [
        "command",
        "small input",
        "small",
        "large",
        "small, in Python",
        "large, in Python",
        "peak MiB",
    ]
    _print(headings, _command_rows(sized, chosen.only))
    _print(["feature", "small input", "small", "large"], _feature_rows(sized, chosen.only))


if __name__ == "__main__":
    main()
