"""Two sweeps in one real Jupyter kernel: one that is interrupted, and then the example notebook's."""

import json

import nbformat
import pytest
from jupyter_client.manager import start_new_kernel

from sweeps.tracking.store import client_for
from tests.commands import ROOT, results_in, wait_until
from tests.tiny_sweep import tiny_sweep

FIRST = """
import datasets, mlflow, sweeps
sweep["data"]["train"] = datasets.Dataset.from_csv(sweep["data"]["train"])
mlflow.set_tracking_uri("sqlite:///team.db")
first = sweeps.run(sweep, out="first")
"""


class Kernel:
    def __init__(self, folder):
        self.manager, self.client = start_new_kernel(cwd=str(folder), startup_timeout=300)

    def outputs(self, request):
        """By kind: `text` for what was printed, `error`, and each type in which the value is shown."""
        found = {"text": ""}
        while True:
            message = self.client.get_iopub_msg(timeout=600)
            if message["parent_header"].get("msg_id") != request:
                continue
            content = message["content"]
            if content.get("execution_state") == "idle":
                return found
            found["text"] += content.get("text", "")
            found |= content.get("data", {})
            if message["msg_type"] == "error":
                found["error"] = f"{content['ename']}: {content['evalue']}"

    def run(self, code):
        return self.outputs(self.client.execute(code))


@pytest.fixture
def kernel(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "of the team")
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    started = Kernel(tmp_path)
    yield started
    started.client.stop_channels()
    started.manager.shutdown_kernel(now=True)


def test_an_interrupted_sweep_and_then_the_example(kernel, tiny_model, tmp_path):
    model = tiny_model("llama")
    request = kernel.client.execute(f"sweep = {tiny_sweep(model, steps=100_000)!r}{FIRST}")
    wait_until(lambda: any(trial["steps"] for trial in results_in(tmp_path / "first")["trials"]))
    kernel.manager.interrupt_kernel()
    shown = kernel.outputs(request)
    assert "error" not in shown
    assert "Stopped." in shown["text"]
    assert "SweepError: The sweep tiny is stopped" in kernel.run("first.raise_for_status()")["error"]
    begun = [trial["id"] for trial in results_in(tmp_path / "first")["trials"]]
    for store, experiment in (("team.db", "of the team"), ("first/mlflow.db", "tiny")):
        client = client_for(f"sqlite:///{tmp_path / store}")
        runs = client.search_runs([client.get_experiment_by_name(experiment).experiment_id])
        assert sorted(run.info.run_name for run in runs) == ["one", *begun, "tiny"]
    assert client.get_run(results_in(tmp_path / "first")["mlflow_run_id"]).info.run_name == "tiny"

    kernel.run("mlflow.set_tracking_uri('sqlite:///first/mlflow.db')")
    small = f"MODEL = {str(model.path)!r}; TRAIN['steps'] = 2; SEARCH |= dict(trials=1, seeds=1)"
    cells = nbformat.read(ROOT / "examples/notebook.ipynb", 4).cells
    for cell in (c for c in cells if c.cell_type == "code" and "install" not in c.metadata.get("tags", ())):
        shown = kernel.run(cell.source + f"\n{small}" * ("parameters" in cell.metadata.get("tags", ())))
        assert "error" not in shown, shown
        if "sweeps.run" in cell.source:
            verdict = shown
    assert "\x1b" not in verdict["text"]
    assert "not mirrored" in verdict["text"]
    assert client.get_experiment_by_name("of the team") is None
    assert "<td>qlora" in verdict["text/html"]
    assert verdict["text/plain"] in verdict["text"]  # the headline

    stored = json.loads((tmp_path / "runs/requests/trials/lora-01/scores-eval.json").read_text())
    missed = [r["reference"].strip() == "refund" != r["prediction"].strip() for r in stored["predictions"]]
    assert any(missed)
    assert [row["scores"]["refund_missed"] for row in stored["predictions"]] == missed
