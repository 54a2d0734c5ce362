"""Running the real command, and watching its processes."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import yaml

from tests.forked import Forked
from tests.jobs import TEMPLATES, write_intents

ROOT = Path(__file__).parent.parent


def write_sweep(folder, source, **sections):
    content = {
        "name": "tiny",
        "model": str(source.path),
        "data": {"train": write_intents(folder / "intents.csv").name, "eval": 0.2, "test": None, **TEMPLATES},
        "train": {"steps": 12, "batch_size": 4, "max_length": 64, "precision": "fp32"},
        "arms": {"lora": {"lr": 3e-3, "rank": 4}},
        "search": {"seeds": 0},
    }
    (folder / "sweep.yaml").write_text(yaml.safe_dump(content | sections, sort_keys=False))
    return folder / "sweep.yaml"


def _heed_signals():
    """The tests may run as a background job, which ignores SIGINT, or under nohup, which ignores SIGHUP."""
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)


def start(*arguments, cwd, env=None):
    """With `env`, even an empty one, in a new Python as from a shell. Without, it starts sooner."""
    if env is None:
        return Forked(list(map(str, arguments)), cwd, dict(os.environ))
    return subprocess.Popen(
        [sys.executable, "-m", "sweeps", *map(str, arguments)],
        cwd=cwd,
        env=os.environ | {"PYTHONPATH": str(ROOT)} | env,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=_heed_signals,
    )


def sweepwright(*arguments, cwd, status=0, env=None):
    process = start(*arguments, cwd=cwd, env=env)
    output, errors = process.communicate(timeout=600)
    assert process.returncode == status, output + errors
    return output, errors


def results_in(folder):
    def refuse(constant):
        raise ValueError(f"{constant} is not JSON")

    path = folder / "results.json"
    return json.loads(path.read_text(), parse_constant=refuse) if path.exists() else {"trials": []}


def curve(folder, trial_id, name="loss"):
    points = map(json.loads, (folder / "trials" / trial_id / "curves.jsonl").read_text().splitlines())
    return [(point["step"], point["metrics"][name]) for point in points if name in point["metrics"]]


def wait_until(condition, process=None, seconds=300):
    deadline = time.monotonic() + seconds
    while True:
        asked_at = time.monotonic()
        if found := condition():
            return found
        assert process is None or process.poll() is None, process.communicate()
        assert time.monotonic() < deadline, "timed out"
        time.sleep(
            0.05 + min(10 * (time.monotonic() - asked_at), 0.5)
        )  # a costly question must not take the CPU


def family(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(process.pid).children(recursive=True)
    return []


def alive(processes):
    def runs(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    return [process for process in processes if runs(process)]


def watch(process):
    """Wait for the end. Returns its output, its descendants, and every address that they had open."""
    seen, addresses = set(), set()
    while True:
        for member in family(process):
            seen.add(member)
            with contextlib.suppress(psutil.Error):
                for socket in member.net_connections("inet"):
                    addresses.add((socket.raddr or socket.laddr).ip.removeprefix("::ffff:"))
        with contextlib.suppress(subprocess.TimeoutExpired):
            output, errors = process.communicate(timeout=1)
            assert process.returncode == 0, output + errors
            return output + errors, seen, addresses


def tune_table(folder):
    """Each trial's status, settings and metrics as Ray Tune reads them from the folder."""
    from ray.tune import ExperimentAnalysis

    analysis, table = ExperimentAnalysis(folder.absolute()), {}
    ours = {"trial_id", "arm", "stage", "status", "steps", "training_iteration", "done", "logdir"}
    for row in analysis.dataframe().to_dict("records"):
        metrics = {k: v for k, v in row.items() if k not in ours and "config/" not in k and v == v}
        assert metrics.items() <= analysis.results[row["trial_id"]].items()
        table[row["trial_id"]] = (row["status"], analysis.get_all_configs()[row["trial_id"]], metrics)
    return table


def our_table(folder):
    return {t["id"]: (t["status"], t["settings"], t["metrics"]) for t in results_in(folder)["trials"]}
