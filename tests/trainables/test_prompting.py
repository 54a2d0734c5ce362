"""`method: prompt`, against prompts that are put together by hand and run by stock transformers."""

import csv
import json
from functools import partial

import pytest
import torch
import transformers
from torch.nn import functional

from tests.jobs import finish, make_job, padded_batch
from tests.tiny import PACKED_ARCHITECTURES, save_tiny_model
from trainables.data.finetune.few_shot import FewShot
from trainables.data.finetune.prepare import prepare_data
from trainables.data.finetune.prompted import PromptedData, Prompter
from trainables.data.finetune.shapes import Plain
from trainables.data.finetune.store import Dataset
from trainables.data.spec import DataSpec
from trainables.forward import paths
from trainables.forward.micro_batches import MicroBatch
from trainables.models.source import ModelSource
from trainables.scoring.generation import generate
from trainables.scoring.labels import Labels
from trainables.scoring.spec import MetricSpec
from trainables.settings import Settings
from trainables.training.trainer import Trainer
from trainables.training.trial_files import read_scores
from trainables.training.trial_model import ModelCache


def prompted(folder, **settings):
    data = Dataset(folder)
    prompter = Prompter(data, transformers.AutoTokenizer.from_pretrained(data.tokenizer_dir))
    return PromptedData(prompter, prompter.prompt(Settings(**settings)))


@pytest.mark.parametrize("architecture", ["gpt2", "mistral", "cohere"])
def test_losses_and_answers_are_the_base_models_behind_the_examples(tiny_model, tmp_path, architecture):
    job = make_job(tiny_model(architecture), tmp_path, method="prompt", shots=3, system="please help")
    job = job.model_copy(update={"metrics": (MetricSpec(name="exact_match"),), "max_new_tokens": 4})
    last, losses = finish(job)
    assert (last.step, losses, last.metrics["trainable_parameters"]) == (0, {}, 0)
    assert not list((job.folder / "model").glob("*.safetensors"))

    examples = json.loads((job.folder / "model" / "prompt.json").read_text())["examples"]
    before = "please help\n\n" + "".join(f"{q['content']}{a['content']}\n\n" for q, a in examples)
    model = transformers.AutoModelForCausalLM.from_pretrained(job.source.path).eval()
    tokenizer, scores = job.source.tokenizer(), read_scores(job.folder, "eval")
    assert [p.prompt for p in scores.predictions] == [q.prompt for q in job.open_data().questions("eval")]
    for row, total in zip(scores.predictions, scores.rows["eval_loss"].totals, strict=True):
        prompt, answer = tokenizer.encode(before + row.prompt), tokenizer.encode(row.reference + "\n")
        assert len(prompt) > job.settings.max_length
        with torch.no_grad():
            logits = model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
        wanted = functional.cross_entropy(logits, torch.tensor(answer), reduction="sum")
        assert total == pytest.approx(wanted.item(), rel=1e-4)
        ids = model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=4)[0, len(prompt) :]
        assert row.prediction == tokenizer.decode(ids, skip_special_tokens=True)


def test_behind_examples_a_line_break_ends_a_label(tiny_model, tmp_path):
    job = make_job(tiny_model("llama"), tmp_path, method="prompt", shots=2)
    tokenizer, names = job.source.tokenizer(), ["refund", "refund the order please"]
    ids, ends = [tokenizer.encode(f" {name}") for name in names], tokenizer.encode("\n")
    labels = Labels(names=names, ids=ids, ends=ends)
    finish(job.model_copy(update={"metrics": (MetricSpec(name="accuracy"),), "labels": labels}))
    row = read_scores(job.folder, "eval").predictions[0]
    model = transformers.AutoModelForCausalLM.from_pretrained(job.source.path)
    prompt, logs = tokenizer.encode(prompted(job.data_dir, shots=2).prompt.text + row.prompt), []
    for label in ids:
        after = model(torch.tensor([prompt + label])).logits[0, len(prompt) - 1 :].log_softmax(-1).detach()
        logs.append(after[range(len(label)), label].sum() + after[-1, ends].logsumexp(0))
    assert row.probabilities[names[0]] == pytest.approx(torch.stack(logs).softmax(0)[0].item(), abs=1e-6)


@pytest.mark.parametrize(
    ("architecture", "as_on_a_gpu"), [*((name, False) for name in PACKED_ARCHITECTURES), ("mistral", True)]
)
def test_the_examples_are_computed_once_however_many_passes_follow(
    tiny_model, tmp_path, monkeypatch, architecture, as_on_a_gpu
):
    monkeypatch.setattr(paths, "PackedRows", partial(paths.PackedRows, one_call=as_on_a_gpu))
    job = make_job(tiny_model(architecture), tmp_path, method="prompt", shots=3)
    forward, data, computed = Trainer(job, ModelCache()).forward, prompted(job.data_dir, shots=3), []
    rows, model = data.scoring("eval", 64)[:6], forward.model.eval()
    embedding = model.get_input_embeddings()
    with torch.no_grad():
        wanted = [model(**padded_batch([row])).loss * row.supervised.sum() for row in rows]
        with (
            embedding.register_forward_pre_hook(lambda _, ids: computed.append(ids[0].numel())),
            forward.active(),
        ):
            passes = [MicroBatch.of(some, model.device) for some in (rows[:2], rows[2:5], rows[5:])]
            found = [
                row.sum() for one in passes for row in forward.token_losses(one).split(one.targets_by_row)
            ]
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=0)
    shared = len(job.source.tokenizer().encode(data.prompt.text))
    assert sum(computed) <= sum(len(row.ids) for row in rows) - 5 * shared


def test_a_seed_picks_training_rows_and_fewer_are_the_first_of_more(tiny_model, tmp_path):
    job = make_job(tiny_model("llama"), tmp_path, method="prompt", shots=1)

    def asked(**settings):
        return [question["content"] for question, _ in prompted(job.data_dir, **settings).prompt.examples]

    with (tmp_path / "intents.csv").open() as file:
        rows = {f"Request: {row['text']}\nIntent:" for row in csv.DictReader(file)}
    held_out = {question.prompt for question in job.open_data().questions("eval")}
    assert sorted(asked(shots=48)) == sorted(rows - held_out)
    assert asked(shots=4, seed=1) == asked(shots=16, seed=1)[:4] != asked(shots=4, seed=2)


@pytest.mark.parametrize(
    ("answers", "written", "kept"),
    [
        (["a", "b"], " refund\nRequest: more", " refund"),
        (["a", "b"], "\n\n refund\n", "\n\n refund"),
        (["a\nb", "c"], " one\ntwo\n\nmore", " one\ntwo"),
        (["a\n\nb", "c"], " one\n\ntwo\n\n---\n\nmore", " one\n\ntwo"),
        (["a\n\nb", "c"], " one\n\ntwo\n\nRequest: more", " one\n\ntwo"),
        (["a\n\n---\nRequest: b", "c"], " one\n\n---\nRequest: b\n\n----\n", " one\n\n---\nRequest: b"),
    ],
)
def test_an_answer_ends_where_the_next_example_would_begin(tiny_model, answers, written, kept):
    rows = [Plain(f"Request: {number}\nIntent:", answer) for number, answer in enumerate(answers)]
    source, passes = tiny_model("llama"), []
    model, tokenizer = transformers.AutoModelForCausalLM.from_pretrained(source.path), source.tokenizer()
    script = tokenizer.encode(written + " and so on" * 9)

    def follow_the_script(_, __, logits):
        passes.append(script[len(passes)])
        return logits.index_fill(-1, torch.tensor(passes[-1:]), 1e9)

    model.lm_head.register_forward_hook(follow_the_script)
    stops = FewShot.of("", rows, rows).stop
    assert generate(model, tokenizer, [[1, 2]], [0], len(script), 1, stop_texts=stops) == [kept]
    assert len(passes) <= len(tokenizer.encode(written))


@pytest.mark.parametrize("template", ["qwen3", "llama3_2", "gemma3", "mistral_v2v3", "gptoss", None])
def test_in_a_chat_the_examples_are_earlier_turns(request, tmp_path, template):
    tokenizer = save_tiny_model(tmp_path / "model", "llama").tokenizer()
    if template:
        public = request.getfixturevalue("public_data")
        tokenizer.chat_template = (public / "templates" / f"{template}.jinja").read_text()
        tokenizer.bos_token = tokenizer.eos_token
        tokenizer.save_pretrained(tmp_path / "model")

    def turns(row):
        said = [f"question {row}", f"answer {row}", f"and {row}?", f"yes {row}"][: 2 + row % 2 * 2]
        return [{"role": ["user", "assistant"][n % 2], "content": text} for n, text in enumerate(said)]

    (tmp_path / "chats.jsonl").write_text(
        "".join(json.dumps({"messages": turns(n)}) + "\n" for n in range(12))
    )
    source = ModelSource(name="tiny", path=tmp_path / "model")
    (folder,) = prepare_data(DataSpec(train="chats.jsonl", eval=0.5), tmp_path, [source], 2048, prompts=True)
    stored, data = Dataset(folder), prompted(folder, shots=2, system="Be brief.")
    tokenizer = transformers.AutoTokenizer.from_pretrained(stored.tokenizer_dir)

    def scored(one):
        return [token for row in one.scoring("eval", 2048) for token in row.ids[row.supervised]]

    assert scored(data) == scored(stored)
    assert data.scored_bytes("eval", 2048).sum() == stored.scored_bytes("eval", 2048).sum()
    earlier = [{"role": "system", "content": "Be brief."}, *(t for e in data.prompt.examples for t in e)]
    for question in data.questions("eval"):
        sent = earlier + question.row["messages"][:-1]
        wanted = tokenizer.apply_chat_template(sent, add_generation_prompt=True, tokenize=False)
        assert tokenizer.decode(question.prompt_ids) == wanted


def test_an_answer_that_max_length_cuts_is_scored_as_far_as_for_the_other_methods(tiny_model, tmp_path):
    rows = [{"prompt": f"{n}:", "completion": " my parcel" * (1 + n % 2 * 20)} for n in range(12)]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    spec = DataSpec(train="rows.jsonl", eval=0.5)
    (folder,) = prepare_data(spec, tmp_path, [tiny_model("llama")], 16, prompts=True)
    counts = [
        [int(row.supervised.sum()) for row in data.scoring("eval", 16)]
        for data in (Dataset(folder), prompted(folder, shots=2))
    ]
    assert counts[0] == counts[1]
    assert min(counts[0]) < 5 < max(counts[0])


def test_a_token_that_holds_the_answers_end_and_the_line_break_counts_as_two(tmp_path):
    source = save_tiny_model(tmp_path / "model", "llama", vocab_size=400)
    tokenizer = source.tokenizer()
    tokenizer.add_tokens(["e\n\n"])  # as Llama 3 and Qwen have ".\n\n"
    tokenizer.save_pretrained(source.path)
    job = make_job(source, tmp_path, method="prompt", shots=1)
    finish(job)
    rows = zip(
        prompted(job.data_dir, shots=1).scoring("eval", 64), job.open_data().questions("eval"), strict=True
    )
    said = {asked.reference: tokenizer.decode(row.ids[row.supervised]) for row, asked in rows}
    assert said[" refund the order please"] == " refund the order please\n\n"
    assert said[" account help"] == " account help\n"
    stored = [row.supervised.sum() for row in job.open_data().scoring("eval", 64)]
    assert read_scores(job.folder, "eval").rows["eval_loss"].weights == stored
