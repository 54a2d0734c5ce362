"""A plan as a table, with a column for each part of the memory."""

from typing import Any

from sweeps.resources.placement import Placement
from sweeps.terminal.console import Terminal, table
from sweeps.wording import duration, memory
from trainables.estimates.footprint import Footprint
from trainables.settings import flat


def show_plan(terminal: Terminal, plan: dict[str, Any]) -> None:
    limit = f", within {memory(plan['max_memory_mb'])} a trial" if plan["max_memory_mb"] else ""
    terminal.line(f"Plan for {plan['name']} on {Placement(**plan['placement']).describe()}{limit}", "bold")
    arms = plan["arms"].items()
    if host := [arm["host_memory_mb"] for _, arm in arms if arm["fits"] and arm["host_memory_mb"]]:
        terminal.line(
            f"precision: auto is {plan['precision']}. A worker needs about {memory(max(host))} on the host."
        )
    if all(arm["memory_mb"] for _, arm in arms):
        work = ["arm", "trials", "steps", "micro-batch", "checkpointing", "FLOPs a trial", "time a trial"]
        sizes = [
            [name, *map(memory, [arm["predicted_memory_mb"], *arm["memory_mb"].values()])]
            for name, arm in arms
        ]
        tables = [
            table(work, [[name, _trials(arm), *_work(arm)] for name, arm in arms]),
            table(["arm", "peak memory", *Footprint._fields], sizes),
        ]
    else:
        tables = [table(["arm", "trials"], [[name, _trials(arm)] for name, arm in arms])]
    if searches := [row for name, arm in arms if arm["fits"] for row in _searched(name, arm)]:
        tables.insert(1, table(["arm", "setting", "first trial", "searched"], searches))
    for drawn in tables:
        terminal.line()
        terminal.console.print(drawn)
    terminal.line()
    if plan["seconds"]:
        hours = f" ({plan['gpu_hours']:,.2f} GPU hours)" if plan["gpu_hours"] else ""
        terminal.line(
            f"About {duration(plan['seconds'])} of training in all{hours}, give or take a factor of two. "
            "Loading and generating answers come on top, and pruning saves some."
        )
    for note in plan["notes"]:
        terminal.note(note)


def _trials(arm: dict[str, Any]) -> str:
    confirm = f" + {arm['confirm_trials']}" if arm["confirm_trials"] else ""
    return f"{arm['trials']}{confirm}" if arm["fits"] else "does not fit"


def _searched(name: str, arm: dict[str, Any]) -> list[list[str]]:
    first = flat(arm["first_trial"])
    return [
        [name, setting, str(first.get(setting, "")), f"{{{kind}: [{', '.join(map(str, values))}]}}"]
        for setting, written in arm["searched"].items()
        for kind, values in written.items()
    ]


def _work(arm: dict[str, Any]) -> list[str]:
    return [
        f"{arm['steps']:,}",
        f"{tokens:,} tokens"
        if (tokens := arm["micro_batch_tokens"])
        else str(arm["micro_batch_size"] or "auto"),
        "yes" if arm["gradient_checkpointing"] else "no",
        f"{arm['flops_per_trial']:.1e}",
        duration(arm["seconds_per_trial"]),
    ]
