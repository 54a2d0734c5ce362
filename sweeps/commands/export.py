"""`sweepwright export` and `sweeps.export`: a trial's model for stock libraries, checked by reloading it."""

import json
import shlex
import shutil
from pathlib import Path
from typing import Any

from sweeps.exports.model_card import LossCheck, model_card
from sweeps.folder.manifest import FROM_SCRATCH, load_manifest
from sweeps.folder.results import Results, Stored, Trial, load_results
from sweeps.folder.storage import open_storage
from trainables.data.examples import TrialData
from trainables.errors import InputError, SweepError, suggestion
from trainables.models.files import find_again
from trainables.storage.files import new_folder
from trainables.storage.remote import is_uri
from trainables.training.job import open_data
from trainables.training.trial_files import read_scores

FORMATS = ("merged", "adapter")
# Of 1 + the loss. The check computes in fp32, so this is the rounding of the trial's own arithmetic.
TOLERANCES = {"fp32": 0.001, "fp16": 0.003, "bf16": 0.01}
INT8_TOLERANCE = 0.03  # int8 also rounds activations, in a way that depends on the other rows of a pass
CHECKED_TOKENS = 32_768


class Exported(Stored):
    path: Path
    trial: str
    format: str
    check: LossCheck


def export(
    folder: str | Path, to: str | Path, *, trial: str | None = None, format: str = "merged"
) -> Exported:
    """Write a trial's model, by default the best, to the new folder `to`, with its tokenizer and a card.

    `format` is `merged`, a whole model, or `adapter`. Raises `SweepError`, and leaves nothing at `to`, if
    stock libraries do not get the trial's loss from what was written.
    """
    if is_uri(to):
        raise InputError(f"--to {to}: give a folder on this machine.")
    storage, to = open_storage(folder).to_read(), Path(to).expanduser()
    folder = storage.folder
    manifest, results = load_manifest(folder), load_results(folder)
    chosen = _saved_trial(results, trial, str(storage))
    _refuse_format(chosen, format)
    _refuse_taken(to)
    for needed in (str(chosen.model_dir), "tokens", "models"):
        storage.fetch(needed)

    import transformers

    from trainables.models import reloading

    transformers.utils.logging.disable_progress_bar()
    saved, name = folder / str(chosen.model_dir), chosen.settings.get("model", FROM_SCRATCH)
    note, remote_code = reloading.read_note(saved), manifest.sweep.trust_remote_code
    base = (
        find_again(manifest.source(name, folder), manifest.model_fingerprints[name])
        if note.is_adapter
        else None
    )
    data = open_data(manifest.sweep.task, folder / manifest.data_dirs[name])
    # An empty folder is filled, not replaced: it may be the working directory, or a mount.
    with new_folder(to / "export" if to.exists() else to) as written:
        if base and format == "merged":
            reloading.merged(saved, base).save_pretrained(written)
            shutil.copytree(saved, written, dirs_exist_ok=True, ignore=shutil.ignore_patterns("adapter_*"))
        else:
            shutil.copytree(saved, written, dirs_exist_ok=True)
        if base and format == "adapter":
            _name_base(written / "adapter_config.json", base.base_name)
            model = reloading.stock_adapter(written, base)
        else:
            model = reloading.stock_model(written, remote_code)
            _stop_where_training_did(model.generation_config, data, written)
        check = _check(model, chosen, data, folder)
        if not abs(check.loss - check.trial_loss) <= check.tolerance:
            remedy = " Try --format merged." if format == "adapter" else ""
            raise SweepError(
                f"The export is not {chosen.id}'s model, and was not kept. {check.describe()}{remedy}"
            )
        card = model_card(manifest, results, chosen, format, check)
        (written / "README.md").write_text(card, encoding="utf-8")
        filling = to.exists()
    if filling:
        for path in list((to / "export").iterdir()):
            path.rename(to / path.name)
        (to / "export").rmdir()
    return Exported(path=to, trial=chosen.id, format=format, check=check)


def _saved_trial(results: Results, wanted: str | None, folder: str) -> Trial:
    if not (wanted := wanted or results.best):
        raise InputError(f"No trial in {folder} has finished, so there is nothing to export.")
    trial = results.trial(wanted)
    if not trial.model_dir:
        kept = ", ".join(other.id for other in results.trials if other.model_dir) or "none"
        why = "its weights were not kept" if trial.status == "finished" else f"its status is {trial.status}"
        raise InputError(
            f"{trial.id} has no model: {why}. Trials with one: {kept}. "
            f"To train it again: sweepwright train {shlex.quote(folder)} --trial {trial.id}"
        )
    return trial


def _refuse_format(trial: Trial, format: str) -> None:
    if format not in FORMATS:
        raise InputError(f"--format {format} is not a format. {suggestion(format, FORMATS)}")
    if format == "adapter" and trial.settings["method"] == "full":
        raise InputError(f"{trial.id} trained every weight, so it has no adapter. Use --format merged.")
    if format == "adapter" and trial.settings["quantization"] == "figquant":
        raise InputError(
            f"{trial.id}'s adapter fits a FigQuant base, which stock libraries cannot build, so alone "
            "it is of no use to them. Use --format merged."
        )


def _refuse_taken(to: Path) -> None:
    if (to.exists() or to.is_symlink()) and not (to.is_dir() and not any(to.iterdir())):
        raise InputError(f"--to {to} already exists. Give a folder that is new, or empty.")
    if not (above := next(path for path in to.absolute().parents if path.exists())).is_dir():
        raise InputError(f"--to {to}: {above} is a file.")


def _name_base(config: Path, name: str) -> None:
    """A worker of a cluster knew a model from a folder by a path of its own."""
    config.write_text(
        json.dumps(json.loads(config.read_bytes()) | {"base_model_name_or_path": name}, indent=2)
    )


def _stop_where_training_did(generation: Any, data: TrialData, folder: Path) -> None:
    """A chat template may end an answer with a token at which the base model would not stop."""
    own = generation.eos_token_id
    own = [own] if isinstance(own, int) else own or []
    if not set(data.stop_ids) <= set(own):
        generation.eos_token_id = list(dict.fromkeys([*data.stop_ids, *own]))
        generation.save_pretrained(folder)


def _check(model: Any, trial: Trial, data: TrialData, folder: Path) -> LossCheck:
    from trainables.models.reloading import stock_loss

    scores = read_scores(folder / trial.folder, "eval")
    if scores is None:
        raise InputError(f"{folder / trial.folder} has lost scores-eval.json, which the check needs.")
    examples, tokens = [], 0
    for example in data.scoring("eval", trial.settings["max_length"]):
        examples.append(example)
        if (tokens := tokens + len(example.ids)) >= CHECKED_TOKENS:
            break
    rows, by_row = len(examples), scores.rows["eval_loss"]
    expected = sum(by_row.totals[:rows]) / sum(by_row.weights[:rows])
    int8 = trial.settings["quantization"] == "int8"
    tolerance = (INT8_TOLERANCE if int8 else TOLERANCES[trial.settings["precision"]]) * (1 + expected)
    return LossCheck(rows=rows, loss=stock_loss(model, examples), trial_loss=expected, tolerance=tolerance)
