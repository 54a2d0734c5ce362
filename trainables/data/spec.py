"""The `data` section of a sweep file. Importing this loads no heavy library."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    RootModel,
    SerializerFunctionWrapHandler,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_serializer,
    model_validator,
)

from trainables.data.templates import checked_template, fields_of, find_field
from trainables.fields import Checked, Count, Seed

_SLICE = re.compile(r"(-?\d+|-?\d+(\.\d+)?%)?:(-?\d+|-?\d+(\.\d+)?%)?")


def _none_as_null(value: object) -> object:
    return None if str(value).lower() == "none" else value


def _as_list(value: object) -> object:
    return [value] if isinstance(value, str) else value or []


def _good_values(value: object) -> object:
    if value in (None, "all"):
        return value
    if not isinstance(value, dict) or len(value) != 1 or next(iter(value.values())) in (None, []):
        raise ValueError(
            "give one field and the values that mark a good answer, as in {rating: [4, 5]}, or all"
        )
    ((name, good),) = value.items()
    return {name: [str(one) for one in (good if isinstance(good, list | tuple) else [good])]}


def _text_encoding(name: str) -> str:
    try:
        "a".encode(name)
    except LookupError:
        raise ValueError(f"{name} is not an encoding; examples are cp1251 and shift_jis") from None
    return name


def _template_options(options: dict[str, Any]) -> dict[str, Any]:
    given = ("messages", "tools", "documents", "add_generation_prompt", "bos_token", "eos_token")
    for name, value in options.items():
        if not re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII) or name.lower() in ("true", "false", "none"):
            raise ValueError(f"{name} cannot name a variable of a chat template")
        if name in given:
            raise ValueError(f"{name} comes from the rows and the tokenizer, and is not an option")
        items = value if isinstance(value, list | tuple) else [value]
        if not all(isinstance(item, str | int | float) for item in items):
            raise ValueError(f"{name} needs a value: true, false, a number, text or a list of these")
    return {name: list(value) if isinstance(value, tuple) else value for name, value in options.items()}


def _is_unset(value: object) -> bool:
    """Such a key is left out of the dump, by which stored sweeps are recognised and which a trainer gets."""
    return value in (None, ())


def _slice(text: str) -> str:
    if not _SLICE.fullmatch(text):
        raise ValueError('give a slice of rows or of percentages in quotes, such as ":500" or "80%:"')
    return text


def _count_or_share(value: object, _: ValidatorFunctionWrapHandler) -> int | float:
    text = str(value).strip()
    try:
        number = float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        number = 0.0
    if 0 < number < 1:
        return number
    if number < 1 or not number.is_integer() or text.endswith("%"):
        raise ValueError("give a number of rows, or a share above 0 and below 1")
    return int(number)


Names = Annotated[tuple[str, ...], BeforeValidator(_as_list)]
Template = Annotated[str, AfterValidator(checked_template)]
# The first template whose columns are all filled in is taken, and otherwise the last.
Choices = Annotated[
    tuple[Template, ...],
    Field(min_length=1),
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
]


class _Sparse(Checked):
    """Settings that are stored without their defaults, so that a later key changes no fingerprint."""

    @model_serializer(mode="wrap")
    def _given(self, handler: SerializerFunctionWrapHandler) -> Any:
        fields, dumped = type(self).model_fields, handler(self)
        return {key: value for key, value in dumped.items() if getattr(self, key) != fields[key].default}


class RowMapping(_Sparse):
    """Says how a row of the user's becomes a row in a known shape. `readers/mapping.py` applies it."""

    fields: dict[str, Choices] = Field(default={})  # the new row has these fields and no others
    turns: dict[str, str] = Field(default={})  # a turn's key, and what the rows call it
    roles: dict[str, str] = Field(default={})  # what the rows call a speaker, and its role
    default_system: str | None = None
    drop_system: bool = False
    last_answer_only: bool = False

    @property
    def columns(self) -> set[str]:
        """The columns of the user's rows that may be read."""
        return {name for choices in self.fields.values() for one in choices for name in fields_of(one)}

    @property
    def needs(self) -> list[str]:
        """The columns that a row must have: those of each field's last template."""
        return list(dict.fromkeys(name for own in self.fields.values() for name in fields_of(own[-1])))

    def fits(self, columns: Collection[str]) -> bool:
        return all(find_field(name, columns) is not None for name in self.needs)


class HubSource(Checked):
    """A data set as `datasets.load_dataset` names it."""

    hub: str
    config: str | None = None
    split: str | None = None
    revision: str | None = None
    data_files: Names = Field(default=(), exclude_if=_is_unset)
    data_dir: str | None = Field(default=None, exclude_if=_is_unset)


class Part(_Sparse):
    """One source of a `Mix`, with the rows that are taken of it and how they are read."""

    path: str | None = None
    hub: str | None = None
    config: str | None = None
    split: str | None = None
    revision: str | None = None
    data_files: Names = ()
    data_dir: str | None = None
    rows: Annotated[str, AfterValidator(_slice)] | None = None
    sample: Annotated[int | float, WrapValidator(_count_or_share)] | None = None
    mapping: RowMapping | None = None

    @model_validator(mode="before")
    @classmethod
    def _of_plain_source(cls, value: object) -> object:
        if isinstance(value, HubSource):
            return value.model_dump()
        return {"path": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if bool(self.path) == bool(self.hub):
            raise ValueError("give either path, for a file, a folder or a glob, or hub")
        if self.path and (others := self.model_dump(include=set(HubSource.model_fields))):
            raise ValueError(f"{next(iter(others))} is for a hub data set, and this is a path")
        return self

    @property
    def name(self) -> str:
        return self.path or self.hub or ""

    @property
    def source(self) -> str | HubSource:
        return self.path or HubSource(**self.model_dump(include=set(HubSource.model_fields)))

    def span(self, total: int) -> range:
        """Return the numbers of the rows in `rows`. A percentage is rounded, as `datasets` does."""

        def bound(text: str) -> int | None:
            return (
                round(float(text[:-1]) * total / 100) if text.endswith("%") else int(text) if text else None
            )

        start, stop = map(bound, (self.rows or ":").split(":"))
        return range(total)[start:stop]

    def __str__(self) -> str:
        named = Path(self.name).name + (f"[{self.rows}]" if self.rows else "")
        return f"a sample of {self.sample} from {named}" if self.sample else named


class Mix(RootModel[Annotated[tuple[Part, ...], Field(min_length=1)]], frozen=True):
    """A source that is written as a list, or with keys such as `rows`. Its parts form one pool of rows."""

    def __str__(self) -> str:
        return ", ".join(map(str, self.root))


AnySource = str | HubSource | Mix


# These choose the member of the union, so that a mistake gets one message and not one for each member.
def _source(value: object, _: ValidatorFunctionWrapHandler) -> str | HubSource:
    if isinstance(value, dict | HubSource):
        return HubSource.model_validate(value)
    if not isinstance(value, str) or not value.strip():
        raise ValueError("give a file, a folder, a glob or a hub data set")
    return value


def _source_or_mix(value: object, handler: ValidatorFunctionWrapHandler) -> AnySource:
    if isinstance(value, dict) and not value.keys() <= HubSource.model_fields.keys():
        return Mix((Part.model_validate(value),))
    return (
        Mix.model_validate(value)
        if value and isinstance(value, list | tuple | Mix)
        else _source(value, handler)
    )


def _share_or_source(value: object, handler: ValidatorFunctionWrapHandler) -> float | AnySource:
    try:
        text = "" if isinstance(value, Mix) else str(value).strip()
        share = float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        return _source_or_mix(value, handler)
    if not 0 < share < 1:
        raise ValueError("a share is above 0 and below 1, such as 0.1; data.limit takes a number of rows")
    return share


Source = Annotated[str | HubSource, WrapValidator(_source)]
HeldOutSource = Annotated[float | AnySource, WrapValidator(_share_or_source)]


class Limits(Checked):
    train: Count | None = None
    eval: Count | None = None
    test: Count | None = None
    retain: Count | None = Field(default=None, exclude_if=_is_unset)


class DataSpec(Checked):
    train: Annotated[AnySource, WrapValidator(_source_or_mix)]
    eval: HeldOutSource = 0.1
    test: Annotated[HeldOutSource | None, BeforeValidator(_none_as_null)] = None
    retain: Annotated[Source | None, BeforeValidator(_none_as_null)] = Field(  # or auto
        default=None, exclude_if=_is_unset
    )
    group: str | None = Field(default=None, exclude_if=_is_unset)
    copies: Literal["near", "exact"] = Field(default="near", exclude_if=lambda copies: copies == "near")
    show: Names = Field(default=(), exclude_if=_is_unset)
    mapping: RowMapping | None = Field(default=None, exclude_if=_is_unset)
    prompt: Template | None = None
    completion: Template | None = None
    rejected: Template | None = Field(default=None, exclude_if=_is_unset)  # preferences only
    system: Template | None = None
    good: Annotated[dict[str, list[str]] | Literal["all"] | None, BeforeValidator(_good_values)] = Field(
        default=None, exclude_if=_is_unset
    )
    chat: bool | None = None
    template_options: Annotated[dict[str, Any], AfterValidator(_template_options)] = Field(default={})
    limit: Limits = Limits()
    seed: Seed = 0
    encoding: Annotated[str, AfterValidator(_text_encoding)] | None = None
    skip_broken: bool = False

    # Pretraining only.
    tokenizer: str | None = None
    vocab_size: Count | None = None

    def mapped(self, source: AnySource) -> AnySource:
        """Return the source with `data.mapping` on each of its parts that has no mapping of its own."""
        if self.mapping is None:
            return source
        parts = source.root if isinstance(source, Mix) else (Part.model_validate(source),)
        return Mix(tuple(part.model_copy(update={"mapping": part.mapping or self.mapping}) for part in parts))

    @property
    def mappings(self) -> tuple[RowMapping, ...]:
        """Those through which the train rows are read."""
        source = self.mapped(self.train)
        return tuple(part.mapping for part in source.root if part.mapping) if isinstance(source, Mix) else ()

    @property
    def fields_to_show(self) -> list[str]:
        """Those that may leave the sweep's folder. A row's other fields are the user's own."""
        templates = filter(None, (self.system, self.prompt, self.completion, self.rejected))
        return [*self.show, *(name for template in templates for name in fields_of(template))]

    @model_validator(mode="after")
    def _settings_agree(self) -> Self:
        if self.prompt is not None and self.completion is None:
            raise ValueError('data.prompt needs data.completion, such as completion: " {answer}"')
        if self.rejected is not None and self.completion is None:
            raise ValueError("data.rejected needs the chosen answer as data.completion")
        if sum(share for share in (self.eval, self.test) if isinstance(share, float)) >= 1:
            raise ValueError("the shares data.eval and data.test leave no rows to train on")
        if self.limit.retain and self.retain in (None, "auto"):
            raise ValueError("data.limit.retain needs a file as data.retain")
        return self
