"""From a sample to token ids, and the spans of them that are answers."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

from trainables.data.examples import TokenizerSource
from trainables.data.finetune.chat_text import ChatText, Pieces
from trainables.data.finetune.shapes import Chat, Plain, Sample
from trainables.errors import InputError


class Tokens(NamedTuple):
    ids: list[int]
    # Where each answer starts and ends. Its end token is inside, and the row's first token never is.
    answers: list[tuple[int, int]]
    pieces: Pieces


class Encoder:
    """Tokenizes context and answers apart, so that no token spans both.

    A prompt then has the same ids in training as when it is tokenized alone to generate from.
    """

    def __init__(self, model: TokenizerSource, note: Callable[[str], None]) -> None:
        try:
            self.tokenizer = model.tokenizer()
        except (OSError, ValueError) as error:
            raise InputError(f"The tokenizer of {model.name} cannot be loaded: {error}") from None
        if self.tokenizer.eos_token is None:
            raise InputError(f"The tokenizer of {model.name} has no end token. Give it an eos_token.")
        self.note = note
        self.eos: str = self.tokenizer.eos_token
        self.ends = {self.eos: self.tokenizer.eos_token_id}
        bare, full = self._ids(["a"])[0], self.tokenizer("a")["input_ids"]
        self.opening: list[int] = full[: full.index(bare[0])] if bare and bare[0] in full else []
        # SentencePiece puts a space before every text, which is wrong for one that continues another.
        self.adds_space = self.tokenizer.decode(bare + bare) != "aa"

    @cached_property
    def chat(self) -> ChatText:
        chat = ChatText(self.tokenizer, self.opening == [self.tokenizer.bos_token_id], self.note)
        self.ends[chat.end] = self.tokenizer.convert_tokens_to_ids(chat.end)
        return chat

    def pieces(self, sample: Sample) -> Pieces:
        if isinstance(sample, Chat):
            return self.chat.pieces(sample)
        answer = sample.completion.removesuffix(self.eos)
        return Pieces([sample.prompt, answer + self.eos, ""], [answer])

    def encode(self, samples: Sequence[Sample], pieces: Sequence[Pieces]) -> list[Tokens]:
        encoded = iter(self._continuations([row.texts for row in pieces]))
        rows = []
        for sample, row in zip(samples, pieces, strict=True):
            parts = [next(encoded) if text else [] for text in row.texts]
            # A chat template writes its own BOS, and so may the user.
            if isinstance(sample, Plain) and (parts[0] or parts[1])[: len(self.opening)] != self.opening:
                parts[0] = self.opening + parts[0]
            ids, answers = list[int](), []
            for index, part in enumerate(parts):
                if index % 2:
                    answers.append((max(1, len(ids)), len(ids) + len(part)))
                ids += part
            rows.append(Tokens(ids, answers, row))
        return rows

    def scored_bytes(self, tokens: Tokens, max_length: int) -> int:
        """End tokens count for nothing, since each tokenizer spells them in its own way."""
        total = 0
        for index, (start, end) in enumerate(tokens.answers):
            if start >= max_length:
                break
            if end <= max_length:
                total += len(tokens.pieces.answers[index].encode())
                if index == 0 and not tokens.pieces.texts[0] and not self.opening:
                    total -= self._bytes(tokens.ids[:1])
            else:
                total += self._bytes(tokens.ids[:max_length]) - self._bytes(tokens.ids[:start])
        return max(total, 0)

    def _bytes(self, ids: list[int]) -> int:
        # Part of a character decodes as U+FFFD, which would count for three bytes.
        text = self.tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        return len(text.replace("\ufffd", "?").encode())

    def _continuations(self, rows: Sequence[list[str]]) -> list[list[int]]:
        texts = [text for pieces in rows for text in pieces if text]
        if not self.adds_space:
            return self._ids(texts)
        # Tokenize each piece behind a lead that merges with nothing, then take the lead's ids off.
        leads = [self._lead(pieces, index) for pieces in rows for index, text in enumerate(pieces) if text]
        lead_ids = {lead: self._ids([lead])[0] for lead in set(leads)}
        joined = self._ids([lead + text for lead, text in zip(leads, texts, strict=True)])
        return [
            ids[len(lead_ids[lead]) :]
            if ids[: len(lead_ids[lead])] == lead_ids[lead]
            else self._ids([text])[0]
            for lead, text, ids in zip(leads, texts, joined, strict=True)
        ]

    def _lead(self, pieces: list[str], index: int) -> str:
        before = pieces[index - 1] if index else ""
        return next((end for end in self.ends if before.endswith(end)), "\n") if before else ""

    def _ids(self, texts: list[str]) -> list[list[int]]:
        if not texts:
            return []
        encoded = self.tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)
        return list(encoded["input_ids"])
