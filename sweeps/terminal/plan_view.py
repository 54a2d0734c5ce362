"""A plan as a table, with a column for each part of the memory."""

from typing import Any

from sweeps.resources.placement import Placement
from sweeps.terminal.console import Terminal, table
from sweeps.wording import duration, memory, money
from trainables.estimates.footprint import Footprint
from trainables.settings import flat

_PARTS = {
    "training": "training the trials",
    "test_losses": "losses on test rows",
    "generating": "generating answers",
    "loading": "starting and loading",
    "final_run": "the final run",
}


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
    for drawn in tables if arms else ():
        terminal.line()
        terminal.console.print(drawn)
    terminal.line()
    if not arms:
        terminal.line("Nothing is trained. The time to score the references is not predicted.")
    elif plan["expected"]:
        _show_cost(terminal, plan["expected"], plan["most"])
    if rows := plan["rows"]:
        terminal.line(_on_rows(rows, plan["final_run"]))
    for note in plan["notes"]:
        terminal.note(note)


def _show_cost(terminal: Terminal, expected: dict[str, Any], most: dict[str, Any]) -> None:
    rows = [
        [title, duration(expected["parts"][part]), duration(most["parts"][part])]
        for part, title in _PARTS.items()
        if most["parts"][part]
    ]
    terminal.console.print(table(["time for", "expected", "at most"], rows))
    terminal.line()
    limit = f", and at most {_cost(most)}" if most != expected else ""
    terminal.line(f"About {_cost(expected)} in all{limit}, give or take a factor of two.", "bold")


def _cost(cost: dict[str, Any]) -> str:
    spent = [f"{cost['gpu_hours']:,.2f} GPU hours"] if cost["gpu_hours"] else []
    spent += [] if cost["price"] is None else [f"costing {money(cost['price'])}"]
    return duration(cost["seconds"]) + (f" ({', '.join(spent)})" if spent else "")


def _on_rows(rows: dict[str, int], final: dict[str, Any] | None) -> str:
    seen = f"A trial sees {rows['in_a_trial']:,} of the {rows['train']:,} training examples"
    if final:
        return f"{seen}. The final run sees them all, in {final['steps']:,} steps."
    if rows["left_out"]:
        return f"{seen}, so {rows['left_out']:,} are left out. search.final_run=true ends by training on all."
    return f"A trial sees all {rows['train']:,} training examples."


def _trials(arm: dict[str, Any]) -> str:
    """Return the search trials and the seeds, each as "4 to 8" if fewer are expected than are allowed."""

    def spread(key: str) -> str:
        expected = int(arm[f"expected_{key}"])
        return f"{expected} to {arm[key]}" if expected < arm[key] else str(arm[key])

    confirm = f" + {spread('confirm_trials')}" if arm["confirm_trials"] else ""
    return f"{spread('trials')}{confirm}" if arm["fits"] else "does not fit"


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
