"""What `sweepwright status` finds, and how a terminal shows it. The fields are those of its JSON."""

from typing import Any, Literal

from pydantic import BaseModel

from sweeps.folder.results import Halt, Interval, SweepStatus
from sweeps.summary.figures import with_margin
from sweeps.terminal.console import Terminal, clock_range, table
from sweeps.wording import MISSING, listed, named_setting, number
from trainables.training.row_counter import Scoring


class ArmStatus(BaseModel):
    best: str | None  # its best trial so far
    score: float | None  # of that trial, on the eval rows
    is_stand_in: bool  # that trial is a short run or a proxy's
    settings: dict[str, Any]  # those that were searched
    verdict: Interval | None
    ended: int
    failed: int  # of those that ended


class Progress(BaseModel):
    id: str
    steps: int
    total_steps: int | None
    scoring: Scoring | None


class Status(BaseModel):
    name: str
    status: SweepStatus | Literal["killed"]
    halted_by: Halt | None = None
    headline: str
    reasons: list[str] = []
    leader: str | None = None
    choice: str | None = None
    best: str | None = None
    metric: str | None = None  # of each arm's `score`
    verdict_metric: str | None = None  # of each arm's `verdict`
    arms: dict[str, ArmStatus] = {}  # best first
    dropped_arms: list[str] = []
    running: list[Progress] = []
    interrupted: list[Progress] = []
    activity: list[str] = []  # either of those two in words, and any other work
    final_run: Literal["waiting", "begun", "ended"] | None = None
    least_seconds_left: float | None = None  # without a final run that is waiting
    most_seconds_left: float | None = None
    warnings: list[str] = []


_STATES = {
    "running": "is running",
    "finished": "has finished",
    "stopped": "is stopped",
    "killed": "was killed",
    "failed": "has failed",
}


def show_status(terminal: Terminal, found: Status) -> None:
    during = " in its final run" if found.final_run == "begun" else ""
    why = f" ({found.halted_by})" if found.halted_by and found.status != "running" else ""
    terminal.line(f"{found.name} {_STATES[found.status]}{during}{why}.", "bold")
    if found.arms:
        terminal.line()
        terminal.console.print(table(*_arm_rows(found)))
        terminal.line()
    for sentence in (found.headline, *found.reasons):
        terminal.prose(sentence)
    if found.dropped_arms:
        terminal.line(f"Dropped: {listed(found.dropped_arms)}.")
    for line in found.activity:
        terminal.line(f"{'Now' if found.status == 'running' else 'Interrupted'}: {line}", "cyan")
    for warning in found.warnings:
        terminal.line(f"Warning: {warning}", "yellow")
    if found.status in ("stopped", "killed"):
        terminal.line("The command that started it resumes it.")
    if found.status not in ("finished", "failed"):
        terminal.line(f"Time left: {_time_left(found)}.", "bold")


def _arm_rows(found: Status) -> tuple[list[str], list[list[str]]]:
    judged = [f"{found.verdict_metric} in the verdict"] if found.verdict_metric else []
    rows = [
        [
            name + (" (leads)" if name == found.leader else ""),
            f"{arm.ended}" + (f" ({arm.failed} failed)" if arm.failed else ""),
            (arm.best or MISSING) + (" (short or proxy)" if arm.is_stand_in else ""),
            " ".join(named_setting(*pair) for pair in arm.settings.items()),
            number(arm.score),
            *(with_margin(arm.verdict or Interval()) for _ in judged),
        ]
        for name, arm in found.arms.items()
    ]
    return ["arm", "trials ended", "best trial", "settings", str(found.metric), *judged], rows


def _time_left(found: Status) -> str:
    least, most = found.least_seconds_left, found.most_seconds_left
    if least is None or most is None:
        return "not known yet"
    said = clock_range(least, most) if most >= 1 else "only scoring and closing"
    return f"{said}, and then the final run" if found.final_run == "waiting" else said
