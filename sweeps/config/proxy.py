"""`search.proxy`, and what a sweep with one cannot have."""

from collections.abc import Iterator
from typing import Annotated, Self

from pydantic import Field, model_validator

from search_spaces.distributions import Distribution
from search_spaces.space import Space
from trainables.fields import Checked, Count

_LENGTHS = ("steps", "epochs", "tokens", "flops")


class Proxy(Checked):
    """What search trials use in place of the real model or length."""

    model: Annotated[str, Field(min_length=1)] | None = None
    steps: Count | None = None

    @model_validator(mode="after")
    def _has_something(self) -> Self:
        if not self.model and not self.steps:
            raise ValueError("give a model, steps or both, as in {model: small-model, steps: 50}.")
        return self

    def blind_spots(self, arm: str, space: Space) -> Iterator[str]:
        """What the arm searches, and this proxy would choose at random or wrongly."""
        searched = {name for name, entry in space.given.items() if isinstance(entry, Distribution)}
        replaced = {*["model"] * bool(self.model), *_LENGTHS * bool(self.steps)}
        for name in sorted(searched & replaced):
            yield f"{arm} searches {name}, which the proxy replaces. Give each value an arm of its own."
        if self.steps and "train_rows" in searched:
            yield f"{arm} searches train_rows, and the proxy's steps would see no more of a larger sample."
        if self.steps and "batch_size" in searched and space.given.get("steps") is None:
            yield (
                f"{arm} searches batch_size for a fixed amount of data, and at the proxy's fixed steps a "
                "larger batch would see more. Fix batch_size, or give the proxy only a model."
            )
