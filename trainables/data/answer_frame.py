"""What a chat template puts around an answer, so that metrics can see the answer alone."""

from pydantic import BaseModel


class AnswerFrame(BaseModel):
    """The default frame is empty, and leaves every text as it is."""

    reasoning_opens: str = ""
    reasoning_closes: str = ""
    opens: str = ""
    closes: str = ""

    def leaves_reasoning_open(self, prompt: str) -> bool:
        return bool(self.reasoning_opens) and prompt.rstrip().endswith(self.reasoning_opens)

    def answer(self, prompt: str, text: str) -> str:
        """Of `text`, written after `prompt`. Reasoning that never ends gives no answer."""
        if self.reasoning_closes and self.reasoning_closes in text:
            thought = text.partition(self.reasoning_closes)[0].strip()
            if self.reasoning_opens and thought.find(self.reasoning_opens) > 0:
                return text  # it speaks of the tags
            text = text.partition(self.reasoning_closes)[2].lstrip()
        elif self.leaves_reasoning_open(prompt) or (
            self.reasoning_opens and text.lstrip().startswith(self.reasoning_opens)
        ):
            return ""
        if self.opens and text.lstrip().startswith(self.opens):
            text = text.lstrip().removeprefix(self.opens).lstrip()
        if self.closes and text.rstrip().endswith(self.closes):
            text = text.rstrip().removesuffix(self.closes)
        return text
