"""A sweep's models and data: finding them, and checking that they suit its settings and metrics."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, cast

from search_spaces.coverage import Coverage
from search_spaces.space import Point
from sweeps.config.sweep import Sweep
from sweeps.config.sweep_file import SweepFile
from sweeps.folder.manifest import SweepManifest
from sweeps.preflight.start_from import task_of
from sweeps.preflight.tuned_models import find_starting_model
from trainables.data.examples import HeldOut, TrialData
from trainables.data.finetune.splits import sources_of
from trainables.data.readers.folders import file_format
from trainables.data.readers.reading import listed
from trainables.data.readers.sources import READERS, digest_of_files
from trainables.data.templates import find_field
from trainables.errors import InputError, MissingFileError
from trainables.estimates.outline import Outline
from trainables.models.source import ModelSource
from trainables.scoring.metrics import LOSSES, METRICS, TASK_METRICS
from trainables.scoring.metrics.recorded import BITS_PER_BYTE
from trainables.scoring.scores import check_metric
from trainables.settings import Settings
from trainables.storage.remote import is_uri
from trainables.tasks import TASKS


def find_models(file: SweepFile, earlier: SweepManifest | None, *, weights: bool) -> dict[str, ModelSource]:
    """Find each model that the sweep starts from, and fetch its weights only if `weights` is set.

    A sweep that was started before keeps the revisions that it pinned then, and each model's layout.
    """
    sweep = file.sweep
    pinned = {sweep.model: sweep.revision}
    if earlier:
        pinned |= {name: source.revision for name, source in earlier.models.sources.items()}
    return {
        name: find_starting_model(
            name,
            file.base,
            revision=pinned.get(name),
            trust_remote_code=sweep.trust_remote_code,
            weights=weights,
        ).model_copy(
            update={"layout": earlier.models.sources[name].layout}
            if earlier and name in earlier.models.sources
            else {}
        )
        for name in (sweep.models() if TASKS[sweep.task].starts_from_model and sweep.kind.is_prepared else [])
    }


def within_context(sweep: Sweep, configs: Mapping[str, Any]) -> Sweep:
    """Lower the default `max_length` to a model's shorter context, but refuse one that the user set."""
    for name, config in configs.items():
        context = getattr(config.get_text_config(), "max_position_embeddings", None)
        if context and "max_length" not in sweep.train and context < Settings().max_length:
            sweep = sweep.model_copy(update={"train": sweep.train | {"max_length": context}})
        if context and (longest := max(sweep.values_of("max_length"))) > context:
            raise InputError(f"max_length is {longest}, but {name} has a context of {context} tokens.")
    return sweep


def tokenize(sweep: Sweep, base: Path, models: Mapping[str, ModelSource]) -> dict[str, Path]:
    longest = max(sweep.values_of("max_length"))
    return task_of(sweep, base).prepare(sweep.data_spec, base, models, longest, prompts=sweep.needs_row_text)


def trainers_data_fingerprint(file: SweepFile) -> str:
    """Return a fingerprint of those data sources of a user's trainer that are local files.

    A trainer may read anything, so only a missing data file is refused.
    """
    files = []
    for split, source in (sources_of(file.sweep.data) if file.sweep.data else {}).items():
        if isinstance(source, str) and not is_uri(source) and "*" not in source:
            if (path := file.base / Path(source).expanduser()).is_file():
                files.append(path)
            elif file_format(path) in READERS and not path.exists():
                raise MissingFileError(
                    f"data.{split}: no such file: {path}. A path is relative to the sweep file."
                )
    return digest_of_files(files)[:24] if files else ""


def check_data(sweep: Sweep, base: Path, data: Mapping[str, TrialData]) -> list[str]:
    """Check that the tokenized data suits the objective and the metrics, and return notes on the scores."""
    task = TASKS[sweep.task]
    per_token = [
        task.answer_loss.name,
        *(name for name, loss in LOSSES.items() if not loss.compares_tokenizers),
    ]
    by_token = [name for name in sweep.search.objective if name in per_token]
    if by_token and len({tokens.tokenizer_fingerprint for tokens in data.values()}) > 1:
        other = BITS_PER_BYTE.name if BITS_PER_BYTE.name in task.losses else task.objective
        raise InputError(
            f"{' and '.join(data)} have different tokenizers, so their {by_token[0]} cannot be compared. "
            f"Set search.objective to {other} or a task metric."
        )
    notes: list[str | None] = []
    for tokens in data.values():
        notes += tokens.held_out_notes
        for loss_on in sweep.values_of("loss_on"):
            tokens.training(min(sweep.values_of("max_length")), loss_on)  # refuses a split with nothing left
    first = next(iter(data.values()))
    for split in first.splits[1:] if len(data) > 1 and BITS_PER_BYTE.name in task.losses else ():
        longest = max(sweep.values_of("max_length"))
        sizes = {
            name: int(one.scored_bytes(cast(HeldOut, split), longest).sum()) for name, one in data.items()
        }
        if len(set(sizes.values())) > 1:
            each = ", ".join(f"{name} {size:,}" for name, size in sizes.items())
            notes.append(
                f"The models are scored on different bytes of the {split} rows ({each}), "
                "so their bits_per_byte do not compare exactly."
            )
    if (shown := sweep.data_spec.show) and first.has_questions:
        fields = dict.fromkeys(name for question in first.questions("eval") for name in question.row)
        if missing := next((name for name in shown if find_field(name, fields) is None), None):
            raise InputError(f'data.show: the rows have no field "{missing}". They have: {listed(fields)}.')
    if sweep.metrics and not first.has_questions:
        raise InputError(
            f"metrics: {sweep.metrics[0].name} needs prompts to answer, and the data is plain text."
        )
    if any(sweep.references.values()) and not first.has_questions:
        raise InputError("references need prompts to answer, and the data is plain text. Remove them.")
    for metric in sweep.metrics:
        if metric.function and metric.name in METRICS and metric.name not in TASK_METRICS:
            notes.append(f"{metric.name} is your metric's name, so Sweepwright's own is train_{metric.name}.")
        notes.append(check_metric(metric, first.questions("eval"), base))
        if "test" in first.splits and sweep.search.seeds:
            note = check_metric(metric, first.questions("test"), base)
            notes.append(note and f"On the test split, {note}")
    return [note for note in dict.fromkeys(notes) if note]


def check_train_rows(manifest: SweepManifest, points: Iterable[Point]) -> None:
    """Refuses a sample that is larger than the train split, and a loss that the rows do not suit."""
    deciding = ("model", "train_rows", "max_length", "loss_on", "loss")
    if not manifest.sweep.kind.is_prepared:
        return
    samples = {tuple(map(p.get, deciding)): p for p in points if p.get("train_rows") or p.get("loss")}
    for point in samples.values():
        TASKS[manifest.sweep.task].training(manifest.open_data(point["model"], Path()), Settings.of(point))


def check_one_loss(file: SweepFile, coverages: Mapping[str, Coverage]) -> None:
    """Refuses to rank trials by a loss that is not the same function in all of them."""
    task, search = TASKS[file.sweep.task], file.sweep.search
    points = [point for coverage in coverages.values() for point in coverage.points]
    searched = {name for coverage in coverages.values() for name in coverage.searched()}
    varied = [
        n for n in sorted(task.loss_settings) if n in searched or len({p[n] for p in points if n in p}) > 1
    ]
    for key, names in (("objective", search.objective), ("require", search.require)):
        if varied and (name := next((name for name in names if name in task.losses), None)):
            raise file.document.error(
                ("search", key),
                f": {name} cannot compare trials that differ in {' and '.join(varied)}, since each has a "
                f"loss of its own. Use {task.objective}, or give all arms one value of each.",
            )


def check_embedding(name: str, model: Outline, tokens: TrialData) -> None:
    """Refuse data with a token id that the model's embedding has no row for.

    Only the ids in use count, since some published tokenizers have spare tokens beyond their embedding.
    """
    if (largest := tokens.largest_id()) >= (rows := model.embedding_rows):
        raise InputError(
            f"The tokenizer of {name} is larger than its embedding: the data has the token id {largest:,}, "
            f"and the embedding has {rows:,} rows. Use the model's own tokenizer or, if you added tokens, "
            "call resize_token_embeddings and save the model again."
        )


def check_targets(points: Iterable[Point], outlines: Mapping[str, Outline]) -> None:
    """Refuse `targets` that do not suit the model."""
    for model, targets in {(point["model"], point["targets"]) for point in points if "targets" in point}:
        outlines[model].targetable.chosen_layers(targets)
