"""Run Sweepwright and its peers in turn, and print a table of how they compare. Linux only.

Each measurement is appended to runs/bench/measurements.jsonl as it ends, and is not taken again unless
--again is given. So the same command resumes, and after a change to the code that folder must go.
"""

import argparse
import shutil
import sys
import time
import traceback
from pathlib import Path

from benchmarks.side_by_side import sizes
from benchmarks.side_by_side.log import Log
from benchmarks.side_by_side.measures import Measures
from benchmarks.side_by_side.processes import ROOT
from benchmarks.side_by_side.table import table
from benchmarks.side_by_side.tools import Tools
from benchmarks.side_by_side.workloads import Workloads

# The most important first. `product` is unquantized; nf4 and figquant are the product too.
TOOLS = {
    "alpaca": ("product", "expert", "nf4", "figquant"),
    "instructions": ("product", "expert"),
    "twelve": ("product", "expert", "stock"),
    "pairs": ("product", "expert"),
    "replay": ("product", "expert", "hyperband"),
    "pruning": ("product",),
    "live": ("product",),
    "warm": ("product",),
    "level": ("product",),
    "long_rows": ("product", "expert"),
    "pair_memory": ("product", "expert"),
    "large_llama": ("product", "nf4", "figquant"),
}
ONE_ROUND = ("pruning", "live", "warm", "level")  # but for the live check, these repeat within their run
UNTIMED = ("pruning", "long_rows", "pair_memory", "large_llama")


def options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="make bench", description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds the data sets")
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--only", nargs="+", choices=TOOLS, default=list(TOOLS), help="run these measures")
    for flag, names, text in (
        ("--untimed", UNTIMED, "run what a busy machine does not disturb: memory and pruning"),
        ("--table", (), "run nothing, and print the table from what is measured"),
    ):
        which.add_argument(flag, dest="only", action="store_const", const=names, help=text)
    parser.add_argument("--tools", nargs="+", choices=sorted({*sum(TOOLS.values(), ())}), help="run these")
    parser.add_argument("--again", action="store_true", help="repeat what is measured already")
    parser.add_argument("--rounds", type=int, help="by default three")
    size = parser.add_mutually_exclusive_group()
    for flag, chosen, text in (
        ("--quick", sizes.QUICK, "tiny workloads, which only show that every part runs"),
        ("--long", sizes.LONG, "trials of 36 steps and 128 eval rows, and DPO trials of 8 steps"),
    ):
        size.add_argument(flag, dest="sizes", action="store_const", const=chosen, help=text)
    parser.set_defaults(sizes=sizes.USUAL)
    found = parser.parse_args()
    for name in ("alpaca", "banking77", "gretel_sql", "preferences"):
        if not (found.data / name).is_dir():
            parser.error(f"{found.data} has no folder {name}.")
    return found


def schedule(chosen: argparse.Namespace) -> list[tuple[str, str, int]]:
    """Round by round, so that a run that is cut short has every measure."""
    return [
        (measure, tool, round_)
        for round_ in range(1, (chosen.rounds or chosen.sizes.rounds) + 1)
        for measure, tools in TOOLS.items()
        if measure in chosen.only and (round_ == 1 or measure not in ONE_ROUND)
        for tool in tools
        if not chosen.tools or tool in chosen.tools
    ]


def main() -> None:
    chosen = options()
    folder = ROOT / "runs" / chosen.sizes.name
    scratch, log = folder / "scratch", Log(folder / "measurements.jsonl")
    scratch.mkdir(parents=True, exist_ok=True)
    measures = Measures(Workloads(chosen.data.absolute(), scratch, chosen.sizes), Tools(scratch), log)
    if chosen.only:
        print("Preparing the data and the peers' plans", file=sys.stderr)
        measures.prepare()
    failed = []
    for measure, tool, round_ in schedule(chosen):
        if log.get(measure, tool, round_) and not chosen.again:
            continue
        out, started = scratch / f"{measure}-{tool}-{round_}", time.monotonic()
        shutil.rmtree(out, ignore_errors=True)
        out.mkdir()
        print(f"Round {round_}, {measure}, {tool}: ", end="", file=sys.stderr, flush=True)
        try:
            log.add(measure, tool, round_, getattr(measures, measure)(tool, out, round_))
        except Exception:  # the other measures are still worth having; this one's folder stays
            traceback.print_exc()
            failed.append(out.name)
        else:
            shutil.rmtree(out)
            print(f"{time.monotonic() - started:.0f} s", file=sys.stderr)
    text = table(log, chosen.sizes)
    (folder / "table.md").write_text(text + "\n")
    print(text)
    if failed:
        sys.exit(f"Failed, with their output in {scratch}: {', '.join(failed)}")


if __name__ == "__main__":
    main()
