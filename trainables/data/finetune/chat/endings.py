"""The tokens at which a model stops, after words and after a tool call."""

import json
import re
from collections.abc import Callable, Collection
from pathlib import Path

from trainables.data.finetune.chat.template import ANSWER, ARGUMENT, RESULT, RETURNED, USER, WORDS, Template
from trainables.data.finetune.conversations import Turn
from trainables.errors import InputError


def named_stop_ids(folder: Path) -> list[int]:
    """Those that servers stop at: of generation_config.json or, without it, of config.json."""
    files = (folder / "generation_config.json", folder / "config.json")
    if (file := next(filter(Path.is_file, files), None)) is None:
        return []
    try:
        named = json.loads(file.read_bytes()).get("eos_token_id")
    except (ValueError, AttributeError) as error:
        raise InputError(f"{file} is not a JSON object: {error}") from None
    return [token for token in (named if isinstance(named, list) else [named]) if isinstance(token, int)]


def without_ends(text: str, ends: Collection[str]) -> tuple[str, str]:
    """Split off the end tokens with which `text` ends, and return it with the first of them, if any."""
    first = ""
    while end := next((end for end in ends if text.rstrip().endswith(end)), None):
        text, first = text.rstrip().removesuffix(end), end
    return text, first


class Endings:
    """`stops` are the tokens known to stop the model, the end token first. `added` are all added tokens."""

    def __init__(
        self,
        template: Template,
        calling: Turn | None,
        stops: list[str],
        added: Collection[str],
        note: Callable[[str], None],
    ) -> None:
        self._stops, self._note = stops, note
        self._token = re.compile("|".join(map(re.escape, sorted({*added, *stops}, key=len, reverse=True))))
        last, followed = (template.alone(ANSWER, *after).partition(WORDS)[2] for after in ([], [USER]))
        followed = followed.partition(USER["content"])[0]
        own, on_the_way = self._token.findall(last), self._token.findall(followed)
        # Phi-3 ends a whole conversation with one more token, and gpt-oss its last turn with another.
        always = [token for token in own if token in on_the_way]
        # GLM stops by opening the next turn.
        next_turn = self._token.match(followed.lstrip()) if not own else None
        self.of_words = self._first_stop(always or own or ([next_turn[0]] if next_turn else []))
        self._before_words_end = followed.partition(self.of_words)[0] if next_turn else ""
        self._is_written = bool(own or next_turn)
        self.of_call = self.of_words
        if calling:
            own = self._token.findall(template.alone(calling).rpartition(ARGUMENT)[2])
            followed = template.alone(calling, RETURNED).rpartition(ARGUMENT)[2].partition(RESULT)[0]
            known = [token for token in own if token in (*stops, self.of_words)]
            if known or (own and not next_turn):
                self.of_call = self.of_words if self.of_words in known else (known or own[-1:])[0]
            elif next_turn and (later := self._token.findall(followed)[len(own) :]):
                self.of_call = later[0]

    def _first_stop(self, tokens: list[str]) -> str:
        return next((token for token in tokens if token in self._stops), (tokens or self._stops)[0])

    def bare(self, turn: Turn) -> Turn:
        """Take the end token off an answer that spells it, since the template writes its own."""
        words, _ = without_ends(turn["content"], [self.of_words, *self._stops])
        return turn | {"content": words} if turn["role"] == "assistant" and words.strip() else turn

    def ended(self, text: str, answer: Turn) -> tuple[str, str]:
        """`text` before the token that ends it, and that token."""
        end = self.of_call if answer.get("tool_calls") else self.of_words
        body, found, rest = text.rpartition(end)
        # The user's own text may spell the token too.
        if found and not (rest.strip() and rest.strip() in str(answer)):
            return body, end
        if not self._is_written:
            self._note(f"The chat template ends an answer with no token, so {end} is put after each.")
            return text.rstrip("\n"), end
        return text.removesuffix(self._before_words_end) + self._before_words_end, end
