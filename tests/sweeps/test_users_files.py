"""No command removes or overwrites a file that it did not write, and no unused field leaves the folder."""

import json
import random
import shutil
from pathlib import Path

import pytest

import sweeps
from sweeps.commands import export as exporting
from sweeps.folder.opening import remove_leftovers
from sweeps.folder.storage import Storage, open_storage
from tests.jobs import TEMPLATES
from tests.sweeps.played import opened, play
from tests.tiny_sweep import tiny_sweep

NAMES = [
    *("notes.txt", "model.gguf", "mine.safetensors", "step-final.pt", ".draft.partial", "ui.log"),
    *("models/base/config.json", "export/README.md", "old/curves.jsonl", ".written"),
]


class Scattered(dict):
    """A user's files, by path, with what they hold."""

    def add(self, path):
        if not path.exists() and not any(parent.is_file() for parent in path.parents):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text := f"mine: {len(self)}")
            self[path] = text

    def scatter(self, root, chance):
        folders = [
            root,
            *(path for path in root.rglob("*") if path.is_dir() and "mlartifacts" not in path.parts),
        ]
        for folder in folders:
            if not {"old", "export", "base", "tokenizer"} & {*folder.relative_to(root).parts}:
                self.add(folder / chance.choice(NAMES))

    def check(self):
        assert {path: path.read_text() if path.exists() else None for path in self} == self


@pytest.mark.parametrize("seed", range(2))
def test_files_scattered_around_every_command_stay(tiny_model, tmp_path, monkeypatch, seed):
    chance, mine, root = random.Random(seed), Scattered(), tmp_path / "project"
    base = shutil.copytree(tiny_model().path, root / "models" / "gpt2")
    monkeypatch.chdir(root)
    sweep = tiny_sweep(tiny_model(), lr={"grid": [1e-4, 1e-2, 3e-2]}, checkpoint_every=2, rank=2)
    sweep |= {
        "model": "models/gpt2",
        "metrics": ["accuracy"],
        "search": {"seeds": 0, "objective": "eval_loss"},
    }

    def begin(*overrides):
        opened(Path(), sweep, overrides)

    def replace_our_tables():
        for name in ("report.html", "trials.csv", "predictions.csv"):
            (root / name).unlink()
            mine.add(root / name)

    one = {"train.lr": 0.01}
    for command in (
        lambda: begin("train.max_length=100"),
        begin,
        lambda: play(opened(Path(), sweep)[0], after_each=lambda: mine.scatter(root, chance)),
        lambda: remove_leftovers(sweeps.load_results("."), Storage(Path())),
        lambda: sweeps.write_report("."),
        replace_our_tables,
        lambda: sweeps.write_report("."),
        lambda: sweeps.sync("."),
        lambda: sweeps.export(".", "shipped"),
        lambda: sweeps.train(sweep, one, out="single", quiet=True),
        lambda: sweeps.train(sweep, one | {"train.steps": 10}, out="single", resume=True, quiet=True),
        lambda: sweeps.finish(".", out="final", quiet=True),
        lambda: sweeps.finish(".", out="final", quiet=True),
    ):
        command()
        mine.check()
        mine.scatter(root, chance)
    assert (base / "model.safetensors").exists()
    assert (root / "report.sweepwright.html").exists()
    # What is ours goes all the same, and nothing of theirs is shipped.
    assert (
        len([*root.glob("trials/*/model/adapter_model.safetensors")])
        == len([*root.glob("tokens/*/data.json")])
        == 1
    )
    assert not [*root.glob("trials/*/checkpoints/step-0*")]
    assert all(path in mine for path in root.glob("shipped/**/*") if path.name in NAMES)


def test_a_copy_of_a_trials_model_is_the_users(tiny_model, tmp_path):
    (trial,) = sweeps.train(tiny_sweep(tiny_model()), out=tmp_path, quiet=True).trials
    copy = shutil.copytree(tmp_path / trial.model_dir, tmp_path / trial.folder / "kept")
    files = sorted(copy.iterdir())
    open_storage(tmp_path).remove(trial.folder)
    assert (sorted(copy.iterdir()), [*(tmp_path / trial.folder).iterdir()]) == (files, [copy])


@pytest.fixture(scope="module")
def with_secrets(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("secrets")
    rows = [
        {"text": f"order {n}", "label": "ab"[n % 2], "card_no": f"4111-1111-{n}", "ticket": f"TICKET-{n}"}
        for n in range(30)
    ]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    sweep = tiny_sweep(tiny_model("llama")) | {"metrics": ["accuracy"]}
    sweep["data"] = {"train": str(folder / "rows.jsonl"), "show": "Ticket", **TEMPLATES}
    sweeps.train(sweep, out=folder / "run", quiet=True)
    return sweep, folder / "run"


def holding(text, folder):
    return {path.name for path in folder.rglob("*") if path.is_file() and text.encode() in path.read_bytes()}


def test_only_the_fields_that_are_used_or_shown_leave_the_folder(with_secrets, tmp_path):
    sweep, run = with_secrets
    sweeps.write_report(run)
    sweeps.sync(run, f"sqlite:///{tmp_path}/team.db")
    assert holding("4111-1111-", run) == {"predictions.csv", "eval.questions"}
    assert (holding("4111-1111-", tmp_path), holding("TICKET-", tmp_path)) == (
        set(),
        {"report.html", "predictions.json"},
    )
    with pytest.raises(sweeps.InputError, match=r'data\.show: the rows have no field "tiket"'):
        sweeps.plan(sweep, ["data.show=tiket"])


def test_an_earlier_releases_report_is_written_again_before_it_is_sent(with_secrets, tmp_path):
    run = shutil.copytree(with_secrets[1], tmp_path / "run", ignore=shutil.ignore_patterns("ml*"))
    (run / "report.html").write_text("<!doctype html><title>tiny · Sweepwright</title>4111-1111-1")
    sweeps.sync(run, f"sqlite:///{tmp_path}/team.db")
    assert holding("4111-1111-", tmp_path / "mlartifacts") == set()


@pytest.mark.parametrize("format", ["merged", "adapter", "ollama", "axolotl", "llamafactory", "trl"])
def test_an_export_holds_no_path_and_no_unused_field(with_secrets, tmp_path, tmp_path_factory, format):
    sweeps.export(with_secrets[1], tmp_path / "out", format=format)
    for text in ("4111-1111-", str(tmp_path_factory.getbasetemp()), str(Path(sweeps.__file__).parent)):
        assert holding(text, tmp_path / "out") == set()


@pytest.mark.parametrize(
    ("to", "theirs", "path"),
    [("m", "m/notes", "m"), ("m", "m/README.md", "m-2"), ("m.gguf", "m.gguf", "m-2.gguf")],
)
def test_what_appears_during_an_export_stays(with_secrets, tmp_path, monkeypatch, to, theirs, path):
    mine, card = Scattered(), exporting.model_card
    monkeypatch.setattr(exporting, "model_card", lambda *given: mine.add(tmp_path / theirs) or card(*given))
    exported = sweeps.export(with_secrets[1], tmp_path / to, format="gguf")
    mine.check()
    assert (len(mine), exported.path) == (1, tmp_path / path)
    assert (exported.path / "model.gguf" if exported.path.is_dir() else exported.path).stat().st_size > 1000
