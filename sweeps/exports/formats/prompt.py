"""The prompt of a trial that trained nothing. It goes with the base model, so it holds no weights."""

from pathlib import Path

from sweeps.exports.formats.export_format import ModelFormat, card_code, trust_argument
from sweeps.exports.loss_check import LossCheck, check_loss
from sweeps.exports.saved_trial import SavedTrial
from sweeps.wording import counted
from trainables.data.finetune.few_shot import PROMPT_FILE, FewShot
from trainables.data.finetune.prompted import PromptedData, Prompter
from trainables.data.finetune.store import Dataset

_PLAIN = """
def answer(text):
    \"\"\"`text` is a row as data.prompt writes it.\"\"\"
    examples = ["".join(turn["content"] for turn in turns) for turns in prompt["examples"]]
    parts = [part for part in [prompt["system"], *examples] if part]
    inputs = tokenizer(prompt["separator"].join([*parts, text]), return_tensors="pt")
    start = inputs.input_ids.shape[1]

    def has_ended(ids, *_, **__):
        return any(stop in tokenizer.decode(ids[0, start:]).lstrip() for stop in prompt["stop"])

    ids = model.generate(**inputs, do_sample=False, stopping_criteria=[has_ended])[0, start:]
    said = tokenizer.decode(ids, skip_special_tokens=True).strip()
    return min((said.split(stop)[0] for stop in prompt["stop"]), key=len).strip()"""
_CHAT = """
def answer(turns):
    \"\"\"`turns` are a conversation's, with the system turn that the sweep's rows had.\"\"\"
    system = [prompt["system"], *(turn["content"] for turn in turns if turn["role"] == "system")]
    system = "\\n\\n".join(filter(None, system))
    turns = [turn for some in [*prompt["examples"], turns] for turn in some if turn["role"] != "system"]
    turns = [{"role": "system", "content": system}] * bool(system) + turns
    inputs = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
    ids = model.generate(**inputs, do_sample=False)[0, inputs.input_ids.shape[1] :]
    return tokenizer.decode(ids, skip_special_tokens=True).strip()"""


class PromptFormat(ModelFormat):
    name = "prompt"
    library = "transformers"
    is_trained = False

    def write(self, saved: SavedTrial, folder: Path) -> None:
        saved.copy_files(folder)
        saved.write_generation_config(folder)

    def check(self, saved: SavedTrial, folder: Path) -> LossCheck:
        from trainables.models import reloading

        assert isinstance(saved.data, Dataset)
        tokenizer = saved.base.model_copy(update={"path": folder}).tokenizer()
        data = PromptedData(Prompter(saved.data, tokenizer), _prompt_in(folder))
        return check_loss(saved, lambda: reloading.untrained_base(folder, saved.base), prompted=data)

    def loading_code(self, saved: SavedTrial) -> str:
        base = saved.manifest.models.sources[str(saved.settings.model)]
        revision = f", revision={base.revision!r}" if base.revision else ""
        arguments = f"{base.base_name!r}{revision}{trust_argument(saved)}, dtype=torch.float32"
        return card_code(
            saved,
            "json, torch, transformers",
            f"model = transformers.{saved.auto_class}.from_pretrained({arguments})",
            "model.generation_config = transformers.GenerationConfig.from_pretrained(path)  # where to stop",
            f'with open(f"{{path}}/{PROMPT_FILE}", encoding="utf-8") as file:',
            "    prompt = json.load(file)",
            _PLAIN if _prompt_in(saved.weights).separator else _CHAT,
        )

    def describe(self, saved: SavedTrial) -> str:
        settings = saved.settings
        holds = ("a system prompt and " if settings.system else "") + counted(settings.shots, "training row")
        quantized = f" It was scored and checked on the base in {settings.quantization}."
        return f"`{PROMPT_FILE}` holds {holds} to put before each request." + quantized * (
            settings.quantization != "none"
        )


def _prompt_in(folder: Path) -> FewShot:
    return FewShot.model_validate_json((folder / PROMPT_FILE).read_bytes())


PROMPT = PromptFormat()
