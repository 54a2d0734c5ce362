"""`data.retain: auto`: a base model's own answers to general prompts, kept as the ids that it gave."""

import hashlib
from collections.abc import Callable
from pathlib import Path

from trainables.data.examples import TokenizerSource
from trainables.data.finetune.chat.answers import Answer
from trainables.data.finetune.scored_spans import ScoredSpan
from trainables.data.finetune.shapes import Chat, Plain, Sample
from trainables.data.finetune.store import Manifest, SplitFacts
from trainables.data.finetune.tokens import Tokens
from trainables.data.finetune.writer import Writer
from trainables.data.retain import SPLIT
from trainables.data.spec import DataSpec
from trainables.errors import InputError

ANSWER_TOKENS = 64
# From prompts, the tokens that end an answer, and the most that one may have, to the answers.
Answering = Callable[[list[list[int]], list[int], int], list[list[int]]]


def general_prompts() -> list[str]:
    return Path(__file__).with_name("prompts.txt").read_text(encoding="utf-8").splitlines()


def write_own_answers(
    folder: Path, model: TokenizerSource, spec: DataSpec, context: int, answering: Answering
) -> None:
    """An answer that was cut short gets no end token, since the model would not have given one there."""
    writer = Writer(folder, model, context, spec)
    encoder, questions = writer.encoder, general_prompts()
    samples = [_asking(question, bool(encoder.tokenizer.chat_template)) for question in questions]
    asked = [row[0] for row in encoder.encode(samples, [encoder.answers(sample) for sample in samples])]
    prompts = [tokens.ids[: tokens.spans[0][0]] for tokens in asked]
    if (room := min(ANSWER_TOKENS, context - max(map(len, prompts)))) < 1:
        raise InputError(
            f"data.retain: auto does not fit the context of {model.name}, {context} tokens. Give a file."
        )
    answers = answering(prompts, encoder.stop_ids, room)
    with writer.writing(SPLIT):
        for question, tokens, prompt, ids in zip(questions, asked, prompts, answers, strict=True):
            text, span = encoder.tokenizer.decode(ids), (len(prompt), len(prompt) + len(ids))
            answer = Answer(tokens.answers[0].prompt, text, text, len(text.encode()))
            scored = {0: ScoredSpan(*span, answer.size, is_cut=False)}
            writer.add_held_out([Tokens(prompt + ids, [span], [answer])], scored, {"question": question})
    manifest = Manifest(
        fingerprint=hashlib.sha256(repr((prompts, answers)).encode()).hexdigest()[:24],
        tokenizer_fingerprint=writer.scored.hexdigest()[:24],
        shape="own answers",
        max_length=context,
        token_type=writer.token_type,
        stop_ids=encoder.stop_ids,
        has_questions=True,
        splits={SPLIT: SplitFacts(available=len(questions), dropped={})},
        notes=[],
        held_out_notes=[],
    )
    (folder / "data.json").write_text(manifest.model_dump_json(indent=1), encoding="utf-8")


def _asking(question: str, chats: bool) -> Sample:
    """Its answer only shows where the prompt ends."""
    if chats:
        return Chat([{"role": "user", "content": question}, {"role": "assistant", "content": "Yes."}], [])
    return Plain(f"Question: {question}\nAnswer:", " Yes.")
