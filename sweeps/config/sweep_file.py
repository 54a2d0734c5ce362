"""From a sweep file, a recipe's name or a mapping to a checked `Sweep`, or to a list of its mistakes.

`read_sweep` parses the YAML into a `Document`, which remembers each key's line, and applies the overrides.
The checks then note every mistake on the document, so that the user gets them all at once.
"""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel, ValidationError

from sweeps.config.document import Document, Location, parse, problem_of, read_document
from sweeps.config.hints import choice_hint, key_hint
from sweeps.config.objects import Objects
from sweeps.config.overrides import Overrides, apply_override, as_strings
from sweeps.config.sections import typed_section, typed_template_options
from sweeps.config.sweep import Search, Sweep
from trainables.errors import InputError, MissingFileError, suggestion
from trainables.scoring.metrics import METRICS, TASK_METRICS
from trainables.scoring.metrics.recorded import ANSWERS_PER_SECOND, OF_SERVING, RETAIN_LOSS, TRAIN_SECONDS
from trainables.tasks import TASKS
from trainables.tasks.finetune import FINETUNE

SweepSource = str | Path | Mapping[str, Any]


@dataclass(frozen=True)
class FinalRun:
    """What `sweepwright finish` adds to the sweep file that it makes."""

    trial: str  # whose settings these are
    tokens: dict[str, Path]  # by model: prepared already, with the held-out rows of that trial's sweep
    untrained: dict[str, dict[str, float]]  # by model: that sweep's scores before training


@dataclass(frozen=True)
class SweepFile:
    sweep: Sweep
    base: Path  # what relative paths start from
    document: Document
    final: FinalRun | None = None


def read_sweep(
    source: SweepSource, overrides: Overrides = (), complete: Callable[[Document, Path], None] | None = None
) -> SweepFile:
    """`complete` may add to the document before it is checked. It also gets the folder of the paths."""
    if isinstance(source, Mapping):
        document, base, name = Document("sweep"), Path.cwd(), "sweep"
        objects = Objects(base)
        text = json.dumps(objects.named(source), default=str, ensure_ascii=False)
        document.tree = parse(text, document, (), "sweep")
    else:
        path = _locate(source)
        document, base, name = read_document(path), path.parent.absolute(), path.stem
        objects = Objects(base)
    for override in as_strings(objects.named(overrides)):
        with document.noting(()):
            apply_override(document, override)
    if complete:
        complete(document, base)
    return SweepFile(_checked(document, name), base, document)


def _locate(source: str | Path) -> Path:
    path = Path(source).expanduser()
    if path.is_file():
        return path
    if str(source) in recipes():
        return recipe_path(str(source))
    if path.is_dir():
        raise InputError(f"{source} is a folder. Give a sweep file or a recipe's name.")
    hint = "" if path.suffix else f" {suggestion(str(source), recipes())}"
    raise MissingFileError(f"{source}: no such sweep file or recipe.{hint}")


def _checked(document: Document, name: str) -> Sweep:
    # A section with nothing under it is a section left out.
    tree: dict[str, Any] = {"name": name} | {
        k: v for k, v in document.tree.items() if v is not None or k not in Sweep.model_fields
    }
    if isinstance(tree.get("arms"), dict):
        tree["arms"] = {arm: {} if given is None else given for arm, given in tree["arms"].items()}
    if "data" in tree:
        tree["data"] = typed_template_options(tree["data"], document)
    sweep = _valid_part(tree, document)
    if not sweep.arms and not any(sweep.references.values()):
        document.note(("arms",), " is empty. Give it an arm." if "arms" in tree else " is missing.")
        document.doubt(("model",))  # the arms might have named it
    elif not sweep.arms and sweep.finalist_metrics:
        name = sweep.finalist_metrics[0].name
        document.note(("metrics",), f" has {name}, which scores only arms. Remove it, or add an arm.")
    if not {"data", "trainer"} & set(tree) and not document.doubts(("data",), ("trainer",)):
        document.note(("data",), " is missing.")
    for arm in sweep.arms:
        if not re.fullmatch(r"\w[\w+-]{0,39}", arm):
            document.note(("arms", arm), " names folders too: use up to 40 letters, digits, _, + and -.")
    typed = {
        "train": typed_section(sweep.train, sweep, document, ("train",)),
        "arms": {
            arm: typed_section(given, sweep, document, ("arms", arm)) for arm, given in sweep.arms.items()
        },
    }
    sweep = sweep.model_copy(update=typed | {"search": _timed(sweep.search, document)})
    if not document.doubts(("task",), ("trainer",)):  # they decide what the other sections may hold
        _check_across_sections(sweep, document)
    document.refuse_mistakes()
    _warn_of_template_slips(sweep, document)
    return sweep


def _timed(search: Search, document: Document) -> Search:
    """Allow one kind of time limit only.

    Under `finish_in`, time decides the trials, so raise their default.
    """
    if search.finish_in and search.time_limit:
        document.note(("search", "finish_in"), " and time_limit both limit the time. Keep one.")
    return search


def _valid_part(tree: dict[str, Any], document: Document) -> Sweep:
    """The sweep without the entries that are noted as mistakes, so that the rest can be checked too."""
    try:
        return Sweep.model_validate(tree)
    except ValidationError as failure:
        faulty = set(note_mistakes(failure, Sweep, tree, document))
    sections = {at[0] for at in faulty}
    rest = {key: value for key, value in tree.items() if key not in sections}
    for section in ("arms", "search", "resources", "tracking"):  # their entries do not depend on each other
        if isinstance(tree.get(section), dict):
            wrong = {at[1] for at in faulty if at[0] == section and at[1:]}
            rest[section] = {key: value for key, value in tree[section].items() if key not in wrong}
    if not rest.get("arms") and (tree.get("arms") or "references" in sections):
        rest["arms"] = {"any": {}}
        document.doubt(("model",))  # the arms might have named it
    return Sweep.model_validate({"name": "any"} | rest)


def _warn_of_template_slips(sweep: Sweep, document: Document) -> None:
    for key in ("system", "prompt", "completion"):
        template = getattr(sweep.data, key, None) or ""
        if doubled := re.search(r"(?<!\{)\{\{ *(\w[\w -]*?) *\}\}", template):
            document.warn(
                ("data", key),
                f" has {doubled[0]}, which puts braces and that word in every row. "
                f"For the row's field, write {{{doubled[1]}}}.",
            )
        if "\\n" in template:
            document.warn(
                ("data", key),
                " has a backslash and an n, as two characters. "
                "For a line break, write the template in double quotes.",
            )


def _check_across_sections(sweep: Sweep, document: Document) -> None:
    if sweep.trainer:
        _check_for_trainer(sweep, document)
    else:
        _check_for_loop(sweep, document)
    _check_proxy(sweep, document)
    _check_references(sweep, document)
    if not document.doubts(("metrics",), ("data",)):
        _check_requirements(sweep, document)
        _check_judge(sweep, document)
    for_finalists = [one.metric for one in sweep.finalist_metrics]
    names = [*(metric.name for metric in sweep.metrics), *for_finalists]
    if len(set(names)) < len(names):
        document.note(("metrics",), " has two entries of the same name.")
    if sweep.data and sweep.data.retain and RETAIN_LOSS.name in names:
        document.note(("metrics",), f": data.retain gives {RETAIN_LOSS.name}. Give yours another name.")
    for objective in sweep.search.objective:
        if objective == RETAIN_LOSS.name and objective not in sweep.directions() and not sweep.trainer:
            if not document.doubts(("data",)):
                document.note(("search", "objective"), f": {objective} needs data.retain, a file or auto.")
        elif objective in for_finalists:
            remedy = "Put it first, or" if sweep.judge and objective == sweep.judge.metric else "Instead,"
            document.note(
                ("search", "objective"),
                f": only finalists are scored by {objective}. {remedy} give it a bar in search.require.",
            )
        elif objective not in sweep.directions() and not document.doubts(("metrics",)):
            document.note(
                ("search", "objective"),
                f": {objective} is not measured. "
                + (
                    f"If your trainer returns it: metrics: [{{name: {objective}, direction: max}}], or min. "
                    if sweep.trainer
                    else "A task metric must be listed under metrics too. "
                )
                + choice_hint(objective, sweep.directions()),
            )


def _check_requirements(sweep: Sweep, document: Document) -> None:
    measured = sweep.directions()
    if sweep.trainer:
        returned = {*sweep.search.objective, *(metric.name for metric in sweep.metrics), TRAIN_SECONDS.name}
        measured = {name: direction for name, direction in measured.items() if name in returned}
    else:
        measured |= {c.name: c.direction for c in OF_SERVING if sweep.metrics or c is not ANSWERS_PER_SECOND}
    own = {metric.name for metric in sweep.metrics if sweep.trainer or not metric.is_built_in}
    for_finalists = dict.fromkeys((one.metric for one in sweep.finalist_metrics), "max")
    measured, own = measured | for_finalists, own | for_finalists.keys()
    for name, requirement in sweep.search.require.items():
        at = ("search", "require", name)
        if name not in measured:
            if sweep.trainer:
                hint = f"If your trainer returns it: metrics: [{{name: {name}, direction: max}}], or min."
            elif name == RETAIN_LOSS.name:
                hint = "It needs data.retain, a file or auto."
            elif name in TASK_METRICS or name == ANSWERS_PER_SECOND.name:
                hint = (
                    f"List {name if name in TASK_METRICS else 'a metric that scores answers'} under metrics."
                )
            else:
                hint = choice_hint(name, measured)
            document.note(at, f" is not measured. {hint}")
        elif flaw := requirement.flaw(measured[name], None if name in own else METRICS[name].bounds):
            document.note(at, f" {flaw}")
    if sweep.search.require and not sweep.search.most_seeds:
        document.note(("search", "require"), " is judged on fresh seeds, and search.seeds is 0. Allow some.")


def _check_judge(sweep: Sweep, document: Document) -> None:
    against = sweep.judge and sweep.judge.against
    if against and not sweep.references.get(against) and not document.doubts(("references",)):
        document.note(("metrics",), f": the judge is against {against}, which is not under references.")
    if sweep.search.decide_by and not sweep.judge:
        document.note(("search", "objective"), ": judge needs a judge under metrics.")
    elif sweep.search.decide_by and not sweep.search.most_seeds:
        document.note(("search", "seeds"), " is 0, so there is no verdict for the judge to decide.")


def _check_proxy(sweep: Sweep, document: Document) -> None:
    if (proxy := sweep.search.proxy) is None:
        return
    problems = [problem for arm in sweep.arms for problem in proxy.blind_spots(arm, sweep.space(arm))]
    if not sweep.search.most_seeds:
        problems.append("with search.seeds: 0, the real thing would never be trained. Allow a seed or more.")
    if sweep.search.finish_in:
        problems.append("its speed tells search.finish_in nothing of the real trials. Use search.time_limit.")
    if proxy.model and not TASKS[sweep.task].starts_from_model:
        problems.append(f"task: {sweep.task} starts from no model. Give the proxy only steps.")
    for problem in problems:
        document.note(("search", "proxy"), f": {problem}")


def _check_references(sweep: Sweep, document: Document) -> None:
    used = [("references", name) for name, spec in sweep.references.items() if spec]
    for at in [*used, *([("search", "start_from")] if sweep.search.start_from else [])]:
        if not sweep.kind.is_prepared or sweep.task != FINETUNE.name:
            other = "trainer" if sweep.trainer else f"task: {sweep.task}"
            document.note(at, f" is for fine-tuning. Remove it, or {other}.")
        elif at in used and at[1] in sweep.arms:
            document.note(at, " has the name of an arm. Give it another.")


def _check_for_loop(sweep: Sweep, document: Document) -> None:
    if not TASKS[sweep.task].starts_from_model:
        for key in ("model", "revision", "metrics", "labels"):
            if getattr(sweep, key):
                document.note((key,), f" is for fine-tuning. Remove it, or task: {sweep.task}.")
    elif None in sweep.values_of("model") and not document.doubts(("model",)):
        purpose = (
            " to fine-tune"
            if sweep.arms
            else ", whose tokenizer measures the rows. Its weights are not needed"
        )
        document.note(("model",), f" is missing. Name a hub model or a folder{purpose}.")
    for metric in sweep.metrics:
        if not metric.function and not metric.is_built_in:
            document.note(
                ("metrics",), f": {metric.name} is not a metric. {choice_hint(metric.name, TASK_METRICS)}"
            )


_OWN_LENGTH = "Only the built-in loop can find its length with auto: give a number."


def _check_for_trainer(sweep: Sweep, document: Document) -> None:
    """Note as mistakes the keys that cannot be used with `trainer`."""
    unmet: dict[Location, tuple[object, str]] = {
        ("metrics",): (
            any(m.function for m in sweep.metrics) or sweep.finalist_metrics,
            "A trainer scores its own answers: return the score, and list it as "
            "{name: NAME, direction: max}.",
        ),
        ("resources", "workers"): (sweep.resources.workers > 1, "A trainer is called in one process."),
        ("resources", "max_memory"): (sweep.resources.max_memory, "A trainer's memory cannot be predicted."),
        ("tracking", "register"): (sweep.tracking.register, "A trainer hands over no model."),
        ("data", "retain"): (sweep.data and sweep.data.retain, "A trainer scores its own model."),
        ("train", "epochs"): (sweep.train.get("epochs") == "auto", _OWN_LENGTH),
        **{
            ("arms", arm, "epochs"): (given.get("epochs") == "auto", _OWN_LENGTH)
            for arm, given in sweep.arms.items()
        },
        ("revision",): (sweep.revision, "A trainer loads its own model: pass it under options."),
        ("labels",): (sweep.labels, "A trainer generates its own answers: pass them under options."),
        ("max_new_tokens",): (
            sweep.max_new_tokens,
            "A trainer generates its own answers: pass it under options.",
        ),
    }
    for location, (given, reason) in unmet.items():
        if given:
            document.note(location, f" does not go with trainer. {reason}")


FOLDER = Path(__file__).parents[1] / "recipes"


def recipes() -> dict[str, str]:
    """Each recipe's name and summary, which is the comment on its first line."""
    files = sorted(FOLDER.glob("*.yaml"))
    return {path.stem: path.read_text(encoding="utf-8").partition("\n")[0].lstrip("# ") for path in files}


def recipe_path(name: str) -> Path:
    if name not in recipes():
        raise InputError(f"There is no recipe {name}. {suggestion(name, recipes())}")
    return FOLDER / f"{name}.yaml"


_FOLLOWING = ("missing", "too_short")


def note_mistakes(
    failure: ValidationError, model: type[BaseModel], values: dict[str, Any], document: Document
) -> list[Location]:
    """One for each entry at fault. Returns their locations."""
    faulty: dict[Location, None] = {}
    # A misspelt key also makes the right one missing; the misspelling is the one to show.
    for error in sorted(failure.errors(), key=lambda error: error["type"] != "extra_forbidden"):
        location, known = _follow(model, values, error["loc"], error["type"] == "missing")
        if error["type"] == "extra_forbidden":
            document.note(location, f" is not a key here. {key_hint(document, location, known)}")
        # pydantic also reports each member of a union, and a list that its faulty items left too short.
        elif location not in faulty and not (error["type"] in _FOLLOWING and document.doubts(location)):
            document.note(location, problem_of(error))
        faulty[location] = None
    return list(faulty)


def _follow(model: Any, values: Any, path: Location, missing: bool) -> tuple[Location, list[str]]:
    """What of pydantic's `path` is in the file (it adds unions' members), and the keys allowed there."""
    location: list[str | int] = []
    known: list[str] = []
    for step in path:
        present = (
            step in values if isinstance(values, dict) else isinstance(values, list) and type(step) is int
        )
        if not present and not (missing and step == path[-1]):
            continue
        location.append(step)
        values = values[step] if present else None
        if isinstance(step, str) and (fields := _fields(model)):
            known, model = list(fields), fields[step].annotation if step in fields else None
    return tuple(location), known


def _fields(annotation: Any) -> dict[str, Any]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        root = annotation.model_fields.get("root")  # a list of sections has its items' keys
        return _fields(root.annotation) if root else annotation.model_fields
    return max(map(_fields, get_args(annotation)), key=len, default={})
