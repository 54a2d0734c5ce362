"""References, checked against plain scikit-learn on the same rows."""

import csv
import json
import math
import random
import shutil

import mlflow
import numpy as np
import pytest
import torch
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score
from sklearn.pipeline import make_pipeline, make_union
from sklearn.svm import LinearSVC
from transformers import AutoConfig, AutoModel

import sweeps
from sweeps.commands.opening import open_sweep
from sweeps.config.sweep_file import read_sweep
from sweeps.drafting.sources import read_or_draft
from sweeps.folder.results import Interval
from sweeps.folder.storage import open_storage
from sweeps.preflight.preparation import prepare
from sweeps.report.write import write_files
from sweeps.summary.comparison import comparison
from sweeps.summary.headline import headline
from sweeps.tracking.mirror import Mirror
from sweeps.tracking.store import own_store
from tests.sweeps.played import opened, play
from tests.tiny import tiny_tokenizer
from tests.tiny_sweep import tiny_sweep
from trainables.errors import InputError
from trainables.references import REFERENCES
from trainables.references.reference import Lesson, Query
from trainables.references.texts import Template
from trainables.training.trial_files import read_scores

WORDS = ["parcel", "late", "courier", "money", "back", "charge", "login", "locked", "email", "please", "my"]
LABELS = ["shipping", "refund", "account"]


def made_up(count, seed):
    """Each label has three words of its own, among noise that makes some rows ambiguous."""
    chance = random.Random(seed)
    words = ([chance.choice(WORDS[n % 3 * 3 :][:3]), *chance.choices(WORDS, k=3)] for n in range(count))
    return [(" ".join([*own, f"n{seed}x{n}"]), LABELS[n % 3]) for n, own in enumerate(words)]


ROWS = {"train": made_up(45, 1), "eval": made_up(9, 2), "test": made_up(30, 3)}
TEXTS, ANSWERS = ({split: [row[n] for row in rows] for split, rows in ROWS.items()} for n in (0, 1))


def sweep_in(folder, model, rows=ROWS, **keys):
    content = tiny_sweep(model, steps=2, max_length=256) | {"search": {"trials": 1}} | keys
    content["data"]["prompt"] = "Sort this request about a parcel, money or a login: {text}\nIntent:"
    for split, own in rows.items():
        with (folder / f"{split}.csv").open("w", newline="") as file:
            csv.writer(file).writerows([("text", "category"), *own])
        content["data"][split] = str(folder / f"{split}.csv")
    return content


def tfidf():
    return make_union(
        TfidfVectorizer(ngram_range=(1, 2), token_pattern=r"\w+", sublinear_tf=True),
        TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), sublinear_tf=True),
    )


def answers_of(folder, results, name, split="test"):
    return [
        one.prediction for one in read_scores(folder / results.references[name].folder, split).predictions
    ]


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("encoder"), tiny_tokenizer()
    torch.manual_seed(0)
    shape = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    AutoModel.from_config(AutoConfig.for_model("bert", vocab_size=len(tokenizer), **shape)).save_pretrained(
        folder
    )
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def swept(tiny_model, encoder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("swept")
    local = shutil.copytree(encoder, folder / "encoder")
    content = sweep_in(folder, tiny_model(), metrics=["accuracy", "macro_f1"], labels="auto")
    content["references"] = {"meaning": {"method": "embedding", "model": str(local)}}
    recorder, _ = opened(folder / "out", content)
    play(recorder)
    shutil.rmtree(local)  # the sweep has a copy
    return content, recorder


def test_tfidf_is_there_by_default_and_answers_as_scikit_learn_does(swept):
    results, folder = swept[1].results, swept[1].folder
    plain = make_pipeline(tfidf(), LinearSVC(random_state=0)).fit(TEXTS["train"], ANSWERS["train"])
    expected = list(plain.predict(TEXTS["test"]))
    assert answers_of(folder, results, "words") == expected
    assert [row["answer"] for row in sweeps.predict(folder, TEXTS["test"], "words")] == expected
    words, accuracy = results.verdict.references["words"], np.mean(np.array(expected) == ANSWERS["test"])
    assert words.low < words.mean == pytest.approx(accuracy)
    assert 0.5 < accuracy < words.high < 1
    assert results.references["words"].metrics["test_macro_f1"] == pytest.approx(
        f1_score(ANSWERS["test"], expected, average="macro")
    )
    assert {trial.arm for trial in results.trials} == {words.arm} == {"one"}


def test_embedding_answers_as_a_logistic_regression_on_the_librarys_vectors(swept, encoder):
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(str(encoder), device="cpu")
    train, test = (model.encode(TEXTS[split], normalize_embeddings=True) for split in ("train", "test"))
    plain = LogisticRegression(C=30, max_iter=1000).fit(train, ANSWERS["train"])
    found = sweeps.predict(swept[1].folder, TEXTS["test"], "meaning")
    shares = [[row["probabilities"][label] for label in plain.classes_] for row in found]
    np.testing.assert_allclose(shares, plain.predict_proba(test), atol=1e-3)
    assert [row["answer"] for row in found] == answers_of(swept[1].folder, swept[1].results, "meaning")


def test_the_gap_is_paired_by_row(swept):
    results, folder = swept[1].results, swept[1].folder
    ours, theirs = (
        np.array(read_scores(folder / place, "test").rows["accuracy"].totals)
        for place in (results.trial(results.best).folder, results.references["words"].folder)
    )
    gap, by_row = results.verdict.references["words"].behind_choice, ours - theirs
    assert gap.mean == pytest.approx(by_row.mean())
    by_t = 2.045 * by_row.std(ddof=1) / math.sqrt(len(by_row))
    assert by_t <= (gap.high - gap.low) / 2 < 1.25 * by_t


@pytest.mark.parametrize(
    ("gap", "opening"),
    [
        ((-0.2, -0.3, -0.1), "one loses to the reference words (tfidf): test_accuracy"),
        ((0.0, -0.1, 0.1), "one does not beat the reference words"),
        ((0.05, -0.1, 0.2), "one is not shown to beat the reference words"),
        ((0.2, 0.1, 0.3), None),
    ],
)
def test_the_headline_opens_with_the_best_reference_that_is_not_beaten(swept, gap, opening):
    results = swept[1].results.model_copy(deep=True)
    for name, ends in {"words": gap, "meaning": (0.1, -0.1 if opening else 0.05, 0.3)}.items():
        results.verdict.references[name].behind_choice = Interval(mean=ends[0], low=ends[1], high=ends[2])
    assert headline(results).startswith(opening) if opening else "reference" not in headline(results)


def test_the_report_and_mlflow_show_references_and_no_training_text(swept):
    recorder, folder = swept[1], swept[1].folder
    page, words = write_files(folder).read_text(), recorder.results.verdict.references["words"]
    assert 'id="references"' in page
    assert [row[0] for row in comparison(recorder.results).references] == ["reference", "words", "meaning"]
    mirror = Mirror(own_store(folder), recorder.manifest, recorder.storage)
    mirror.update(recorder.results)
    run = mlflow.MlflowClient(own_store(folder)).get_run(mirror.run_ids[""]).data
    assert run.metrics["references.words.test_accuracy"] == words.mean
    assert run.metrics["references.words.behind_choice.low"] == words.behind_choice.low
    assert "| words" in run.tags["mlflow.note.content"]
    holders = {
        path.relative_to(folder).parts[0]
        for path in folder.rglob("*")
        if path.is_file() and b"n1x44" in path.read_bytes()
    }
    assert holders == {"references"}


def test_references_come_and_go_and_fail_without_any_training(swept, tmp_path):
    content, before = swept[0], swept[1].results
    folder = shutil.copytree(swept[1].folder, tmp_path / "out")
    changes = ["references.words=null", "references.far={method: embedding, model: nobody/nothing}"]
    recorder, notes = opened(folder, content, changes)
    results = play(recorder, score=lambda trial: pytest.fail(f"{trial.id} was trained"))
    assert results.status == "finished"
    assert [trial.metrics for trial in results.trials] == [trial.metrics for trial in before.trials]
    assert results.verdict.references == {"meaning": before.verdict.references["meaning"]}
    assert [f"references/{one.name}" for one in (folder / "references").iterdir()] == [
        before.references["meaning"].folder
    ]
    for said in (notes, comparison(results).notes):
        assert any("far could not be scored: model: nobody/nothing was not found" in note for note in said)
    with pytest.raises(InputError, match="far could not be scored"):
        sweeps.predict(folder, ["my parcel"], "far")
    results = play(opened(folder, content)[0], score=lambda trial: pytest.fail(f"{trial.id} was trained"))
    assert results.verdict.references == before.verdict.references


def test_a_sweep_without_metrics_is_compared_on_the_answers_that_its_model_would_generate(
    tiny_model, tmp_path
):
    content = sweep_in(tmp_path, tiny_model(), arms={"one": {"method": "full"}})
    content["train"] |= {"steps": 40, "lr": 0.01}
    results = play(opened(tmp_path / "out", content)[0])
    generated = sweeps.predict(tmp_path / "out", TEXTS["test"], max_new_tokens=12)
    is_exact = [row["answer"] == f" {label}" for row, label in zip(generated, ANSWERS["test"], strict=True)]
    assert read_scores(tmp_path / "out" / results.trial(results.best).folder, "test").is_exact == is_exact
    words = results.verdict.references["words"]
    assert (results.verdict.metric, words.metric) == ("eval_loss", "exact_match")
    assert 0 < words.arm_mean == pytest.approx(np.mean(is_exact))


def test_other_answers_are_copied_from_the_nearest_row_of_a_remote_sweep(tiny_model, tmp_path):
    rows = {split: [(text, f"About {text}") for text in texts] for split, texts in TEXTS.items()}
    content = sweep_in(tmp_path, tiny_model(), rows, metrics=["token_f1"])
    plain, _ = opened(tmp_path / "plain", content)
    assert not plain.manifest.references
    file, url = read_sweep(content, ["references.copy={method: tfidf}"]), f"local://{tmp_path}/far"
    with open_sweep(open_storage(url), lambda earlier: (prepare(file, earlier).manifest, [])) as sweep:
        sweep.write()
    plain.results.save(tmp_path / "far")  # in place of the driver
    features = tfidf().fit(TEXTS["train"])
    nearest = (features.transform(TEXTS["test"]) @ features.transform(TEXTS["train"]).T).toarray().argmax(1)
    found = sweeps.predict(url, TEXTS["test"], "copy")
    assert [row["answer"] for row in found] == [rows["train"][row][1] for row in nearest]


def test_a_reference_learns_from_the_rows_of_the_arm_that_has_most(tiny_model, tmp_path):
    content = sweep_in(tmp_path, tiny_model(), arms={"few": {"train_rows": 12}, "words": {"train_rows": 20}})
    assert opened(tmp_path / "a", content)[0].manifest.references["words-tfidf"].rows == 20
    assert not opened(tmp_path / "b", content, ["references=none"])[0].manifest.references


@pytest.mark.parametrize("labels", [LABELS, LABELS[:2], None])
@pytest.mark.parametrize("reference", REFERENCES.values(), ids=list(REFERENCES))
def test_every_reference_stores_no_pickle_and_answers_with_what_it_learned(
    reference, labels, encoder, tmp_path
):
    texts = ["parcel parcel", "money money", "login login"][: len(labels or LABELS)]
    answers = labels or [f"About {text}" for text in texts]
    model = reference.default_model and str(encoder)
    reference.fit(Lesson(texts * 4, answers * 4, has_labels=bool(labels)), model, tmp_path, tmp_path)
    replies = reference.load(tmp_path)([Query(text, text) for text in texts])
    assert [reply.answer for reply in replies] == answers
    for path in filter(lambda path: path.is_file(), tmp_path.rglob("*")):
        if path.suffix == ".json":
            json.loads(path.read_bytes())
        elif path.suffix == ".npz":
            dict(np.load(path, allow_pickle=False))
        else:
            assert path.suffix in (".npy", ".safetensors")


def test_the_template_comes_off_without_cutting_a_word():
    template = Template.of(
        ["<s>Be brief.\nI came late\nAnswer:", "<s>Be brief.\nI cannot wait on a plate\nAnswer:"]
    )
    assert template.taken_off("<s>Be brief.\nI cancel a date\nAnswer:") == "cancel a date"
    assert template.taken_off("<s>Be brief.\nIs it here?\nAnswer:") == "Is it here?"


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("references.a={method: tfdif}", "references.a.method.* it should be 'tfidf', 'embedding'"),
        ("references.a={method: tfidf, model: b}", "references.a.* tfidf takes no model"),
        ("references.a={method: embedding, modle: b}", "references.a.modle is not a key here.*model"),
        ("references.one={method: tfidf}", "references.one has the name of an arm"),
        ("references=[tfidf]", "give each a name and a method"),
    ],
)
def test_a_mistake_is_named(tiny_model, override, message):
    with pytest.raises(InputError, match=message):
        read_sweep(tiny_sweep(tiny_model()), [override])


def test_a_sweep_that_is_drafted_for_labels_has_an_embedding(tiny_model, tmp_path):
    data = sweep_in(tmp_path, tiny_model(), {"train": made_up(90, 1)})["data"]["train"]
    file = read_or_draft(data, [f"model={tiny_model().path}"], lambda name: None)
    assert file.sweep.references["meaning"].model == "sentence-transformers/all-MiniLM-L6-v2"
