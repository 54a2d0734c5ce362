"""Has the first release train models whose experts or towers later ones treat otherwise.

cd CHECKOUT_OF_THE_RELEASE && PYTHONPATH=. python THIS_FILE layouts-1.tar.xz
"""

import os
import sys
import tarfile
import tempfile
from pathlib import Path

import transformers

import sweeps
from tests.tiny import tiny_tokenizer

TEXT = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 1}
TEXT |= {"vocab_size": 320, "num_hidden_layers": 1, "head_dim": 8, "tie_word_embeddings": True}
VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": 16}
VISION |= {"patch_size": 2, "num_position_embeddings": 4}
MODELS = {
    "qwen3_moe": TEXT | {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 16},
    "qwen3_5": {"text_config": TEXT | {"layer_types": ["full_attention"]}, "vision_config": VISION},
}
SWEEP = """
data: {train: rows.csv, prompt: '{text}', completion: ' {label}'}
arms: {qlora: {rank: 2, quantization: nf4, lr: 0.01}}
train: {steps: 4, checkpoint_every: 2, max_length: 64, precision: fp32, batch_size: 2}
resources: {device: cpu, cpus: 1}
"""


def wanted(entry):
    entry.uid, entry.gid, entry.uname, entry.gname = 0, 0, "", ""
    return None if Path(entry.name).name in ("report.html", "mlartifacts", "mlflow.db") else entry


if __name__ == "__main__":
    archive = Path(sys.argv[1]).absolute()
    with tempfile.TemporaryDirectory() as root:
        os.chdir(root)
        Path("rows.csv").write_text("text,label\n" + "my card,card\nwhere is it,shipping\n" * 10)
        for name, shape in MODELS.items():
            auto = "AutoModelForImageTextToText" if "text_config" in shape else "AutoModelForCausalLM"
            config = transformers.AutoConfig.for_model(name, **shape)
            getattr(transformers, auto).from_config(config).save_pretrained(name)
            tiny_tokenizer().save_pretrained(name)
            Path(f"{name}.yaml").write_text(f"model: {name}{SWEEP}")
            sweeps.train(f"{name}.yaml", out=f"runs/{name}")
        with tarfile.open(archive, "w:xz") as packed:
            packed.add(root, ".", filter=wanted)
