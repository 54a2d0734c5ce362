"""References behind an endpoint: each held-out row as the messages of one request."""

from collections.abc import Sequence
from pathlib import Path

from trainables.data.examples import AnswerFrame, Question
from trainables.data.finetune.conversations import is_answer
from trainables.data.finetune.earlier import read_as
from trainables.data.finetune.few_shot import FewShot
from trainables.data.finetune.shapes import Chat
from trainables.data.spec import DataSpec
from trainables.endpoint import Endpoint, Messages
from trainables.errors import InputError
from trainables.references.reference import Reply

_REASONING = AnswerFrame(reasoning_opens="<think>", reasoning_closes="</think>")  # some servers leave it in


def label_instruction(labels: Sequence[str]) -> str:
    """Return the system prompt for a model that is given none, and could not know the labels otherwise."""
    return "\n".join(["Answer with exactly one of these labels, and nothing else:", *labels])


def served_replies(
    endpoint: Endpoint,
    questions: Sequence[Question],
    spec: DataSpec,
    prompt: FewShot,
    max_tokens: int | None,
    cache: Path,
) -> list[Reply]:
    as_chat = spec.model_copy(update={"chat": True})
    samples = (prompt.around(read_as(endpoint.model, as_chat, question.row)) for question in questions)
    asked = [_messages(sample) for sample in samples if isinstance(sample, Chat)]
    return [
        Reply(
            _REASONING.answer("", reply.text or "").strip(),
            {},
            is_cut=reply.finish_reason == "length",
            error=reply.error,
        )
        for reply in endpoint.ask(asked, cache=cache, max_tokens=max_tokens)
    ]


def _messages(chat: Chat) -> Messages:
    """Return the turns before the last answer."""
    if chat.tools or any("tool_calls" in turn for turn in chat.turns):
        raise InputError("The rows have tools, which are not sent to an endpoint. Name the model's folder.")
    last = max(number for number, turn in enumerate(chat.turns) if is_answer(turn))
    return [{"role": turn["role"], "content": turn["content"]} for turn in chat.turns[:last]]
