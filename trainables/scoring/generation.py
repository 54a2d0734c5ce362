"""Greedy answers for task metrics, and a sample of text.

`model.generate` is not used: it merges in the model's own sampling settings and penalties, and goes on
computing rows that have ended.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple

import torch

from trainables.forward.fused_lora import with_fixed_norms
from trainables.forward.paths import Reader
from trainables.forward.replayed_decoding import ReplayedDecoding
from trainables.scoring.decoding import Decoding, TokenBudget, context_of, reads_padding

_SAMPLE_TEMPERATURE = 0.8


class Written(NamedTuple):
    text: str
    ids: list[int]
    is_cut: bool  # it ran out of room before the model ended it


def generate(*arguments: Any, **options: Any) -> list[str]:
    """The texts of `write_answers`."""
    return [answer.text for answer in write_answers(*arguments, **options)]


@torch.no_grad()
def write_answers(
    model: Any,
    tokenizer: Any,
    prompts: Sequence[list[int]],
    stop_ids: list[int],
    max_new_tokens: int,
    batch_size: int,
    *,
    begun: Sequence[list[int]] | None = None,
    reader: Reader | None = None,
    budget: TokenBudget | None = None,
    stop_texts: Sequence[str] = (),
    add_rows: Callable[[int], None] = lambda _: None,
) -> list[Written]:
    """Each prompt's greedy answer, up to a stop token, `max_new_tokens` or the end of the model's context.

    `begun` holds the tokens with which each answer is known to begin. `reader` reads the prompts faster.
    An answer that has begun also ends before the first of `stop_texts`. `add_rows` hears of those done.
    """
    context, stops = context_of(model), set(stop_ids)

    def text_of(ids: list[int]) -> str:
        return str(tokenizer.decode(ids, clean_up_tokenization_spaces=False))

    def has_ended(row: int, more: list[int]) -> bool:
        return bool(stop_texts) and _before(text := text_of(answers[row] + more), stop_texts) != text

    if reads_padding(model):
        batch_size = 1
    answers, texts, rooms = list[list[int]](), {}, {}
    for row, (prompt, known) in enumerate(zip(prompts, begun or [[]] * len(prompts), strict=True)):
        room = max(0, min(max_new_tokens, context - len(prompt)))
        answers.append(list(takewhile(lambda token: token not in stops, known[:room])))
        if len(answers[row]) == len(known) < room and not has_ended(row, []):
            texts[row], rooms[row] = prompt + known, room - len(known)
    waiting, budget = sorted(texts, key=lambda row: -len(texts[row])), budget or TokenBudget()
    add_rows(len(prompts) - len(waiting))

    def room_after(row: int) -> int:
        return min(max_new_tokens, context - len(texts[row]))

    with with_fixed_norms(model) if waiting else nullcontext():
        while waiting:
            room = room_after(waiting[0])
            width = len(texts[waiting[0]]) + room
            # Rows share a batch only if the context leaves them the same room, so that padding takes none.
            batch = waiting[: min(batch_size, max(1, budget.tokens // width))]
            batch = [row for row in batch if room_after(row) == room]
            try:
                found = _greedy(
                    _decoding(model, [texts[row] for row in batch], room, reader),
                    stops,
                    [rooms[row] for row in batch],
                    [partial(has_ended, row) for row in batch],
                )
            except (RuntimeError, MemoryError) as error:
                budget.halve_after(error, len(batch), width)
                continue
            for row, ids in zip(batch, found, strict=True):
                answers[row] += ids
            del waiting[: len(batch)]
            add_rows(len(batch))
    return [
        Written(
            _before(text_of(ids), stop_texts),
            ids,
            is_cut=len(ids) >= min(max_new_tokens, context - len(prompts[row])) and not has_ended(row, []),
        )
        for row, ids in enumerate(answers)
    ]


def _decoding(
    model: Any, prompts: list[list[int]], room: int, reader: Reader | None
) -> Decoding | ReplayedDecoding:
    if reader and reader.replayed and min(map(len, prompts)) > 1:
        return reader.replayed(prompts, room)
    return Decoding(model, prompts, reader)


def _before(text: str, stop_texts: Sequence[str]) -> str:
    begins = len(text) - len(text.lstrip())
    ends = [end for stop in stop_texts if (end := text.find(stop, begins)) >= 0]
    return text[: min(ends)].rstrip() if ends else text


@torch.no_grad()
def sample_text(model: Any, tokenizer: Any, prompt_ids: list[int], new_tokens: int, seed: int) -> str:
    """A random continuation, without the prompt. The global random state is left alone."""
    generator = torch.Generator().manual_seed(seed)
    context = context_of(model)
    ids = list(prompt_ids) or [tokenizer.eos_token_id]
    start = len(ids)
    decoding = Decoding(model, [ids[-context:]])
    for _ in range(new_tokens):
        logits = decoding.next_logits()[0, : len(tokenizer)].float().cpu()
        token = torch.multinomial((logits / _SAMPLE_TEMPERATURE).softmax(-1), 1, generator=generator)
        ids.append(int(token))
        decoding.append(token.to(model.device))
        if decoding.length > context:
            # Sliding moves every position and voids the cache, so slide by half a window at a time.
            decoding = Decoding(model, [ids[-max(context // 2, 1) :]])
    return str(tokenizer.decode(ids[start:], clean_up_tokenization_spaces=False))


def _greedy(
    decoding: Decoding | ReplayedDecoding,
    stop_ids: set[int],
    rooms: list[int],
    has_ended: list[Callable[[list[int]], bool]],
) -> list[list[int]]:
    answers: list[list[int]] = [[] for _ in rooms]
    unfinished = list(range(len(rooms)))
    while unfinished:
        room = min(rooms[row] - len(answers[row]) for row in unfinished)
        going = []
        for place, tokens in enumerate(decoding.greedy_tokens(room)):
            row = unfinished[place]
            for token in tokens:
                if token in stop_ids:
                    break
                answers[row].append(token)
                if len(answers[row]) == rooms[row] or has_ended[row](answers[row]):
                    break
            else:
                going.append(place)
        if 0 < len(going) < len(unfinished):
            decoding.keep(going)
        unfinished = [unfinished[place] for place in going]
    return answers
