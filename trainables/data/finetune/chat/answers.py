"""Each answer of a conversation, with the prompt that a server would send for it."""

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

from trainables.data.finetune.chat.adapting import Adapting
from trainables.data.finetune.chat.endings import Endings
from trainables.data.finetune.chat.template import ANSWER, REFUSALS, WORDS, Template
from trainables.data.finetune.chat.thinking import Thinking
from trainables.data.finetune.conversations import Turn, is_answer
from trainables.data.finetune.shapes import Chat
from trainables.data.readers.reading import BrokenRow

_ANSWERS_BETWEEN_CHECKS = 16


class Answer(NamedTuple):
    prompt: str
    text: str  # all that carries loss, with the token that ends it
    reference: str  # without reasoning, and without what the template puts around it
    size: int  # in bytes, of the reference and of the reasoning that is trained
    rest: str = ""  # what follows a conversation's last answer


class ChatText:
    """Finds answers by rendering, so a template needs no generation markers."""

    def __init__(
        self,
        tokenizer: Any,
        adds_bos: bool,
        options: Mapping[str, Any],
        stops: list[str],
        added: Collection[str],
        note: Callable[[str], None],
    ) -> None:
        self._note = note
        self._template = template = Template(tokenizer, adds_bos, options, note)
        self._adapting = adapting = Adapting(template, note)
        self.thinking = thinking = Thinking(template, adapting.calling, note)
        calling = adapting.calling if adapting.writes_calls else None
        self.endings = Endings(template, calling, stops, added, note)
        opens, _, closes = self.endings.ended(template.alone(ANSWER), ANSWER)[0].partition(WORDS)
        opens = opens.rpartition(thinking.frame.reasoning_closes or WORDS)[2]
        self.frame = thinking.frame.model_copy(update={"opens": opens.strip(), "closes": closes.strip()})

    def answers(self, chat: Chat, is_too_long: Callable[[str], bool]) -> list[Answer]:
        """Answers that follow a prompt that `is_too_long` may be left out, except the last."""
        chat = Chat(list(map(self.endings.bare, chat.turns)), chat.tools)
        try:
            return list(self._answers(*self._adapting.adapted(chat), is_too_long))
        except REFUSALS as error:
            raise BrokenRow(f"the model's chat template refuses this conversation: {error}.") from None

    def _answers(
        self, turns: list[Turn], tools: list[Any], is_too_long: Callable[[str], bool]
    ) -> Iterator[Answer]:
        context = list(map(self.thinking.as_context, turns))
        *earlier, last = (index for index, turn in enumerate(turns) if is_answer(turn))
        unchecked = 0
        for index in earlier:
            answer = self._answer(context[:index], turns[index], tools)
            yield answer._replace(rest="")
            # Each answer costs a rendering of all before it. Within a round of tool calls a prompt may
            # still shrink, since templates drop the reasoning of earlier rounds.
            if (unchecked := unchecked + 1) >= _ANSWERS_BETWEEN_CHECKS and turns[index - 1]["role"] == "user":
                unchecked = 0
                if is_too_long(answer.prompt):
                    break
        answer = self._answer(context[:last], turns[last], tools)
        if last + 1 < len(turns):
            answer = answer._replace(
                rest=_after(answer.prompt + answer.text, self._template.render(context, tools))
            )
        yield answer

    def _answer(self, context: list[Turn], turn: Turn, tools: list[Any]) -> Answer:
        template, thinking = self._template, self.thinking
        bare, reasoning = thinking.apart(turn)
        given = thinking.as_answer(turn)
        whole = template.render([*context, given], tools)
        if context:
            prompt = template.render(context, tools, opening=True)
        else:
            prompt = whole.rpartition(template.alone(given) or WORDS)[0]
        # A template may write the earlier turns otherwise once an answer follows them.
        text = whole[len(prompt) :] if whole.startswith(prompt) else template.alone(given)
        body, end = self.endings.ended(thinking.continuing(prompt, text, reasoning), bare)
        if not body.strip():
            raise BrokenRow(
                f"turn {len(context) + 1} cannot be found in what the model's chat template writes."
            )
        if not whole.startswith(prompt + body.rstrip()) and not self.frame.leaves_reasoning_open(prompt):
            self._note(
                "The chat template writes a finished conversation otherwise than the prompt that it sends "
                "for an answer. Each answer is trained after that prompt, as a server would generate it."
            )
        thinking.note_changes(turn, prompt, body)
        reference, words = self.frame.answer(prompt, body), bare["content"]
        if not bare.get("tool_calls"):
            if words.strip() not in body:
                self._note("The chat template rewrites the text of some answers, and they are trained so.")
            elif reference.strip() == words.strip():
                reference = words.rstrip() if words.rstrip() in body else words.strip()
        thought = reasoning if reasoning in body else ""
        if thinking.frame.reasoning_closes in words:  # inline, and trained as it stands
            thought = words.removesuffix(reference)
        size = len((thought + reference).encode())
        return Answer(prompt, body + end, reference, size, _after(prompt + body + end, whole))


def _after(beginning: str, text: str) -> str:
    return text[len(beginning) :] if text.startswith(beginning) else ""
