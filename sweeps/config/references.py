"""The sweep file's `references`: what the choice is compared with."""

import re
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, ValidationError, model_validator

from sweeps.config.document import problem_of
from trainables.endpoint import Endpoint
from trainables.fields import Checked, Count, NoneByName, Whole
from trainables.references import REFERENCES

DEFAULT = "words"  # the name of the `tfidf` that a sweep has if its answers are labels
PREVIOUS = "previous"  # and of the model of `search.start_from`
MODEL, ENDPOINT = "model", "endpoint"  # what stands for the method of a reference that has none
_KEYS = {
    MODEL: {"model", "revision", "quantization", "chat", "system", "shots"},
    ENDPOINT: {*Endpoint.model_fields, "system", "shots", "max_tokens"},
}


class ReferenceSpec(Checked):
    """A `method` that learns from the training rows, a `model` that exists already, or an `endpoint`."""

    method: Annotated[str, AfterValidator(REFERENCES.checked)] | None = None
    model: Annotated[str, Field(min_length=1)] | None = None
    revision: str | None = None
    quantization: Literal["nf4", "fp4", "int8"] | None = None
    chat: bool | None = None
    endpoint: str | None = None
    api_key_env: str | None = None
    concurrency: Count | None = None
    max_tokens: Count | None = None
    system: str | None = None
    shots: Whole | None = None

    @property
    def kind(self) -> str:
        return self.method or (ENDPOINT if self.endpoint else MODEL)

    @property
    def model_in_use(self) -> str | None:
        return self.model or REFERENCES[self.kind].default_model

    @property
    def client(self) -> Endpoint:
        return Endpoint(**self.model_dump(include={*Endpoint.model_fields}, exclude_none=True))

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.method and not self.model:
            raise ValueError("give a method such as tfidf, a model, or an endpoint with its model.")
        takes_model = self.method and REFERENCES[self.method].default_model
        keys = _KEYS.get(self.kind, {"method", "model"} if takes_model else {"method"})
        if unused := [key for key in self.model_dump(exclude_none=True) if key not in keys]:
            what = {MODEL: "a model without an endpoint", ENDPOINT: "an endpoint"}.get(self.kind, self.kind)
            raise ValueError(f"{what} takes no {unused[0]}. Remove it.")
        try:
            if self.endpoint:
                self.client  # noqa: B018
        except ValidationError as failure:  # its own text would repeat a password
            raise ValueError(f"{failure.errors()[0]['loc'][0]}{problem_of(failure.errors()[0])}") from None
        return self


def _named(value: object) -> object:
    if isinstance(value, str) and value.lower() in ("none", "off", "no", "false"):
        return {DEFAULT: None, PREVIOUS: None}
    if not isinstance(value, dict):
        raise ValueError(f"give each a name and a method, such as {{{DEFAULT}: {{method: tfidf}}}}, or none.")
    if wrong := [name for name in value if not re.fullmatch(r"\w[\w-]{0,39}", str(name))]:
        raise ValueError(f"{wrong[0]} cannot name a reference: use up to 40 letters, digits, _ and -.")
    return value


# By name. An entry that is None turns off the reference of that name.
References = Annotated[dict[str, Annotated[ReferenceSpec | None, NoneByName]], BeforeValidator(_named)]
