"""Compare two LaTeX formulas with math-verify. Only a child process imports this.

The library's own time limits use signals, which work only in the main thread and cannot interrupt one long
operation on integers. They are off, and the child's watchdog takes their place.
"""

import logging
import re
from typing import Any

from math_verify import LatexExtractionConfig, parse, verify

logging.getLogger("math_verify").setLevel(logging.ERROR)  # it warns that its time limits are off


def are_equal(reference: str, answer: str) -> bool:
    return bool(verify(_parsed(reference), _parsed(answer), timeout_seconds=None))


def _parsed(formula: str) -> Any:
    latex = re.sub(r"(?:√|(?<!\\)sqrt)\s*(?:\(([^()]*)\)|(\w+))", r"\\sqrt{\1\2}", formula)
    # With any_match, a formula that does not parse would be replaced by some part of it that does.
    configs = [LatexExtractionConfig(boxed_match_priority=0)]
    return parse(f"\\boxed{{{latex}}}", configs, extraction_mode="first_match", parsing_timeout=None)
