"""The `data` section of a sweep file. Importing this loads no heavy library."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

from trainables.data.templates import checked_template, fields_of
from trainables.fields import Checked, Count, Seed


class HubSource(Checked):
    """A data set as `datasets.load_dataset` names it."""

    hub: str
    config: str | None = None
    split: str | None = None
    revision: str | None = None


# These two choose the member of the union, so that a mistake gets one message and not one for each member.
def _source(value: object, _: ValidatorFunctionWrapHandler) -> str | HubSource:
    if isinstance(value, dict | HubSource):
        return HubSource.model_validate(value)
    if not isinstance(value, str) or not value.strip():
        raise ValueError("give a file, a folder, a glob or a hub data set")
    return value


def _share_or_source(value: object, handler: ValidatorFunctionWrapHandler) -> float | str | HubSource:
    try:
        text = str(value).strip()
        share = float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        return _source(value, handler)
    if not 0 < share < 1:
        raise ValueError("a share is above 0 and below 1, such as 0.1; data.limit takes a number of rows")
    return share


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


Source = Annotated[str | HubSource, WrapValidator(_source)]
HeldOutSource = Annotated[float | str | HubSource, WrapValidator(_share_or_source)]
Template = Annotated[str, AfterValidator(checked_template)]


class Limits(Checked):
    train: Count | None = None
    eval: Count | None = None
    test: Count | None = None
    retain: Count | None = Field(default=None, exclude_if=_is_unset)


class DataSpec(Checked):
    train: Source
    eval: HeldOutSource = 0.1
    test: Annotated[HeldOutSource | None, BeforeValidator(_none_as_null)] = None
    retain: Annotated[Source | None, BeforeValidator(_none_as_null)] = Field(  # or auto
        default=None, exclude_if=_is_unset
    )
    group: str | None = Field(default=None, exclude_if=_is_unset)
    copies: Literal["near", "exact"] = Field(default="near", exclude_if=lambda copies: copies == "near")
    show: Annotated[tuple[str, ...], BeforeValidator(_as_list)] = Field(default=(), exclude_if=_is_unset)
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
