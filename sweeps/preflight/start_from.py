"""`search.start_from`: a sweep on new data takes over what an earlier sweep found.

`with_earlier_sweep` writes that into the sweep file's document, so that everything later sees a plain sweep.
`task_of` keeps the earlier sweep's training rows out of the held-out splits.
"""

import json
from pathlib import Path
from typing import Any

from sweeps.config.document import Document, Location, parse
from sweeps.config.references import PREVIOUS
from sweeps.config.sweep import Sweep
from sweeps.preflight.existing_models import EarlierSweep
from sweeps.wording import listed, named_setting
from trainables.data.finetune.earlier import Place
from trainables.data.readers.reading import Reading
from trainables.data.readers.sources import read_rows
from trainables.settings import LENGTHS, flat, nested
from trainables.storage.remote import is_uri
from trainables.tasks import TASKS
from trainables.tasks.finetune import Finetune
from trainables.tasks.task import Task

START_FROM = "search.start_from"
_INHERITED = {
    "model",
    "revision",
    "trust_remote_code",
    "data",
    "train",
    "metrics",
    "max_new_tokens",
    "labels",
}
_OF_SEARCH = {"objective", "min_difference", "require", "final_run"}


def task_of(sweep: Sweep, base: Path) -> Task:
    """Return the task that splits and tokenizes the sweep's rows."""
    if not sweep.search.start_from:
        return TASKS[sweep.task]
    return Finetune(EarlierSweep(sweep.search.start_from, base, START_FROM).rows)


def with_earlier_sweep(document: Document, base: Path) -> None:
    """Give the document the earlier sweep's choice as an arm, and its model as a reference.

    A document without arms also takes from the earlier sweep whatever else it leaves out.
    """
    tree = document.tree
    search = tree.get("search")
    name = search.get("start_from") if isinstance(search, dict) else None
    if not isinstance(name, str) or name.lower() == "none":
        return
    earlier = EarlierSweep(name, base, START_FROM)

    def fill(at: Location, value: Any) -> None:
        """Write `value` wherever the document has nothing."""
        section = tree
        for key in at[:-1]:
            if not isinstance(section := section.setdefault(str(key), {}), dict):
                return
        if isinstance(value, dict) and len(at) == 1:
            for key, entry in value.items():
                fill((*at, key), entry)
        elif at[-1] not in section:
            section[str(at[-1])] = parse(json.dumps(value, ensure_ascii=False), document, at, name)

    for key in [key for key, value in tree.items() if value is None and key in Sweep.model_fields]:
        del tree[key]
    if "arms" not in tree:
        inherited = _content(earlier)
        if isinstance(tree.get("train"), dict) and tree["train"].keys() & {*LENGTHS}:
            inherited["train"] = {k: v for k, v in inherited.get("train", {}).items() if k not in LENGTHS}
        if "model" in tree:
            inherited.pop("revision", None)
        for key, value in inherited.items():
            fill((key,), value)
    fill(("references", PREVIOUS), {"model": name})
    choice = earlier.results.trial(str(earlier.results.best))
    fill(("arms", choice.arm), earlier.manifest.sweep.model_dump(mode="json")["arms"][choice.arm])
    if isinstance(tree["arms"], dict):
        _begin_at_choice(document, earlier)


def _content(earlier: EarlierSweep) -> dict[str, Any]:
    """Return the earlier sweep as a file would have it, with paths that hold from any folder."""
    sweep, base = earlier.manifest.sweep, earlier.manifest.base
    content = sweep.model_dump(mode="json", exclude_defaults=True, include=_INHERITED)
    content["metrics"] = [metric.model_dump(mode="json") for metric in sweep.metrics]
    content["search"] = sweep.search.model_dump(mode="json", include=_OF_SEARCH)
    content["references"] = {
        name: spec.model_dump(exclude_none=True)
        for name, spec in sweep.references.items()
        if spec and spec.method
    }
    if source := earlier.manifest.models.sources.get(str(sweep.model)):
        content["model"] = source.name if source.revision else _located(source.name, base)
        content |= {"revision": source.revision} if source.revision else {}
    data = content["data"]
    data |= {"eval": sweep.data_spec.model_dump(mode="json")["eval"], "test": data.get("test")}
    data |= {
        split: _located(data[split], base) for split in ("train", "eval", "test", "retain") if split in data
    }
    # Longer rows may have come, so a length that was chosen for the earlier ones is chosen again.
    if "train.max_length" in earlier.manifest.implied:
        content["train"].pop("max_length")
    return content


def _located(source: Any, base: Path) -> Any:
    if isinstance(source, list):
        return [_located(part, base) for part in source]
    if isinstance(source, dict) and "path" in source:
        return source | {"path": _located(source["path"], base)}
    is_local = isinstance(source, str) and not is_uri(source) and ("*" in source or (base / source).exists())
    return str(base / source) if is_local else source


def _begin_at_choice(document: Document, earlier: EarlierSweep) -> None:
    """Leave out the arms that lost, and fix what the choice's arm searched at the values that it found.

    With a number of trials, or on another model, those values are only the arm's baseline.
    """
    tree, then = document.tree, earlier.manifest.sweep
    choice = earlier.results.trial(str(earlier.results.best))
    arms = tree["arms"]
    lost = [arm for arm in arms if arm != choice.arm and arm in then.arms]
    for arm in lost:
        del arms[arm]
    if not isinstance(own := arms[choice.arm] or {}, dict):
        return
    shared = tree["train"] if isinstance(tree.get("train"), dict) else {}
    given = flat(shared) | flat({name: value for name, value in own.items() if name != "baseline"})
    found = {
        name: choice.point[name]
        for name in earlier.results.arms[choice.arm].searched
        if name in choice.point and (name not in given or isinstance(given[name], dict))
    }
    at = ("arms", choice.arm)
    written = parse(json.dumps(nested(found), ensure_ascii=False), document, at, earlier.name)
    models = (then.model, _located(then.model, earlier.manifest.base))
    is_searched = tree["search"].get("trials") not in (None, "auto") or tree.get("model") not in models
    if not is_searched:
        own = {name: value for name, value in own.items() if name != "baseline"}
        written |= (
            {"options": own["options"] | written["options"]}
            if "options" in own and "options" in written
            else {}
        )
    arms[choice.arm] = own | ({"baseline": written} if is_searched and found else written)
    settings = " ".join(named_setting(name, value) for name, value in found.items()) or "its settings"
    said = f"{choice.arm} begins at" if is_searched else f"{choice.arm} is trained once, at"
    document.warnings.append(
        f"{said} {settings}, as found in {earlier.name}."
        + ("" if is_searched else " search.trials=4 would search around that.")
        + (f" {listed(lost)} lost there, and {'are' if lost[1:] else 'is'} left out." if lost else "")
    )


def sources_with(path: Path, name: str) -> Any:
    """Return `data.train` for a new file: the earlier sources and then it, or it alone if it has them."""
    earlier = EarlierSweep(name, Path.cwd(), START_FROM)
    spec, rows = earlier.rows.spec, earlier.rows
    before = _content(earlier)["data"]["train"]
    before = before if isinstance(before, list) else [before]
    read = read_rows(spec.mapped(str(path)), Path(), Reading(spec.encoding, skip_broken=True))
    known = int((rows.places((row for _, row in read), None) == Place.TRAIN).sum())
    is_whole = str(path) in before or 2 * known > rows.trained_rows
    return str(path) if is_whole else [*before, str(path)]
