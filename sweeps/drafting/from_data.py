"""A sweep for a data file: how to read its rows, what to hold out, how to score, and what to compare."""

import math
import random
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from sweeps.config.overrides import ALTERNATIVES
from sweeps.config.sweep import Sweep
from sweeps.config.sweep_file import read_sweep
from sweeps.drafting import preferences
from sweeps.drafting.draft import ANY_MODEL, Draft, Request
from sweeps.drafting.metric_check import checked
from sweeps.drafting.roles import Roles, Table
from sweeps.folder.manifest import SweepManifest
from sweeps.preflight.suited import (
    FEWEST_ROWS,
    LONGEST,
    MOST_LONG_ANSWERS,
    MOST_TESTED,
    AnswerKind,
    answers_among,
    eval_share,
    kind_among,
    suited_length,
    verdict_share,
)
from sweeps.preflight.tuned_models import find_starting_model
from sweeps.wording import counted, listed
from trainables.data.finetune.conversations import as_turns
from trainables.data.finetune.preferences import refuse_pairs
from trainables.data.finetune.shapes import (
    Cells,
    Chat,
    Plain,
    Sample,
    Shape,
    Unusable,
    check_answered,
    recognise,
    shape_of,
)
from trainables.data.finetune.splits import RowReader, SampleReader
from trainables.data.finetune.tokens import Encoder
from trainables.data.preference.shapes import PreferenceReader
from trainables.data.readers.folders import file_format
from trainables.data.readers.reading import BrokenRow, Reading, Row
from trainables.data.readers.sources import read_rows
from trainables.data.spec import DataSpec
from trainables.data.templates import as_literal, find_field, placeholder
from trainables.errors import InputError
from trainables.estimates.outline import outline_of
from trainables.methods import METHODS
from trainables.models.loading import four_bit_settings
from trainables.references.embedding import EMBEDDING
from trainables.tasks.preference import PREFERENCE

_ARMS: dict[str, dict[str, Any]] = {
    "prompted": {"method": "prompt"},
    "lora": {"method": "lora"},
    "qlora": {"method": "lora", "quantization": "nf4"},
    "full": {"method": "full"},
}
_SAMPLED_ROWS = 4000
_ROWS_A_LABEL = 20  # that a limit on the training rows must leave
_LONGEST_HINT = 250  # bytes
_MOST_ROWS = {"train": 4000, "eval": 300, "test": MOST_TESTED}
_MOST_LONG_ROWS = {"eval": 200, "test": MOST_LONG_ANSWERS}  # each is generated, for every trial


def from_data(path: Path, request: Request, begun: Callable[[str], SweepManifest | None]) -> Draft:
    """With all the arms that suit the data. What the overrides say of the model and the rows is heeded.

    `begun` gives the sweep of that name, if one has begun. Its task and its splits are kept.
    """
    draft = Draft(f"A sweep on {path.name}. To run it: sweepwright run sweep.yaml", request)
    draft.set("name", path.name.partition(".")[0][:100] or "sweep")
    draft.set("task", "finetune")  # to hold its place
    draft.set("model", None, "a hub name or a folder")
    draft.set("data.train", str(path))
    given, encoder, context = _as_overridden(draft), None, math.inf
    arms = _ARMS
    count, rows, first_line = _sample(path, given.data_spec)
    earlier = begun(given.name)
    task = given.task if request.sets("task") else earlier and earlier.sweep.task
    names_columns = bool(request.inputs or request.answer)
    is_found = not (task or names_columns) and preferences.holds_preferences(rows, given.data_spec)
    if prefers := is_found or task == PREFERENCE.name:
        draft.set("task", PREFERENCE.name)
    else:
        del draft.tree["task"]
        with suppress(BrokenRow):  # tokenizing reports it
            refuse_pairs(first_line, rows[0], given.data_spec)
    draft.comments["data.train"] = counted(count, "row")
    if request.sets("model"):
        trusted = given.trust_remote_code
        source = find_starting_model(
            str(given.model), Path.cwd(), revision=given.revision, trust_remote_code=trusted, weights=False
        )
        config = outline_of(source).config.get_text_config()
        if stored := four_bit_settings(source):
            arms = {"prompted": _ARMS["prompted"], "qlora": _ARMS["qlora"] | stored}
        context = getattr(config, "max_position_embeddings", None) or context
        encoder = Encoder(source, lambda _: None, LONGEST, given.data_spec.template_options)

    if prefers:
        samples = _read_as_preferences(draft, path, rows, given.data_spec, encoder)
    else:
        if given.data_spec.completion is None:
            _read_as(draft, path, rows, given.data_spec, encoder)
        samples = _samples(path, rows, _as_overridden(draft).data_spec)
    if encoder and _thinks_in_vain(encoder, samples):
        draft.set("data.template_options", {"enable_thinking": False}, "the answers have no reasoning")
    kind = None if prefers else kind_among(samples)

    _hold_out(draft, count, kind, earlier.sweep.data if earlier else None)
    # A sweep that was drafted with a number of epochs keeps it, so that the same command still resumes.
    epochs = earlier.sweep.train.get("epochs", "auto") if earlier else "auto"
    draft.set("train.epochs", epochs)
    length = (
        "as long as the eval score improves" if epochs == "auto" else f"the earlier start's epochs, {epochs}"
    )
    draft.assume(f"Training goes on for {length}.", *(f"train.{n}" for n in ALTERNATIVES[0]))
    labels = kind.labels if kind else ()
    room = context - (kind.label_room if kind else 0)
    max_length, reason, _ = suited_length(samples, encoder, room)
    draft.set("train.max_length", max_length, reason)
    draft.assume(f"max_length is {max_length}: {reason}.", "train.max_length")
    if prefers:
        draft.tree["arms"] = draft.tree.pop("arms")  # last in the file
        return draft

    for arm, settings in arms.items():
        if kind or METHODS[settings["method"]].trains:
            draft.set(f"arms.{arm}", settings)
    hint = f"The possible answers are: {', '.join(labels)}."
    if labels and len(hint.encode()) <= min(_LONGEST_HINT, room - max_length):
        draft.set("arms.prompted.system", {"choice": [None, hint]})
    draft.comments["arms"] = "what is left out, such as lr and rank, is searched"
    if not request.sets("metrics"):
        _score(draft, kind, samples)
    return draft


def _hold_out(draft: Draft, count: int, kind: AnswerKind | None, began_with: DataSpec | None) -> int:
    """Returns about how many rows are left to train on."""
    shares = {"eval": eval_share(count), "test": verdict_share(count)}
    if count < FEWEST_ROWS:
        shares = {"eval": 0.15, "test": 0.2}
    for split in shares:
        if not draft.request.sets(f"data.{split}") and isinstance(
            was := getattr(began_with, split, 0), float
        ):
            shares[split] = was
    draft.set("data.eval", shares["eval"], "steers the search")
    draft.set("data.test", shares["test"], "only the verdict sees these")
    held_out = listed(f"{share:.0%} for {split}" for split, share in shares.items())
    draft.assume(f"Of {counted(count, 'row')}, it holds out {held_out}.", "data.eval", "data.test")
    shares["train"] = 1 - sum(shares.values())
    most = _MOST_ROWS | (_MOST_LONG_ROWS if kind and kind.is_long else {})
    for_labels = _ROWS_A_LABEL * kind.label_count if kind else 0
    most["train"] = max(most["train"], for_labels)
    draft.set("search.final_run", True, "end by training the choice on all the rows")
    own = [split for split in ("eval", "test") if draft.request.sets(f"data.{split}")]
    if limits := {split: n for split, n in most.items() if count * shares[split] > n and split not in own}:
        if "train" in limits:
            limits["train"] = _search_rows(count * shares["train"], for_labels, began_with)
        draft.set("data.limit", limits, "random samples, to keep trials short")
        each = listed(f"{n:,} {split}" for split, n in limits.items())
        draft.assume(f"To keep trials short, they use at most {each} rows.", "data.limit")
    return round(count * shares["train"])


def _search_rows(rows: float, fewest: int, began_with: DataSpec | None) -> int:
    """Return how many rows to search on: about a tenth, so that much of the time goes to the final run."""
    most = _MOST_ROWS["train"]
    tenth = min(max(int(round(rows / 10, -2)), most * 3 // 8), most)
    return (began_with and began_with.limit.train) or max(tenth, fewest)


def _score(draft: Draft, kind: AnswerKind | None, samples: list[Sample]) -> None:
    if not kind:
        draft.assume("The rows have no answers in words to score, so the arms are ranked by loss.")
        return
    kind, objection = checked(kind, answers_among(samples))
    draft.set("metrics", kind.metrics, f"the answers are {kind.what}")
    draft.assume(f"The answers are {kind.what}, so they are scored by {listed(kind.metrics)}.")
    if objection:
        draft.assume(objection)
    if kind.labels:
        draft.set("labels", "auto", "the model can answer only with one of them")
        meaning = {"method": EMBEDDING.name, "model": EMBEDDING.default_model}
        draft.set("references.meaning", meaning, "a cheap classifier for the model to beat, as tfidf is")
        if alike := kind.alike_labels:
            draft.assume(
                f"{listed(map(repr, alike))} count as different labels. If they are one, mend the rows."
            )
    if kind.is_objective:
        draft.set("search.objective", kind.metrics[0])
    draft.assume(
        f"Arms are ranked by {kind.metrics[0] if kind.is_objective else 'loss'}.", "search.objective"
    )


def _as_overridden(draft: Draft) -> Sweep:
    heeded = ("name", "task", "model", "revision", "trust_remote_code", "data")
    overrides = [one for one in draft.request.overrides if re.split("[=.]", one)[0] in heeded]
    return read_sweep(draft.tree | {"model": ANY_MODEL, "arms": {"any": {}}}, overrides).sweep


def _sample(path: Path, spec: DataSpec) -> tuple[int, list[Row], str]:
    """How many rows there are; some from all over the file, which may be sorted; and its first line."""
    reading = Reading(spec.encoding, spec.skip_broken, PreferenceReader(spec).expects)
    kept, chance, count, first = list[tuple[int, Row]](), random.Random(0), 0, ""
    for count, (location, row) in enumerate(read_rows(str(path), Path(), reading), 1):
        first = first or location
        if count <= _SAMPLED_ROWS:
            kept.append((count, row))
        elif (place := chance.randrange(count)) < _SAMPLED_ROWS:
            kept[place] = (count, row)
    if count < 3:
        raise InputError(f"{path} has {counted(count, 'row')}, too few to train on some and score on others.")
    return count, [row for _, row in sorted(kept, key=lambda pair: pair[0])], first


def _read_as(draft: Draft, path: Path, rows: list[Row], spec: DataSpec, encoder: Encoder | None) -> None:
    """By a known shape, or else by templates for the columns. A model with a chat template gets a chat."""
    chats, request = _chats(spec, encoder), draft.request
    shape = None if request.inputs or request.answer else recognise(rows[0], spec)
    if shape and not _is_only_text(shape, rows[0]):
        first = _samples(path, rows, spec)[0]
        prompt = _bare_prompt(first, encoder)
        if prompt and chats:
            draft.set("data.chat", True, "through the model's chat template")
        pair = _plain_pair(shape, rows[0])
        used = _account_for(draft, path, rows, SampleReader(spec), pair)
        runs_on = isinstance(first, Plain) and prompt[-1:].strip() and first.completion[0].strip()
        if chats or not runs_on:
            draft.assume(f"The rows are read as {shape.name}.")
            return
        # The shape would put nothing between the prompt and the answer.
        roles = Roles([*(name for name in used if name not in pair), pair[0]], pair[1], {})
    else:
        _refuse_headless_table(path, rows)
        roles = Table(path.name, rows, request, spec).choose()
    if roles.inputs:
        for key, template in _templates(roles, rows[0], chats).items():
            draft.set(f"data.{key}", template)
        draft.assume(f"The input is {listed(map(repr, roles.inputs))}, and the answer is {roles.answer!r}.")
    else:
        draft.set("data.completion", placeholder(roles.answer), "the model learns to continue such text")
        draft.assume(f"The column {roles.answer!r} is read as plain text.")
    _list_left_out(draft, roles.left_out)


def _plain_pair(shape: Shape, row: Row) -> list[str]:
    """Return the columns of the prompt and the answer, unless the shape has only one or they hold turns."""
    found = [next(filter(None, (find_field(name, row) for name in group))) for group in shape.needs]
    return found if len(found) == 2 and not any(as_turns(row[name]) for name in found) else []


def _account_for(
    draft: Draft, path: Path, rows: list[Row], reader: RowReader[Any], pair: Sequence[str] = ()
) -> list[str]:
    """List or ask about the columns that `reader` passes over. Return those with values that it reads."""
    shape, used, kept = reader.begin(str(path), rows[0]), set[str](), []
    for row in rows:
        with suppress(BrokenRow, Unusable):
            reader.read(cells := Cells(row))
            used |= cells.used
            kept.append(row)  # among these, a label that only says which rows to drop never changes
    if kept:
        _list_left_out(draft, Table(path.name, kept, draft.request, reader.spec).beside(used, shape, pair))
    return [name for name in rows[0] if name in used and any(row.get(name) for row in kept)]


def _list_left_out(draft: Draft, reasons: dict[str, str]) -> None:
    names = defaultdict(list)
    for name, reason in reasons.items():
        names[reason].append(repr(name))
    if each := "; ".join(f"{listed(found)} ({reason})" for reason, found in names.items()):
        draft.footer.append(f"Columns that are not used: {each}.")


def _refuse_headless_table(path: Path, rows: list[Row]) -> None:
    lines = [str(row["text"]) for row in rows if [*row] == ["text"]] if file_format(path) == ".txt" else []
    if sum("\t" in line.strip() for line in lines) > 0.9 * len(rows):
        raise InputError(
            f"{path.name} has tabs in its lines as a table does, and no header. Add a first line that names "
            "the columns, and end the file's name in .tsv. If it is plain text, add 'data.completion={text}'."
        )


def _read_as_preferences(
    draft: Draft, path: Path, rows: list[Row], spec: DataSpec, encoder: Encoder | None
) -> list[Sample]:
    """Also writes the arms, which depend on whether the rows are pairs."""
    if draft.request.inputs or draft.request.answer:
        raise InputError(
            "For preferences, name the columns in templates instead: data.prompt='{COLUMN}' and "
            "data.completion='{COLUMN}', with data.rejected='{COLUMN}' if a row has two answers."
        )
    first = preferences.answers_of(preferences.read_preferences(path, rows, spec))[0]
    is_bare = _bare_prompt(first, encoder) and preferences.has_own_prompt(rows[0], first)
    if is_bare and spec.completion is None and _chats(spec, encoder):
        draft.set("data.chat", True, "through the model's chat template")
    found = preferences.read_preferences(path, rows, _as_overridden(draft).data_spec)
    if spec.completion is None:
        _account_for(draft, path, rows, PreferenceReader(spec))
    preferences.write_arms(draft, found)
    return preferences.answers_of(found)


def _chats(spec: DataSpec, encoder: Encoder | None) -> bool:
    return (not encoder or bool(encoder.tokenizer.chat_template)) if spec.chat is None else spec.chat


def _bare_prompt(sample: Sample, encoder: Encoder | None) -> str:
    """Empty if it is a chat, or has been through a template already."""
    prompt = sample.prompt if isinstance(sample, Plain) else ""
    return (
        "" if encoder and any(token in prompt for token in encoder.tokenizer.all_special_tokens) else prompt
    )


def _is_only_text(shape: Shape, row: Row) -> bool:
    """As a `text` is, or a `conversation` that is a transcript. Another column may be its answer."""
    value = Cells(row).optional(*shape.needs[0])
    has_turns = not isinstance(value, str) or (shape.name != "text" and value.lstrip().startswith(("[", "{")))
    return len(shape.needs) == 1 and not has_turns


def _templates(columns: Roles, row: Row, chats: bool) -> dict[str, str]:
    lines = [f"{as_literal(name)}: {placeholder(name)}" for name in columns.inputs]
    is_part = columns.answer not in row
    answer = as_literal(columns.answer.partition(".")[0] if is_part else columns.answer)
    if not chats:
        return {"prompt": "\n".join([*lines, f"{answer}:"]), "completion": f" {placeholder(columns.answer)}"}
    return {
        "system": f"Reply with the {answer} for this, and nothing else.",
        "prompt": "\n".join(lines) if len(lines) > 1 else placeholder(columns.inputs[0]),
        "completion": placeholder(columns.answer),
    }


def _samples(path: Path, rows: list[Row], spec: DataSpec) -> list[Sample]:
    """Those that are usable. Tokenizing counts the others, or names them by their line."""
    shape, samples, problem = shape_of(str(path), rows[0], spec), [], ""
    for row in rows:
        try:
            check_answered(sample := shape.sample(Cells(row), spec))
            samples.append(sample)
        except (BrokenRow, Unusable) as error:
            problem = problem or str(error)
    if not samples:
        raise InputError(f"{path} has no usable rows: {problem.rstrip('.')}.")
    return samples


def _thinks_in_vain(encoder: Encoder, samples: list[Sample]) -> bool:
    turns = [turn for sample in samples if isinstance(sample, Chat) for turn in sample.turns]
    reasons = any(turn.get("reasoning") or "</think>" in turn["content"] for turn in turns)
    return bool(turns) and not reasons and "enable_thinking" in str(encoder.tokenizer.chat_template)
