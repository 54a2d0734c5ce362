"""The plain way to do what a command does, with stock libraries.

    python -m benchmarks.wide.plain FUNCTION INPUTS OUT

Each function imports what a script for it would, and nothing of Sweepwright's.
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path

CONVERTER = "convert_hf_to_gguf.py"  # llama.cpp's. Unless it is on the PATH, GGUF is compared with nothing
_BATCH, _NEW_TOKENS = 16, 32


def _saved(sweep: Path) -> Path:
    return next(sweep.glob("trials/*/model"))


def _tuned(sweep: Path, dtype: str | None = None):
    """By default in the type that the trial computed in."""
    from peft import AutoPeftModelForCausalLM
    from transformers import AutoTokenizer

    saved = _saved(sweep)
    precision = json.loads((saved / "sweepwright.json").read_text())["precision"]
    dtype = dtype or {"bf16": "bfloat16", "fp32": "float32"}[precision]
    tokenizer = AutoTokenizer.from_pretrained(saved, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    return AutoPeftModelForCausalLM.from_pretrained(saved, dtype=dtype).eval(), tokenizer


def _tokenized(file: Path, model: str, out: Path):
    import datasets
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model)

    def tokens(rows: dict) -> dict:
        chats = [
            [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
            for question, answer in zip(rows["question"], rows["answer"], strict=True)
        ]
        return tokenizer.apply_chat_template(chats, return_dict=True, truncation=True, max_length=256)

    rows = datasets.Dataset.from_csv(str(file), cache_dir=str(out))
    return rows.map(tokens, batched=True, remove_columns=rows.column_names).train_test_split(0.1), tokenizer


def tokenize(inputs: Path, out: Path) -> None:
    _tokenized(inputs / "rows.csv", json.loads((inputs / "rows.yaml").read_text())["model"], out)


def train(inputs: Path, out: Path) -> None:
    import peft
    import transformers

    sweep = json.loads((inputs / "steps.yaml").read_text())
    rows, tokenizer = _tokenized(inputs / "few.csv", sweep["model"], out)
    model = transformers.AutoModelForCausalLM.from_pretrained(sweep["model"])
    trainer = transformers.Trainer(
        peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")),
        transformers.TrainingArguments(str(out), max_steps=sweep["train"]["steps"], use_cpu=True),
        transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
        rows["train"],
        rows["test"],
    )
    trainer.train()
    trainer.evaluate()
    trainer.save_model()


def generate(inputs: Path, _: Path) -> None:
    import pandas as pd

    model, tokenizer = _tuned(inputs / "tuned")
    chats = [
        [{"role": "user", "content": text}] for text in pd.read_csv(inputs / "questions.csv")["question"]
    ]
    for start in range(0, len(chats), _BATCH):
        batch = tokenizer.apply_chat_template(
            chats[start : start + _BATCH], add_generation_prompt=True, padding=True, return_tensors="pt"
        )
        written = model.generate(**batch, max_new_tokens=_NEW_TOKENS, do_sample=False)
        print(tokenizer.batch_decode(written[:, batch["input_ids"].shape[1] :], skip_special_tokens=True))


def prompt(inputs: Path, _: Path) -> None:
    """Free answers of up to eight tokens, behind the same examples."""
    import pandas as pd
    from transformers import AutoModelForCausalLM, AutoTokenizer

    sweep, rows = json.loads((inputs / "prompt.yaml").read_text()), pd.read_csv(inputs / "intents.csv")
    tokenizer = AutoTokenizer.from_pretrained(sweep["model"], padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(sweep["model"])
    examples = rows.head(sweep["arms"]["prompt"]["shots"]).to_numpy()
    shots = "".join(f"{text}\nIntent: {label}\n\n" for text, label in examples)
    texts = [f"{shots}{text}\nIntent:" for text in rows["text"].tail(sweep["data"]["limit"]["eval"])]
    for start in range(0, len(texts), _BATCH):
        batch = tokenizer(texts[start : start + _BATCH], padding=True, return_tensors="pt")
        print(model.generate(**batch, max_new_tokens=8, do_sample=False)[:, -8:])


def rank_labels(inputs: Path, _: Path) -> None:
    """One batch for each row, with every label behind it."""
    import pandas as pd
    import torch

    model, tokenizer = _tuned(inputs / "labels")
    tokenizer.padding_side = "right"
    names = sorted(set(pd.read_csv(inputs / "intents.csv")["category"]))
    for text in pd.read_csv(inputs / "requests.csv")["text"]:
        start = len(tokenizer.encode(prompt := f"{text}\nIntent:"))
        texts = [f"{prompt} {name}{tokenizer.eos_token}" for name in names]
        batch = tokenizer(texts, padding=True, return_tensors="pt")
        with torch.no_grad():
            logits = model(**batch, logits_to_keep=batch["input_ids"].shape[1] - start + 1).logits[:, :-1]
        logs = logits.float().log_softmax(-1).gather(2, batch["input_ids"][:, start:, None])[..., 0]
        print(names[(logs * batch["attention_mask"][:, start:]).sum(1).argmax()])


def merge(inputs: Path, out: Path) -> None:
    model, tokenizer = _tuned(inputs / "exported", "float32")
    model.merge_and_unload().save_pretrained(out)
    tokenizer.save_pretrained(out)


def merge_and_check(inputs: Path, out: Path) -> None:
    from transformers import AutoModelForCausalLM

    merge(inputs, out)
    _loss(AutoModelForCausalLM.from_pretrained(out), inputs, out)


def convert_and_check(inputs: Path, out: Path) -> None:
    from transformers import AutoModelForCausalLM

    merge(inputs, out)
    command = [
        sys.executable,
        shutil.which(CONVERTER),
        out,
        "--outtype",
        "f16",
        "--outfile",
        out / "model.gguf",
    ]
    subprocess.run(command, check=True)
    _loss(AutoModelForCausalLM.from_pretrained(out, gguf_file="model.gguf", dtype="float32"), inputs, out)


def copy_and_check(inputs: Path, out: Path) -> None:
    shutil.copytree(_saved(inputs / "exported"), out, dirs_exist_ok=True)
    _loss(_tuned(inputs / "exported", "float32")[0], inputs, out)


def _loss(model, inputs: Path, out: Path) -> None:
    """On as many rows as the trial held out."""
    import pandas as pd
    import torch
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(out, padding_side="right")
    rows = pd.read_csv(inputs / "few.csv").tail(40).to_numpy()
    chats = [[{"role": "user", "content": q}, {"role": "assistant", "content": a}] for q, a in rows]
    for start in range(0, len(chats), 8):
        batch = tokenizer.apply_chat_template(chats[start : start + 8], padding=True, return_tensors="pt")
        with torch.no_grad():
            print(
                model(**batch, labels=batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)).loss
            )


def log_runs(inputs: Path, out: Path) -> None:
    """Each trial's settings, metrics and curve, by MLflow's fluent calls."""
    import mlflow

    out.mkdir(exist_ok=True)
    mlflow.set_tracking_uri(f"sqlite:///{out}/mlflow.db")
    for trial in json.loads((inputs / "many" / "results.json").read_text())["trials"]:
        with mlflow.start_run(run_name=trial["id"]):
            mlflow.log_params(trial["settings"])
            for line in (
                next((inputs / "many" / "trials" / trial["id"]).glob("*.jsonl")).read_text().splitlines()
            ):
                point = json.loads(line)
                mlflow.log_metrics(point["metrics"], step=point["step"])
            mlflow.log_metrics(trial["metrics"])


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]), Path(sys.argv[3]))
