"""A tokenizer as llama.cpp builds it again: byte-level BPE, or SentencePiece's BPE."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainables.data.examples import Question
from trainables.errors import InputError

_SPACE = "▁"
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORDS = rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*"
_SIGNS, _BLANKS = r" ?[^\s\p{L}\p{N}]+", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_THREE_DIGITS = rf"{_WORDS}|\p{{N}}{{1,3}}|{_SIGNS}[\r\n]*|{_BLANKS}"
# llama.cpp knows by name how text is cut before merging, and whether a whole word skips the merges.
_PRE_TOKENIZERS = {
    (("ByteLevel",), False): "gpt-2",
    (("Digits", "ByteLevel"), False): "smollm",
    ((_THREE_DIGITS,), True): "llama-bpe",
    ((_THREE_DIGITS,), False): "dbrx",
    ((rf"{_WORDS}|\p{{N}}|{_SIGNS}[\r\n]*|{_BLANKS}",), False): "qwen2",
    ((rf"{_CASED_WORDS}|\p{{N}}|{_SIGNS}[\r\n/]*|{_BLANKS}",), True): "tekken",
}


@dataclass(frozen=True)
class Vocabulary:
    """`content` is that of a tokenizer.json. `pre_tokenizer` is None for SentencePiece."""

    content: dict[str, Any]
    pre_tokenizer: str | None

    @classmethod
    def read(cls, folder: Path) -> "Vocabulary":
        """Refuses a tokenizer with which llama.cpp would cut text into other tokens."""
        file = folder / "tokenizer.json"
        content = json.loads(file.read_bytes()) if file.is_file() else {"model": {"type": "other"}}
        model, cuts = content["model"], _steps(content.get("pre_tokenizer"), "pretokenizers")
        changes = {step["type"] for step in _steps(content.get("normalizer"), "normalizers")}
        is_bpe, is_byte_level = model["type"] == "BPE", any(step["type"] == "ByteLevel" for step in cuts)
        if is_bpe and is_byte_level and changes <= {"NFC"}:
            signature = tuple(filter(None, map(_cut, cuts))), bool(model.get("ignore_merges"))
            if signature in _PRE_TOKENIZERS:
                return cls(content, _PRE_TOKENIZERS[signature])
        marks_spaces = changes <= {"Prepend", "Replace"} and set(map(_cut, cuts)) <= {" ", "Metaspace"}
        if is_bpe and model.get("byte_fallback") and marks_spaces:
            return cls(content, None)
        raise InputError(
            "GGUF does not cover this model's tokenizer. It covers SentencePiece's BPE, and byte-level BPE "
            f"that cuts text as one of these: {', '.join(_PRE_TOKENIZERS.values())}. Use --format merged."
        )

    def describe(self, writer: Any, size: int, tokenizer: Any, questions: Sequence[Question]) -> None:
        """`size` is the embedding's. A prompt, as training cut it, shows whether text gains a space."""
        from gguf import TokenType

        prompt, prompt_ids = "a", tokenizer.encode("a")
        if questions:
            prompt, prompt_ids = questions[0].prompt, questions[0].prompt_ids
        self._refuse_swallowed_spaces(prompt)
        tokens, kinds = [f"[PAD{number}]" for number in range(size)], [TokenType.UNUSED] * size
        for number, (text, kind) in self._tokens().items():
            if number < size:
                tokens[number], kinds[number] = text, TokenType[kind]
        merges = [
            pair.split(" ") if isinstance(pair, str) else pair for pair in self.content["model"]["merges"]
        ]
        writer.add_tokenizer_model("gpt2" if self.pre_tokenizer else "llama")
        writer.add_tokenizer_pre(self.pre_tokenizer or "default")
        writer.add_token_list(tokens)
        writer.add_token_types(kinds)
        if self.pre_tokenizer:
            writer.add_token_merges([" ".join(pair) for pair in merges])
            return
        # SentencePiece merges the pair whose result scores highest, so an earlier merge gets a higher score.
        ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
        writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])
        spaces = sum(tokens[number].count(_SPACE) for number in prompt_ids)
        writer.add_add_space_prefix(spaces > prompt.count(" ") + prompt.count(_SPACE))

    def _refuse_swallowed_spaces(self, prompt: str) -> None:
        """As Phi-3's tokens do. A GGUF file cannot say so."""
        for added in self.content["added_tokens"]:
            token = re.escape(added["content"])
            sides = [rf"\s{token}"] * added["lstrip"] + [rf"{token}\s"] * added["rstrip"]
            if any(re.search(side, prompt) for side in sides):
                raise InputError(
                    f"GGUF does not cover this model's tokenizer: {added['content']} swallows the white "
                    "space beside it, and llama.cpp would keep that. Use --format merged."
                )

    def _tokens(self) -> dict[int, tuple[str, str]]:
        found = {}
        for text, number in self.content["model"]["vocab"].items():
            is_byte = not self.pre_tokenizer and re.fullmatch("<0x[0-9A-F]{2}>", text)
            found[number] = text, "BYTE" if is_byte else "NORMAL"
        for added in self.content["added_tokens"]:
            if added["special"]:
                found[added["id"]] = added["content"], "CONTROL"
            elif self.pre_tokenizer or _SPACE not in added["content"]:  # runs of spaces come by merging
                found[added["id"]] = added["content"], "USER_DEFINED"
        return found


def _steps(part: dict[str, Any] | None, members: str) -> list[dict[str, Any]]:
    return [] if part is None else part.get(members, [part])


def _cut(step: dict[str, Any]) -> str:
    """What tells this step of a pre-tokenizer from others. Empty if it cuts nothing."""
    if step["type"] == "Split":
        return str(next(iter(step["pattern"].values())))
    if step.get("add_prefix_space") or step.get("split") or step.get("individual_digits") is False:
        return "a variant"
    return str(step["type"]) if step.get("use_regex", True) else ""
