"""The sweep file's `references`: what the choice is compared with."""

import re
from typing import Annotated, Self

from pydantic import AfterValidator, BeforeValidator, model_validator

from trainables.fields import Checked, NoneByName
from trainables.references import REFERENCES

DEFAULT = "words"  # the name of the `tfidf` that a sweep has if its answers are labels


class ReferenceSpec(Checked):
    method: Annotated[str, AfterValidator(REFERENCES.checked)]
    model: str | None = None

    @property
    def model_in_use(self) -> str | None:
        return self.model or REFERENCES[self.method].default_model

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.model and not REFERENCES[self.method].default_model:
            raise ValueError(f"{self.method} takes no model. Remove it.")
        return self


def _named(value: object) -> object:
    if isinstance(value, str) and value.lower() in ("none", "off", "no", "false"):
        return {DEFAULT: None}
    if not isinstance(value, dict):
        raise ValueError(f"give each a name and a method, such as {{{DEFAULT}: {{method: tfidf}}}}, or none.")
    if wrong := [name for name in value if not re.fullmatch(r"\w[\w-]{0,39}", str(name))]:
        raise ValueError(f"{wrong[0]} cannot name a reference: use up to 40 letters, digits, _ and -.")
    return value


# By name. An entry that is None turns off the reference of that name.
References = Annotated[dict[str, Annotated[ReferenceSpec | None, NoneByName]], BeforeValidator(_named)]
