"""Users' work in MLflow, on a store that a release wrote: notes, names, deletions, uploads and the UI."""

import html
import json
import math
import os
import shlex
import shutil
import signal
import socket
from itertools import pairwise
from statistics import fmean

import mlflow
import pytest
import requests
from click.testing import CliRunner
from mlflow.cli import cli
from mlflow.environment_variables import MLFLOW_HTTP_REQUEST_TIMEOUT
from playwright.sync_api import expect, sync_playwright

import sweeps
from sweeps.folder.manifest import load_manifest
from sweeps.folder.storage import Storage, writer_lock
from sweeps.summary.comparison import comparison
from sweeps.tracking.store import patience_for
from sweeps.tracking.team import mirroring
from sweeps.tracking.writer import Writer
from sweeps.verdict.conclude import conclude
from tests.commands import alive, family, start, sweepwright, wait_until
from tests.mlflow_server import mlflow_server
from tests.released.conftest import RELEASES

NOTE = "mlflow.note.content"
EXTENT_OF_TEXT = """cell => {
  const range = document.createRange();
  range.setStart(cell.firstChild, 0);
  range.setEnd(cell.firstChild, cell.textContent.trimEnd().length);
  return range.getBoundingClientRect().toJSON();
}"""


class Sweep:
    def __init__(self, folder):
        self.folder, self.uri = folder, f"sqlite:///{folder}/mlflow.db"
        self.results, self.client = sweeps.load_results(folder), mlflow.MlflowClient(self.uri)
        self.parent, self.experiment = self.results.mlflow_run_id, self.results.mlflow_experiment_id

    @property
    def description(self):
        return self.client.get_run(self.parent).data.tags[NOTE]

    def sync(self):
        self.results.save(self.folder)
        return sweeps.sync(self.folder)

    def conclude(self):
        self.results.verdict, _, self.results.best = conclude(self.results, self.folder, 0.01)

    def track_to(self, experiment):
        manifest = json.loads((self.folder / "sweep.json").read_text())
        manifest["sweep"]["tracking"]["experiment"] = experiment
        (self.folder / "sweep.json").write_text(json.dumps(manifest))

    def experiments(self):
        return {found.name for found in self.client.search_experiments()} - {"Default"}


@pytest.fixture
def sweep(released):
    return Sweep(released / "runs" / "finished")


@pytest.mark.parametrize(("above", "below"), [("", ""), ("Mine.\n\n", "\n- **Ask** Ann | é")])
def test_our_part_of_the_description_is_replaced_and_a_users_note_stays(sweep, above, below):
    sweep.client.set_tag(sweep.parent, NOTE, above + sweep.description + below)
    for note in ("A first caution.", "A second caution."):
        sweep.results.notes = [note]
        sweep.sync()
        text = sweep.description
        assert text.startswith(f"{above}**")
        assert text.endswith(comparison(sweep.results).notes[-1] + below)
        assert (text.count("| arm"), text.count(" caution."), note in text) == (1, 1, True)


@pytest.mark.parametrize("edit", [lambda text: text.replace("| lora", "| my lora"), lambda _: "x" * 7700])
def test_a_description_that_the_user_rewrote_stays_whole_below_a_new_verdict(sweep, edit):
    sweep.sync()
    sweep.client.set_tag(sweep.parent, NOTE, theirs := edit(sweep.description))
    sweep.results.notes = ["A new caution."]
    sweep.sync()
    text = sweep.description
    assert text.startswith("**")
    assert text.endswith(f"\n\n{theirs}")
    sweep.sync()
    assert sweep.description == text


def test_a_renamed_experiment_is_followed_until_the_sweep_asks_for_another(sweep):
    for name in ("renamed", "renamed again"):
        sweep.client.rename_experiment(sweep.experiment, name)
        assert sweep.sync() == sweep.parent
        assert sweep.experiments() == {name}
    sweep.track_to("another")
    assert sweep.sync() != sweep.parent
    assert sweep.experiments() == {"renamed again", "another"}


@pytest.mark.parametrize("remedy", ["restore", "new name"])
def test_both_remedies_for_a_deleted_experiment_work(sweep, remedy):
    sweep.client.delete_experiment(sweep.experiment)
    with pytest.raises(sweeps.InputError, match=r"was deleted.*set tracking\.experiment") as refusal:
        sweep.sync()
    writer = Writer(load_manifest(sweep.folder), Storage(sweep.folder), sweep.uri)
    writer.finish()
    assert [behind.warning for behind in writer.news()] == [str(refusal.value)]
    if remedy == "restore":
        variable, _, *arguments = shlex.split(str(refusal.value).rpartition(": ")[2])
        assert CliRunner().invoke(cli, arguments, env=dict([variable.split("=", 1)])).exit_code == 0
    else:
        sweep.track_to("anew")
    parent = sweep.client.get_run(sweep.sync())
    assert (parent.info.run_id == sweep.parent) == (remedy == "restore")
    assert len(sweep.client.search_runs([parent.info.experiment_id])) == len(sweep.results.trials) + 3


def test_the_parent_and_the_model_hold_the_scores_once_and_follow_a_new_score(sweep):
    client, best = sweep.client, sweep.results.trial(sweep.results.best)
    seeds = [trial for trial in sweep.results.trials if trial.arm == best.arm and trial.stage == "confirm"]

    def points():
        runs = client.search_runs([sweep.experiment])
        return sum(len(client.get_metric_history(r.info.run_id, k)) for r in runs for k in r.data.metrics)

    for accuracy in (0.75, 0.25, 0.75):
        best.metrics["accuracy"] = accuracy
        sweep.sync()
        (model,) = client.search_logged_models([sweep.experiment])
        latest = {point.key: point.value for point in sorted(model.metrics, key=lambda p: p.timestamp)}
        assert latest == best.metrics
        assert float(model.params["lr"]) == best.settings["lr"]
        assert client.get_run(best.mlflow_run_id).data.metrics["accuracy"] == accuracy
        parent = client.get_run(sweep.parent).data.metrics
        assert parent["accuracy"] == fmean(trial.metrics["accuracy"] for trial in seeds)
        assert parent["test_loss"] == pytest.approx(sweep.results.verdict.arms[best.arm].mean)
    assert f"/models/{model.model_id}?workflowType=machine_learning)" in sweep.description
    before = points()
    sweep.sync()
    assert points() == before


def test_no_model_is_linked_when_training_did_not_help(sweep):
    sweep.results.untrained["tests/tiny"] |= {"eval_loss": 1.0, "test_loss": 1.0}
    sweep.conclude()
    sweep.sync()
    assert html.unescape(sweep.description).startswith(f"**{comparison(sweep.results).headline}**")
    assert "/models/" not in sweep.description
    other = f"sqlite:///{sweep.folder.parent}/other.db"
    sweeps.sync(sweep.folder, other)
    assert not mlflow.MlflowClient(other).search_model_versions()


def test_only_the_upload_of_weights_waits_for_minutes(released, tmp_path, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    send, timeouts = requests.Session.send, []

    def watch(session, request, **options):
        timeouts.append((request.url, options["timeout"]))
        return send(session, request, **options)

    monkeypatch.setattr(requests.Session, "send", watch)
    with mlflow_server(tmp_path, "127.0.0.1", port, f"sqlite:///{tmp_path}/server.db"):
        sweeps.sync(released / "runs" / "chat", f"http://127.0.0.1:{port}")
    (weights,) = released.glob("runs/chat/trials/*/model/*.safetensors")
    arrived = [path.read_bytes() for path in (tmp_path / "artifacts").rglob("*.safetensors")]
    assert arrived == [weights.read_bytes()] * 2
    assert [seconds for url, seconds in timeouts if url.endswith(".safetensors")] == [300, 300]
    assert {seconds for url, seconds in timeouts if url.endswith("/log-batch")} == {20}

    os.truncate(weights, 5 * 10**9)  # a shard of a large model, which takes no room
    with patience_for(weights.parent):
        assert MLFLOW_HTTP_REQUEST_TIMEOUT.get() > 40 * 60


def arm_runs(client, experiment):
    return {run.info.run_name: run for run in client.search_runs([experiment], "tags.stage = 'verdict'")}


def test_each_arm_has_a_run_with_the_verdicts_figures_and_none_that_is_stale(sweep):
    sweep.sync()
    for name, run in arm_runs(sweep.client, sweep.experiment).items():
        arm, figures = sweep.results.verdict.arms[name], run.data.metrics
        assert [figures[f"test_loss{end}"] for end in ("", ".low", ".high")] == [arm.mean, arm.low, arm.high]
        assert (figures["behind_leader"], "mlflow.parentRunId" in run.data.tags) == (
            arm.behind_leader.mean,
            False,
        )
    sweep.results.trials = [t for t in sweep.results.trials if (t.arm, t.stage) != ("full", "confirm")]
    sweep.conclude()
    sweep.sync()
    runs = arm_runs(sweep.client, sweep.experiment)
    assert {name: math.isnan(run.data.metrics["test_loss"]) for name, run in runs.items()} == {
        "lora": False,
        "full": True,
    }


def test_a_users_note_stays_through_a_new_verdict_of_the_real_command(sweep):
    sweep.client.set_tag(sweep.parent, NOTE, f"{sweep.description}\n\nAsk Ann.")
    sweepwright("run", "finished.yaml", "search.require.eval_loss=<9", cwd=sweep.folder.parent.parent)
    headline = comparison(sweeps.load_results(sweep.folder)).headline
    assert headline != comparison(sweep.results).headline
    assert html.unescape(sweep.description).startswith(f"**{headline}**")
    assert (sweep.description.endswith("\n\nAsk Ann."), sweep.description.count("| arm")) == (True, 1)


def is_taken(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture
def ui():
    """`ui(folder)` gives the command's process, its link and its port."""
    started = []

    def serve(folder):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        started.append(server := start("ui", folder, "--port", port, cwd=folder, env={}))
        return server, server.stdout.readline().strip(), port

    yield serve
    for server in started:
        server.send_signal(signal.SIGTERM)
        server.communicate(timeout=60)


only_once = pytest.mark.parametrize("released", RELEASES[-1:], indirect=True, ids=["newest"])


@only_once
def test_the_ui_serves_a_running_sweep_and_ends_with_its_terminal(sweep, ui, monkeypatch):
    sweep.sync()
    before = (sweep.folder / "results.json").read_bytes()
    with Storage(sweep.folder).claimed(), writer_lock(sweep.folder):  # as a running sweep holds them
        server, link, port = ui(sweep.folder)
        assert f"/experiments/{sweep.experiment}/runs" in link
        sweep.client.set_tag(sweep.parent, "written", "since")
        assert (
            mlflow.MlflowClient(f"http://127.0.0.1:{port}").get_run(sweep.parent).data.tags["written"]
            == "since"
        )
    assert (sweep.folder / "results.json").read_bytes() == before
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{port}")
    assert "a sweep's own store" in mirroring(load_manifest(sweep.folder), None, Storage(sweep.folder)).note
    processes = family(server)
    server.send_signal(signal.SIGHUP)
    wait_until(lambda: not is_taken(port) and not alive(processes), seconds=60)


@only_once
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_a_rebuilt_store_shows_the_verdict_in_a_browser_with_or_without_its_view(released, ui):
    folder = released / "runs" / "finished"
    (folder / "mlflow.db").unlink()
    shutil.rmtree(folder / "mlartifacts")
    _, link, _ = ui(folder)
    sweep = Sweep(folder)
    assert (
        sweep.client.get_run(sweep.results.trials[0].mlflow_run_id).data.tags["mlflow.parentRunId"]
        == sweep.parent
    )
    (described,) = folder.rglob("MLmodel")
    weights = sum(
        file.stat().st_size for file in (folder / sweep.results.trial(sweep.results.best).model_dir).iterdir()
    )
    assert weights < mlflow.models.Model.load(str(described)).model_size_bytes < 2 * weights

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 2200, "height": 1000})
        page.route(lambda url: "//127.0.0.1" not in url, lambda route: route.abort())
        page.set_default_timeout(90_000)

        def check_table(*, scores):
            for row, (name, arm) in enumerate(sweep.results.verdict.arms.items()):
                cells = page.locator(f".ag-row[row-index='{row}']")
                expect(cells.get_by_role("link").first).to_have_text(name, timeout=90_000)
                if scores:
                    shown = cells.locator("[col-id*='test_loss']").first.inner_text()
                    assert float(shown) == pytest.approx(arm.mean)

        page.goto(link)
        check_table(scores=True)
        page.reload()
        check_table(scores=False)
        page.locator(".ag-row").get_by_role("link", name="finished", exact=True).click()
        winner = page.get_by_role("link", name="The model of")
        expect(winner).to_be_in_viewport(ratio=1, timeout=90_000)
        assert "workflowType=machine_learning" in winner.get_attribute("href")
        page.get_by_text("Show more").click()
        shown = page.get_by_role("row").filter(has_text="rank=4").get_by_role("cell").all()
        words = [word.evaluate(EXTENT_OF_TEXT) for word in shown]
        assert len(words) > 5
        assert all(left["right"] + 6 < right["left"] for left, right in pairwise(words))
        page.go_back()
        check_table(scores=False)
