"""Serving a logged model in a new process, as someone would who was handed it."""

import json
import os
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import mlflow
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.commands import ROOT


def stored_answers(trial_folder):
    rows = json.loads((trial_folder / "scores-eval.json").read_text())["predictions"]
    assert all(row["prediction"] for row in rows)
    return [row["prompt"] for row in rows], [row["prediction"] for row in rows]


def in_new_python(statements, expression):
    program = f"{statements}\nimport json; print(json.dumps({expression}))"
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run(
        [sys.executable, "-P", "-c", program], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def installed_by(requirements):
    """The distributions that pip would install for these."""
    seen, waiting = set(), [Requirement(line) for line in requirements]
    while waiting:
        wanted = waiting.pop()
        for extra in ["", *wanted.extras]:
            if (key := (canonicalize_name(wanted.name), extra)) not in seen:
                seen.add(key)
                needs = map(Requirement, metadata.requires(wanted.name) or [])
                waiting += [
                    need for need in needs if not need.marker or need.marker.evaluate({"extra": extra})
                ]
    return {name for name, _ in seen}


def answers_without_sweepwright(location, prompts):
    """Nothing can be imported but what the model's requirements.txt would install."""
    folder = Path(mlflow.artifacts.download_artifacts(location))
    installed = installed_by((folder / "requirements.txt").read_text().split())
    absent = [
        module
        for module, owners in metadata.packages_distributions().items()
        if not installed & set(map(canonicalize_name, owners))
    ]
    assert {"ray", "optuna", "datasets"} <= set(absent)
    statements = f"""
import importlib.util, os, sys
sys.path = [entry for entry in sys.path if not os.path.isdir(entry + "/trainables")]
assert not any(map(importlib.util.find_spec, ["sweeps", "trainables", "search_spaces"]))
sys.modules |= dict.fromkeys(set({absent!r}) - set(sys.modules) - {{"trainables"}})
import mlflow
"""
    return in_new_python(statements, f"mlflow.pyfunc.load_model({str(folder)!r}).predict({prompts!r})")
