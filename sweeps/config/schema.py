"""The JSON Schema of a sweep file, for editors. `python -m sweeps.config.schema` writes it again.

It is made from the models that check a sweep file. They convert text by the type of its key, which a schema
cannot say, so each type is widened here by the other spellings that it takes.
"""

import json
from pathlib import Path
from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from search_spaces.distributions import KINDS
from sweeps.config.sweep import Sweep
from trainables.fields import NoneByName
from trainables.losses import PREFERENCE_LOSSES
from trainables.methods import METHODS
from trainables.models.families import ARCHITECTURES
from trainables.optimizers import OPTIMIZERS
from trainables.references import REFERENCES
from trainables.scoring.metrics import LOSSES, TASK_METRICS
from trainables.settings import Settings
from trainables.tasks import TASKS

SCHEMA = Path(__file__).with_name("sweep.schema.json")
Schema = dict[str, Any]

_NULL: Schema = {"type": "null"}
_OWN: Schema = {"type": "string", "pattern": ":"}  # module:name
_NUMBER_AS_TEXT = r"^[0-9.]+([eE][-+]?[0-9]+|%)?$"  # YAML 1.1 takes 1e-4 for text
_DURATION: Schema = {"type": "string", "pattern": r"^(\d+(\.\d+)? ?(s|m|min|h|d) ?)+$"}


class _Lenient(GenerateJsonSchema):
    def int_schema(self, schema: Any) -> Schema:
        return super().int_schema(schema) | {"type": ["integer", "string"], "pattern": _NUMBER_AS_TEXT}

    def float_schema(self, schema: Any) -> Schema:
        return super().float_schema(schema) | {"type": ["number", "string"], "pattern": _NUMBER_AS_TEXT}

    def function_before_schema(self, schema: Any) -> Schema:
        plain = super().function_before_schema(schema)
        takes_none = schema["function"]["function"] is NoneByName.func
        return _any_of(plain, {"enum": ["none", "off", False]}) if takes_none else plain

    def default_schema(self, schema: Any) -> Schema:
        """Without the default: a left-out `lr` is searched, and other defaults depend on the task."""
        return self.generate_inner(schema["schema"])

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def model_schema(self, schema: Any) -> Schema:
        """Without the class's docstring, which is for those who read the code."""
        return {key: value for key, value in super().model_schema(schema).items() if key != "description"}


def _any_of(*schemas: Schema) -> Schema:
    members = [member for schema in schemas for member in schema.get("anyOf", [schema])]
    return {"anyOf": [member for n, member in enumerate(members) if member not in members[:n]]}


def _object(properties: Schema) -> Schema:
    return {"type": ["object", "null"], "properties": properties, "additionalProperties": False}


def _reference(name: str) -> Schema:
    return {"$ref": f"#/definitions/{name}"}


def _one_or_list(item: Schema) -> Schema:
    return _any_of(item, {"type": "array", "items": item})


def _searchable(name: str) -> Schema:
    """A value, or a distribution of such values."""
    value = _reference(f"setting.{name}")
    values = {"additionalProperties": {"type": "array", "items": value}}
    return _any_of(value, {"allOf": [_reference("distribution"), values]})


def _of(model: Any) -> Schema:
    return dict(model.model_json_schema(ref_template="#/definitions/{model}", schema_generator=_Lenient))


def sweep_schema() -> Schema:
    schema, settings = _of(Sweep), _of(Settings)["properties"]
    definitions, keys = schema.pop("$defs"), schema["properties"]

    options = {"options": settings.pop("options")}
    settings["method"] = _any_of({"enum": list(METHODS)}, _OWN)
    settings["optimizer"] = _any_of({"enum": list(OPTIMIZERS)}, _OWN)
    settings["loss"] = {"enum": list(PREFERENCE_LOSSES)}
    settings["architecture"] = {"enum": list(ARCHITECTURES)}
    kinds = _object({kind: {"type": "array"} for kind in KINDS})
    definitions["distribution"] = kinds | {"type": "object", "minProperties": 1, "maxProperties": 1}
    definitions |= {f"setting.{name}": value for name, value in settings.items()}
    definitions |= {f"searchable.{name}": _searchable(name) for name in settings}
    fixed = {name: _reference(f"setting.{name}") for name in settings} | options
    searchable = {name: _reference(f"searchable.{name}") for name in settings} | options
    keys["train"] = _object(searchable)
    keys["arms"]["additionalProperties"] = _object(searchable | {"baseline": _object(fixed)})

    keys["arms"]["minProperties"] = 1

    good = {"type": "object", "minProperties": 1, "maxProperties": 1}
    definitions["DataSpec"]["properties"]["good"] = _any_of(good, {"const": "all"}, _NULL)

    definitions["ReferenceSpec"]["properties"]["method"] = {"enum": list(REFERENCES)}
    keys["references"] = _any_of(keys["references"], {"enum": ["none", "off", False]})

    keys["task"] = {"enum": list(TASKS)}
    del definitions["MetricSpec"]["required"]  # a function names its metric
    of_tasks = [metric.name for task in TASKS.values() for metric in (*task.metrics, *task.observed)]
    del definitions["Search"]["properties"]["decide_by"]
    for_finalists = keys.pop("finalist_metrics")["items"]["anyOf"]
    keys["metrics"] = _one_or_list(
        _any_of({"enum": [*TASK_METRICS, *LOSSES, *of_tasks]}, _reference("MetricSpec"), *for_finalists)
    )
    definitions["Mix"] = _one_or_list(_any_of({"type": "string"}, _reference("Part")))
    definitions["Part"]["properties"]["data_files"] = _one_or_list({"type": "string"})
    definitions["HubSource"]["properties"]["data_files"] = _one_or_list({"type": "string"})
    definitions["RowMapping"]["properties"]["fields"]["additionalProperties"] = _one_or_list(
        {"type": "string"}
    )
    search = definitions["Search"]["properties"]
    definitions["Requirement"] = _any_of({"type": "string", "pattern": r"^\s*[<>]"}, _NULL)
    search["objective"] = _one_or_list({"type": "string"})
    search |= {name: _any_of(search[name], _DURATION) for name in ("time_limit", "finish_in")}
    # A key with nothing under it is a key left out, and the name is the file's.
    keys |= {name: _any_of(value, _NULL) for name, value in keys.items() if name not in ("arms", "train")}
    schema |= {"title": "Sweepwright sweep file", "definitions": definitions}
    del schema["required"]
    starts = {"required": ["search"], "properties": {"search": {"required": ["start_from"]}}}
    schema["anyOf"] = [{"required": ["arms"]}, {"required": ["references"]}, starts]
    return {"$schema": "http://json-schema.org/draft-07/schema#", **schema}


def _has_keys(key: str, value: object) -> bool:
    return isinstance(value, dict) and (
        key in ("properties", "definitions") or "properties" in json.dumps(value)
    )


def _written(section: Schema, indent: str = " ") -> str:
    """A line for each key, so that a small change to the models is a small one to the file."""
    lines = (
        f"{indent}{json.dumps(key)}: "
        + (_written(value, indent + " ") if _has_keys(key, value) else json.dumps(value))
        for key, value in section.items()
    )
    return "{\n" + ",\n".join(lines) + f"\n{indent[1:]}}}"


if __name__ == "__main__":
    SCHEMA.write_text(_written(sweep_schema()) + "\n", encoding="utf-8")
