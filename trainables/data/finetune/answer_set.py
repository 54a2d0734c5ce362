"""Find the distinct answers of data that has few, such as class labels, and tokenize candidate answers."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from trainables.data.decoder import Decoder
from trainables.data.examples import Example, TokenizerSource, TrialData
from trainables.data.finetune.tokens import Encoder
from trainables.errors import InputError

_ROWS_READ = 200


def training_answers(
    data: TrialData, model: TokenizerSource, max_length: int, most: int
) -> Counter[str] | None:
    """Count the train examples' last answers, stripped. Return None if more than `most` differ."""
    spellings: Counter[tuple[int, ...]] = Counter()
    for example in data.training(max_length, "completion"):
        ids = _last_answer(example)
        if ids[-1] in data.stop_ids:  # else max_length cut it
            spellings[tuple(ids[:-1])] += 1
            if len(spellings) > most:
                return None
    decode = Decoder(data.tokenizer_dir, trust_remote_code=model.trust_remote_code).tokenizer.decode
    answers: Counter[str] = Counter()
    for spelling, count in spellings.items():
        answers[data.frame.answer("", decode(list(spelling), skip_special_tokens=False)).strip()] += count
    return answers


def answer_tokens(
    answers: Sequence[str], data: TrialData, model: TokenizerSource, max_length: int
) -> tuple[list[list[int]], list[int]]:
    """Return each answer's ids as an eval row would have them, and the tokens that may end an answer."""
    encoder = Encoder(model, lambda _: None, max_length, {})
    questions, examples = data.questions("eval")[:_ROWS_READ], data.scoring("eval", max_length)
    # What the template puts around an answer, such as a space before it or an empty thought.
    frames: Counter[tuple[str, str]] = Counter()
    for question in questions:
        whole = question.prompt_ids + _last_answer(examples[question.example])[:-1]
        prompt, text = (
            encoder.tokenizer.decode(part, clean_up_tokenization_spaces=False)
            for part in (question.prompt_ids, whole)
        )
        before, found, after = text[len(prompt) :].rpartition(question.reference.strip() or "\0")
        frames[before, after] += bool(found)
    ((before, after), rows), prompt = frames.most_common(1)[0], questions[0].prompt
    if rows < len(questions) / 2:
        raise InputError(
            "labels: the rows' answers have reasoning or other text of their own before the label. "
            "Switch thinking off under data.template_options, or remove labels."
        )
    ids = encoder.following(prompt, [before + answer + after for answer in answers])
    # A model that was not trained on these rows ends its line, and goes on to another example.
    is_line = not any("\n" in answer for answer in answers)
    breaks = encoder.following(prompt + before + answers[0] + after, (["\n", "\n\n"] if is_line else []))
    return ids, list(dict.fromkeys([*data.stop_ids, *(found[0] for found in breaks if len(found) == 1)]))


def last_answer_span(example: Example) -> tuple[int, int]:
    """Return where the example's last answer starts and ends. Its end token is inside."""
    end = example.supervised.tobytes().rindex(np.True_.tobytes()) + 1
    return example.supervised.tobytes().rindex(np.False_.tobytes(), 0, end) + 1, end


def _last_answer(example: Example) -> list[int]:
    ids: list[int] = example.ids[slice(*last_answer_span(example))].tolist()
    return ids
