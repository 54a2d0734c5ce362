import json
import shutil

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

import sweeps
from sweeps.config.sweep_file import read_sweep
from sweeps.folder.changes import changes
from sweeps.folder.storage import Storage
from sweeps.preflight import retain
from sweeps.preflight.preparation import prepare
from sweeps.verdict.conclude import conclude
from tests.sweeps.verdict.synthetic import add_arm
from tests.sweeps.verdict.synthetic import sweep as made_up
from tests.tiny import save_tiny_model
from tests.tiny_sweep import tiny_sweep
from trainables.data.finetune.store import Dataset
from trainables.data.retain import SPLIT
from trainables.data.retain.own_answers import ANSWER_TOKENS, general_prompts
from trainables.errors import InputError
from trainables.training.trial_files import read_scores

LINES = ["The owl hunts at night.", "Rivers run to the sea, and the sea is never full.", "Two and two."]


def retaining(model, source, **data):
    sweep = tiny_sweep(model)
    sweep["data"] |= {"retain": str(source), **data}
    return sweep


def written(path, text):
    path.write_text(text, encoding="utf-8")
    return path


def manifest_of(sweep):
    return prepare(read_sweep(sweep)).manifest


def rows_of(manifest):
    return Dataset(next(iter(manifest.data.retain_dirs.values())))


@torch.no_grad()
def plain_losses(model, tokenizer):
    """Each line's summed loss, and its count of predicted tokens."""
    rows = [torch.tensor([[*tokenizer(line)["input_ids"], tokenizer.eos_token_id]]) for line in LINES]
    counts = [ids.shape[1] - 1 for ids in rows]
    return [
        model.eval()(ids, labels=ids).loss.item() * n for ids, n in zip(rows, counts, strict=True)
    ], counts


def test_retain_loss_is_that_of_a_plain_forward_pass_before_and_after(tiny_model, tmp_path):
    source, out = tiny_model("llama"), tmp_path / "run"
    sweep = retaining(source, written(tmp_path / "general.txt", "\n".join(LINES)), test=0.04)
    results = sweeps.train(
        sweep, {"search.objective": "retain_loss", "train.eval_every": 3}, out=out, quiet=True
    )
    (trial,) = results.trials
    base = AutoModelForCausalLM.from_pretrained(source.path)
    before, counts = plain_losses(base, source.tokenizer())
    after, _ = plain_losses(PeftModel.from_pretrained(base, out / trial.model_dir), source.tokenizer())
    assert abs(sum(after) / sum(before) - 1) > 1e-3
    assert results.untrained[source.name]["retain_loss"] == pytest.approx(sum(before) / sum(counts), rel=1e-5)
    assert trial.metrics["retain_loss"] == pytest.approx(sum(after) / sum(counts), rel=1e-5)
    for split in ("eval", "test"):
        rows = read_scores(out / trial.folder, split).rows["retain_loss"]
        assert (rows.totals, rows.weights) == (pytest.approx(after, rel=1e-5), counts)
    sweep["train"], sweep["arms"] = (
        {"max_length": 256, "precision": "fp32"},
        {"one": {"method": "prompt", "shots": 1}},
    )
    (prompted,) = sweeps.train(sweep, out=tmp_path / "prompted", quiet=True).trials
    assert prompted.metrics["retain_loss"] == pytest.approx(sum(before) / sum(counts), rel=1e-5)
    again = sweeps.train(out, trial=trial.id, out=tmp_path / "again", quiet=True)
    assert again.trials[0].metrics["retain_loss"] == pytest.approx(trial.metrics["retain_loss"])


def test_auto_is_the_models_own_greedy_answers_and_a_resume_keeps_them(tiny_model, tmp_path, monkeypatch):
    source, out = tiny_model("llama"), tmp_path / "run"
    monkeypatch.setenv("SWEEPWRIGHT_CACHE", str(tmp_path / "cache"))
    sweep = retaining(source, "auto", test=0.04)
    results = sweeps.train(sweep, out=out, quiet=True)
    stored = Storage(out).manifest()
    examples = Dataset(out / stored.data.retain_dirs[source.name]).scoring(SPLIT, 128)
    model, tokenizer = AutoModelForCausalLM.from_pretrained(source.path), source.tokenizer()
    losses = []
    for question, example in zip(general_prompts(), examples, strict=True):
        ids, answer = torch.tensor(example.ids), torch.tensor(example.supervised)
        assert tokenizer.decode(ids[~answer]) == f"Question: {question}\nAnswer:"
        assert answer.sum() == ANSWER_TOKENS or ids[-1] == tokenizer.eos_token_id
        with torch.no_grad():
            surprise = -model(ids[None]).logits[0, :-1][answer[1:]].log_softmax(-1)
        losses += surprise.gather(1, ids[answer][:, None])[:, 0].tolist()
        assert losses[-len(surprise) :] == pytest.approx(surprise.min(-1).values.tolist(), abs=1e-4)
    assert results.untrained[source.name]["retain_loss"] == pytest.approx(sum(losses) / len(losses), rel=1e-5)

    shutil.rmtree(tmp_path / "cache")
    monkeypatch.setattr(
        retain, "write_own_answers", lambda *_: pytest.fail("the answers were asked for again")
    )
    resumed = prepare(read_sweep(sweep), stored, resumed_in=Storage(out)).manifest
    assert resumed.data.retain_fingerprints == stored.data.retain_fingerprints


@pytest.mark.parametrize(
    ("name", "content", "scored"),
    [
        ("a.csv", "id,Content\n7,Owls hunt.\n", "wls hunt."),
        ("a.csv", "text,category\nHello,refund\n", " refund"),  # the sweep's own templates
        ("a.jsonl", json.dumps({"prompt": "Who hunts?", "completion": " Owls."}), " Owls."),
        (
            "a.jsonl",
            json.dumps(
                {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yo"}]}
            ),
            " Yo",
        ),
    ],
)
def test_rows_are_read_by_their_own_shape(tiny_model, tmp_path, name, content, scored):
    source = tiny_model("llama")
    (example,) = rows_of(manifest_of(retaining(source, written(tmp_path / name, content)))).scoring(
        SPLIT, 128
    )
    assert source.tokenizer().decode(example.ids[example.supervised], skip_special_tokens=True) == scored


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", " \n\n", "holds no text"),
        ("a.jsonl", '{"text": ""}\n{"text": " "}\n', "has no usable rows"),
        ("a.csv", "id,price\n1,2\n", "has no text here.*id, price"),
    ],
)
def test_a_file_with_no_text_is_refused(tiny_model, tmp_path, name, content, message):
    with pytest.raises(InputError, match=f"data.retain.*{message}"):
        manifest_of(retaining(tiny_model("llama"), written(tmp_path / name, content)))


def test_the_objective_needs_rows_and_models_that_compare(tiny_model, tmp_path):
    with pytest.raises(InputError, match=r"retain_loss needs data\.retain"):
        read_sweep(tiny_sweep(tiny_model("llama")), {"search.objective": "retain_loss"})
    sweep = retaining(tiny_model("llama"), "auto") | {"search": {"objective": ["eval_loss", "retain_loss"]}}
    sweep["arms"]["other"] = {"model": save_tiny_model(tmp_path, "llama", num_hidden_layers=1).name}
    with pytest.raises(InputError, match="each scored on their own answers"):
        manifest_of(sweep)


@pytest.mark.parametrize(("texts", "winner"), [("aa", "small"), ("ab", None)])
def test_no_model_wins_on_a_text_of_its_own(tiny_model, tmp_path, texts, winner):
    results, stored = made_up(), manifest_of(tiny_sweep(tiny_model("llama")))
    for arm, loss in (("small", 1.0), ("large", 2.0)):
        for trial in add_arm(results, arm, [0.5, 0.51, 0.49], retain_loss=loss):
            trial.settings["model"] = arm
    fingerprints = dict(zip(results.arms, texts, strict=True))
    stored.having(data=stored.data.having(retain_fingerprints=fingerprints)).save(tmp_path)
    assert conclude(results, tmp_path, 0.01).verdict.metrics["retain_loss"].winner == winner


def test_retain_rows_leave_the_data_alone_and_may_move_but_not_change(tiny_model, tmp_path):
    source, many = tiny_model("llama"), "\n".join(f"line {number}" for number in range(600))
    without = manifest_of(tiny_sweep(source))
    first = prepare(read_sweep(retaining(source, written(tmp_path / "a.txt", many))))
    moved = manifest_of(retaining(source, written(tmp_path / "b.txt", many)))
    edited = manifest_of(retaining(source, written(tmp_path / "c.txt", many.upper())))
    assert len(rows_of(moved).index(SPLIT)) == 500
    assert any("500 of the 600 retain rows" in note for note in first.notes)
    assert (moved.data.dirs, moved.data.fingerprint) == (without.data.dirs, without.data.fingerprint)
    assert changes(first.manifest, moved) == []
    assert changes(first.manifest, edited) == ["the rows of data.retain have changed"]
    assert changes(without, moved) == ["data.retain was not set"]
