"""Tokenize a sample into one example, or into several where one sequence cannot serve every answer."""

import json
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

from trainables.data.examples import TokenizerSource
from trainables.data.finetune.chat.answers import Answer, ChatText
from trainables.data.finetune.chat.endings import named_stop_ids, without_ends
from trainables.data.finetune.shapes import Chat, Plain, Sample
from trainables.errors import InputError

_CHARACTERS_AT_ONCE = 500_000  # the tokenizer's own records of them take far more memory than their ids


class Tokens(NamedTuple):
    """This is one example: its token ids, and where its answers lie in them."""

    ids: list[int]
    # Where each answer starts and ends. Its end token is inside, and the example's first token never is.
    spans: list[tuple[int, int]]
    answers: list[Answer]


class _Text(NamedTuple):
    before: str
    text: str


class Encoder:
    """Tokenizes context and answers apart, so that no token spans both.

    A prompt then has the same ids in training as when it is tokenized alone to generate from.
    """

    def __init__(
        self,
        model: TokenizerSource,
        note: Callable[[str], None],
        max_length: int,
        template_options: Mapping[str, Any],
    ) -> None:
        try:
            self.tokenizer = model.tokenizer()
            # Where a processor keeps the template, and the tokenizer does not look.
            if not self.tokenizer.chat_template and (file := model.path / "chat_template.json").is_file():
                self.tokenizer.chat_template = json.loads(file.read_bytes())["chat_template"]
        except (OSError, ValueError, KeyError) as error:
            raise InputError(f"The tokenizer of {model.name} cannot be loaded: {error}") from None
        if self.tokenizer.eos_token is None:
            raise InputError(f"The tokenizer of {model.name} has no end token. Give it an eos_token.")
        self._is_direct = _only_wraps_backend(self.tokenizer)
        self._note, self._max_length, self._options = note, max_length, template_options
        self.eos: str = self.tokenizer.eos_token
        named = [token for token in named_stop_ids(model.path) if 0 <= token < len(self.tokenizer)]
        self.stop_ids: list[int] = list(dict.fromkeys([self.tokenizer.eos_token_id, *named]))
        self._added = {token for token in self.tokenizer.get_added_vocab() if token.strip()}
        stops = self.tokenizer.convert_ids_to_tokens(self.stop_ids)
        self._stops = [token for token in stops if token in self._added] or [self.eos]
        self._added_lengths: dict[str, list[int]] = {}  # by last character, longest first
        for length, last in sorted({(len(token), token[-1]) for token in self._added}, reverse=True):
            self._added_lengths.setdefault(last, []).append(length)
        bare, full = self._ids(["a"])[0], self.tokenizer("a")["input_ids"]
        self.opening: list[int] = full[: full.index(bare[0])] if bare and bare[0] in full else []
        # SentencePiece puts a space before every text, which is wrong for one that continues another.
        self._adds_space = self.tokenizer.decode(bare + bare) != "aa"

    @cached_property
    def chat(self) -> ChatText:
        adds_bos = self.opening == [self.tokenizer.bos_token_id]
        chat = ChatText(self.tokenizer, adds_bos, self._options, self._stops, self._added, self._note)
        ends = self.tokenizer.convert_tokens_to_ids([chat.endings.of_words, chat.endings.of_call])
        self.stop_ids = list(dict.fromkeys([*self.stop_ids, *ends]))
        return chat

    @property
    def has_chatted(self) -> bool:
        return "chat" in vars(self)

    def answers(self, sample: Sample) -> list[Answer]:
        if isinstance(sample, Chat):
            return self.chat.answers(sample, lambda text: len(self._ids([text])[0]) >= self._max_length)
        text, end = without_ends(sample.completion, [self.eos, *self._stops])
        return [Answer(sample.prompt, text + (end or self.eos), text, len(text.encode()))]

    def encode(self, samples: Sequence[Sample], answers: Sequence[list[Answer]]) -> list[list[Tokens]]:
        """Tokenize the samples, given each one's `answers`, and return each one's examples."""
        runs = self._runs(answers)
        encoded = iter(self._continuations([text for row in runs for run in row for text in _texts(run)]))
        rows: list[list[Tokens]] = []
        for sample, row in zip(samples, runs, strict=True):
            rows.append([])
            for run in row:
                parts = [next(encoded) for _ in range(2 * len(run) + 1)]
                # A chat template writes its own BOS, and so may the user.
                if isinstance(sample, Plain) and (parts[0] or parts[1])[: len(self.opening)] != self.opening:
                    parts[0] = self.opening + parts[0]
                ids, spans = list[int](), []
                for index, part in enumerate(parts):
                    if index % 2:
                        spans.append((max(1, len(ids)), len(ids) + len(part)))
                    ids += part
                rows[-1].append(Tokens(ids, spans, run))
        return rows

    def last_prompt(self, sample: Sample) -> tuple[str, list[int]]:
        """Return the text and the ids that come before the sample's last answer."""
        tokens = self.encode([sample], [self.answers(sample)])[0][-1]
        return tokens.answers[-1].prompt, tokens.ids[: tokens.spans[-1][0]]

    def following(self, before: str, texts: Sequence[str]) -> list[list[int]]:
        """Return the ids that each text has when it comes after `before`."""
        return self._continuations([_Text(before, text) for text in texts])

    def _runs(self, rows: Sequence[list[Answer]]) -> list[list[list[Answer]]]:
        """Group each row's answers into examples.

        An answer joins the example before it if its prompt begins with that example, in text and in ids.
        """
        follows = [[b.prompt.startswith(a.prompt + a.text) for a, b in pairwise(row)] for row in rows]
        seams = []
        for row, joins in zip(rows, follows, strict=True):
            for index in (index for index, joined in enumerate(joins) if joined):
                before = row[index - 1].prompt + row[index - 1].text if index and joins[index - 1] else ""
                prompt, text = row[index].prompt, row[index].text
                context = prompt[len(before) :]
                seams += [_Text(before, context), _Text(prompt, text), _Text(before, context + text)]
        ids = iter(self._continuations(seams))
        runs = []
        for (first, *others), joins in zip(rows, follows, strict=True):
            runs.append([[first]])
            for answer, joined in zip(others, joins, strict=True):
                if joined and next(ids) + next(ids) == next(ids):
                    runs[-1][-1].append(answer)
                else:
                    runs[-1].append([answer])
        return runs

    def _continuations(self, texts: Sequence[_Text]) -> list[list[int]]:
        """Tokenizes each text behind a lead that merges with nothing, then takes the lead's ids off."""
        leads = [self._lead(before) if text else "" for before, text in texts]
        lead_ids = {lead: self._ids([lead])[0] for lead in set(leads)}
        joined = self._ids([lead + text for lead, (_, text) in zip(leads, texts, strict=True)])
        for index, lead in enumerate(leads):
            if lead:
                ids, own = joined[index], lead_ids[lead]
                joined[index] = (
                    ids[len(own) :] if ids[: len(own)] == own else self._ids([texts[index].text])[0]
                )
        return joined

    def _lead(self, before: str) -> str:
        # An added token may swallow the white space after it, or bring a space back.
        for length in self._added_lengths.get(before[-1:], ()):
            if before[-length:] in self._added:
                return before[-length:]
        return "\n" if before and self._adds_space else ""

    def _ids(self, texts: list[str]) -> list[list[int]]:
        """A text that comes again, as what follows every answer does, is tokenized once."""
        found: dict[str, list[int]] = {"": []}
        new, start, size = [text for text in dict.fromkeys(texts) if text], 0, 0
        for end, text in enumerate(new, 1):
            if (size := size + len(text)) > _CHARACTERS_AT_ONCE or end == len(new):
                found.update(zip(new[start:end], self._batch_ids(new[start:end]), strict=True))
                start, size = end, 0
        return [found[text].copy() for text in texts]

    def _batch_ids(self, texts: list[str]) -> list[list[int]]:
        """Many texts go straight to the tokenizers library, which then computes no offsets."""
        plain = {"add_special_tokens": False}
        found = self.tokenizer(texts[:1] if self._is_direct else texts, verbose=False, **plain)["input_ids"]
        if self._is_direct and texts[1:]:  # that call has switched off any stored padding and truncation
            found += [
                one.ids for one in self.tokenizer.backend_tokenizer.encode_batch_fast(texts[1:], **plain)
            ]
        return list(found)


def _only_wraps_backend(tokenizer: Any) -> bool:
    """Whether no class of the tokenizer's own changes how transformers calls the tokenizers library."""
    owners = (
        getattr(tokenizer, name).__qualname__.partition(".")[0] for name in ("__call__", "_encode_plus")
    )
    return tokenizer.is_fast and set(owners) <= {"PreTrainedTokenizerBase", "TokenizersBackend"}


def _texts(run: list[Answer]) -> list[_Text]:
    """List an example's context and answers in turn, starting and ending with context."""
    texts, done, before = [], 0, ""
    for answer in run:
        texts += [_Text(before, answer.prompt[done:]), _Text(answer.prompt, answer.text)]
        done, before = len(answer.prompt) + len(answer.text), answer.text
    return [*texts, _Text(before, run[-1].rest)]
