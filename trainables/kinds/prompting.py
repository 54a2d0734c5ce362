"""Trials that train nothing: the model answers behind a system prompt and a few training rows."""

from trainables.kinds.kind import TrialKind
from trainables.methods import METHODS


class Prompting(TrialKind):
    """It goes through the built-in loop with no steps, so that it is scored exactly as trained trials are."""

    name = "prompting"
    needs_row_text = True
    trains = False
    export_format = "prompt"

    def takes(self, method: str | None, trainer: str | None) -> bool:
        return method in METHODS and not METHODS[str(method)].trains


PROMPTING = Prompting()
