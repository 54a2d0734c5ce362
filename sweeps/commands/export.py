"""`sweepwright export` and `sweeps.export`: a trial's model for stock libraries, checked by reloading it."""

import shlex
import shutil
from pathlib import Path
from typing import cast

from sweeps.exports.delivery import deliver, refuse_taken, remove_paths, staging
from sweeps.exports.formats import EXPORT_FORMATS
from sweeps.exports.formats.export_format import ModelFormat
from sweeps.exports.loss_check import LossCheck
from sweeps.exports.model_card import model_card
from sweeps.exports.quantization_cost import QuantizationCost
from sweeps.exports.saved_trial import TORCH_TYPES, SavedTrial
from sweeps.folder.final_model import default_trial, manifest_for
from sweeps.folder.results import FinalTrial, Results, Stored, Trial
from sweeps.folder.selection import trial_named
from sweeps.folder.serving import save_templates
from sweeps.folder.storage import load_results, open_storage
from sweeps.summary.advice import warning_on
from trainables.errors import InputError, SweepError, suggestion
from trainables.settings import Precision
from trainables.storage.remote import is_uri


class Exported(Stored):
    path: Path
    trial: str
    format: str
    check: LossCheck | None  # a config has none
    quantization: QuantizationCost | None
    notes: list[str]
    next_command: str | None


def export(
    folder: str | Path,
    to: str | Path,
    *,
    trial: str | None = None,
    format: str | None = None,
    dtype: str | None = None,
    quantize: str | None = None,
) -> Exported:
    """Write a trial's model to the new folder `to`, with its tokenizer and a card.

    By default that is the best trial's, or the final run's if that is no worse on the eval rows.
    `trial` is an id, or an arm's name for its best trial. `format` is `merged` (the default), `adapter`,
    `gguf` or `ollama`; a trial that trained nothing has only `prompt`. `axolotl`, `llamafactory` and
    `trl` write the trial's settings as that tool's config, and no model.

    If a 16-bit `dtype` would lose what was learned, a wider one is taken, and `notes` say so.
    Raises `SweepError`, and leaves nothing at `to`, if stock libraries do not get the trial's loss
    from what was written.
    """
    if is_uri(to):
        raise InputError(f"--to {to}: give a folder on this machine.")
    storage, to = open_storage(folder).to_read(), Path(to).expanduser()
    folder = storage.folder
    results = load_results(folder)
    is_config = format in EXPORT_FORMATS and not isinstance(EXPORT_FORMATS[str(format)], ModelFormat)
    found = (_built_in_trial if is_config else trial_with_model)(results, trial, str(storage))
    saved = SavedTrial(manifest_for(found, storage), results, found, folder)
    if not format:
        format = str(saved.kind.export_format)
    if format not in EXPORT_FORMATS:
        raise InputError(f"--format {format} is not a format. {suggestion(format, EXPORT_FORMATS)}")
    chosen = EXPORT_FORMATS[format].with_options(_precision(dtype), quantize)
    if chosen.is_trained != saved.kind.trains:
        why = "has weights, and no prompt" if saved.kind.trains else "is a prompt, and has no weights"
        raise InputError(f"--format {format}: {saved.trial.id} {why}. Leave --format out.")
    if reason := chosen.refusal(saved):
        raise InputError(reason)
    alone = chosen.only_file if to.suffix == Path(chosen.only_file or "").suffix and not to.is_dir() else None
    refuse_taken(to)
    if not is_config:
        storage.fetch(str(saved.trial.model_dir))
    check, cost, widened = None, None, list[str]()
    with staging(to) as written:
        if isinstance(chosen, ModelFormat):
            from trainables.models.reference_pass import checking_on

            with checking_on(saved.manifest.sweep.resources.asked_device):
                chosen, check, widened = _write_checked(chosen, saved, written, quantize)
                cost = chosen.quantize(saved, written)
            if (written / "sweepwright.json").exists() and saved.data.has_questions:
                save_templates(saved.manifest.sweep.data_spec, written)
            card = model_card(saved, chosen, check, cost, widened)
            (written / "README.md").write_text(card, encoding="utf-8")
        else:
            chosen.write(saved, written)
        notes = [*widened, *chosen.notes(saved), *remove_paths(saved, written, to)]
        path = deliver(written / alone if alone else written, to)
    if path != to:
        notes.append(f"{to} was taken while the export was written, so the export is {path}.")
    return Exported(
        path=path,
        trial=saved.trial.id,
        format=format,
        check=check,
        quantization=cost,
        notes=[*notes, *filter(None, [warning_on(results, saved.trial)])],
        next_command=chosen.next_command(saved, path),
    )


def _write_checked(
    chosen: ModelFormat, saved: SavedTrial, folder: Path, quantize: str | None
) -> tuple[ModelFormat, LossCheck, list[str]]:
    """Write the model, in a wider type if its own loses what was learned.

    Returns the format and notes too.
    """
    import transformers

    from trainables.models.reloading import read_note

    transformers.utils.logging.disable_progress_bar()
    read_note(saved.weights)  # refuses a folder that is not ours
    tried: list[str] = []
    while True:
        chosen.write(saved, folder)
        check, dtype = chosen.check(saved, folder), chosen.dtype(saved)
        if not check.damage and not check.shortfall:
            return (
                chosen,
                check,
                [f"The weights are in {dtype}, and must be loaded so: {'; '.join(tried)}."] if tried else [],
            )
        if check.damage or not (wider := dtype and saved.wider_than(dtype)):
            why = check.damage or f"It {check.shortfall}."
            raise SweepError(f"The export is not {saved.trial.id}'s model, and was not kept. {why}")
        tried.append(f"in {dtype} the model {check.shortfall}")
        chosen = cast(ModelFormat, chosen.with_options(wider, quantize))
        shutil.rmtree(folder)  # ours alone: it is not yet where the user asked for it
        folder.mkdir()


def _precision(dtype: str | None) -> Precision | None:
    for short, full in TORCH_TYPES.items():
        if dtype and dtype.lower() in (short, full):
            return short
    if dtype is not None:
        raise InputError(f"--dtype {dtype} is not a type. Choose from: {', '.join(TORCH_TYPES)}.")
    return None


def _built_in_trial(results: Results, wanted: str | None, folder: str) -> Trial:
    if results.final and results.final.trial and wanted == results.final.trial.id:
        return results.final.trial
    if results.has_references_alone:
        raise InputError(f"The sweep in {folder} only compares references, so it has no model of its own.")
    if not (trial := trial_named(results, wanted) if wanted else default_trial(results)):
        raise InputError(f"No trial in {folder} has finished, so it has no model.")
    if not results.kind_of(trial).export_format:
        raise InputError(
            f"{results.trainer} trained {trial.id}, so what it saved is in {folder}/{trial.folder}/output."
        )
    return trial


def trial_with_model(results: Results, wanted: str | None, folder: str) -> Trial:
    trial = _built_in_trial(results, wanted, folder)
    if isinstance(trial, FinalTrial) and not trial.model_dir:
        raise InputError(f"{trial.id} has not finished, so it has no model. Resume the sweep.")
    if not trial.model_dir:
        kept = ", ".join(other.id for other in results.trials if other.model_dir) or "none"
        why = "its weights were not kept" if trial.status == "finished" else f"its status is {trial.status}"
        raise InputError(
            f"{trial.id} has no model: {why}. Trials with one: {kept}. "
            f"To train it again: sweepwright train {shlex.quote(folder)} --trial {trial.id}"
        )
    return trial
