"""Tiny models whose tokenizers, chat templates and settings are of the kinds that published ones have."""

import json

import torch
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from sweeps.config.sweep_file import recipe_path
from tests.tiny import DECODER, SHAPES
from trainables.models.source import ModelSource

TEXT = recipe_path("quickstart").with_name("support-requests.csv").read_text().splitlines()
TEXT += ["In 2024 it's 12345 euros,  isn't it?\n\nYes: McDonald's HTTPServer"] * 20
BOS, EOS, START, END = "<s>", "</s>", "<|turn|>", "<|over|>"  # no server knows END by its name
TURNS = (
    "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content | trim }}<|over|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
TEMPLATES = {
    "default system": "{% if messages[0].role != 'system' %}<|turn|>system\nBe kind.<|over|>\n{% endif %}"
    + TURNS,
    "dated": "{{ bos_token }}Today: {{ strftime_now('%d %b %Y') }}\n" + TURNS,
    "no system": "{{ bos_token }}" + TURNS.replace("in messages", "in messages if m.role != 'system'"),
    "thinks": TURNS + "{% if add_generation_prompt and enable_thinking is false %}No thoughts.\n{% endif %}",
}
_LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_SLOWED = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 32}
_GEMMA = DECODER | {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 8}
_SHAPES = SHAPES | {
    "llama": DECODER | {"rope_parameters": _SLOWED | {"low_freq_factor": 1.0, "high_freq_factor": 4.0}},
    "mistral": DECODER | {"sliding_window": 192, "head_dim": 32},
    "gemma2": _GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 10.0},
    # Ollama's own engine sees one token more than the window, so no prompt here fills it.
    "gemma3_text": _GEMMA
    | {"sliding_window": 128, "num_hidden_layers": 6, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    "granite": SHAPES["granite"] | {"residual_multiplier": 0.5, "logits_scaling": 2.0},
    "smollm3": DECODER | {"num_hidden_layers": 4},
}


def easy_requests(folder):
    """A tiny model learns these in a few steps: one word gives the answer."""
    intents = {"parcel": "shipping", "money": "refund", "password": "account"}
    rows = [
        json.dumps({"text": f"It's order {number * 37}, about my {word}", "category": intent})
        for number in range(40)
        for word, intent in intents.items()
    ]
    (folder / "requests.jsonl").write_text("\n".join(rows))
    return str(folder / "requests.jsonl")


def _trained(cuts, alphabet, **options):
    tokenizer = Tokenizer(models.BPE(**options))
    tokenizer.pre_tokenizer = cuts
    trainer = trainers.BpeTrainer(vocab_size=700, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(TEXT, trainer)
    return tokenizer


def _tokenizer(kind):
    """Its merges were learnt without cuts at digits or signs, so cutting otherwise gives other tokens."""
    if kind in ("Llama", "Gemma"):
        model = json.loads(_trained(pre_tokenizers.Metaspace(), []).to_str())["model"]
        tokens = ["<unk>", BOS, EOS, *(f"<0x{byte:02X}>" for byte in range(256)), *model["vocab"]]
        vocab, merges = (
            {text: number for number, text in enumerate(tokens)},
            list(map(tuple, model["merges"])),
        )
        return getattr(transformers, f"{kind}Tokenizer")(
            vocab=vocab, merges=merges, bos_token=BOS, eos_token=EOS
        )
    whole = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    spaces = pre_tokenizers.Sequence([pre_tokenizers.Split(" ", "merged_with_next"), whole])
    tokenizer = _trained(spaces, whole.alphabet(), ignore_merges=kind in ("llama-bpe", "tekken"))
    if kind == "Qwen2":
        model = json.loads(tokenizer.to_str())["model"]
        merges = list(map(tuple, model["merges"]))
        return transformers.Qwen2Tokenizer(vocab=model["vocab"], merges=merges, eos_token=EOS)
    words = pre_tokenizers.ByteLevel(add_prefix_space=False)
    cuts = {"gpt-2": [words], "smollm": [pre_tokenizers.Digits(individual_digits=True), words]}
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        cuts.get(
            kind, [pre_tokenizers.Split(Regex(_TEKKEN if kind == "tekken" else _LLAMA3), "isolated"), whole]
        )
    )
    tokenizer.decoder = decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token=BOS, eos_token=EOS)


def save_lookalike(folder, family, kind, template=None, **changes):
    """Its weights are large enough that any mistake in attention or in a norm changes the answers."""
    tokenizer = _tokenizer(kind)
    tokenizer.add_special_tokens({"extra_special_tokens": [START, END]})
    tokenizer.chat_template = TEMPLATES.get(template, template)
    if kind in ("Llama", "Gemma", "llama-bpe", "tekken"):
        tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
            single=f"{BOS} $A", special_tokens=[(BOS, tokenizer.bos_token_id)]
        )
    ids = {
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
        "pad_token_id": None,
    }
    shape = _SHAPES[family] | {"vocab_size": len(tokenizer) + 5, "initializer_range": 0.1} | changes
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(family, **ids, **shape)
    )
    for weight in model.parameters():
        if weight.ndim == 1:
            weight.data += 0.2 * torch.randn_like(weight)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return ModelSource(name=str(folder), path=folder)
