"""Find the final answer in a mathematical text, and tell a plain number from a formula.

A number is read here, exactly. math-verify gets only formulas (`formulas.py`), because it rounds to six
decimals and reads a date as a subtraction and `8\\,000` as a product.
"""

import re
import unicodedata
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple


class FinalAnswer(NamedTuple):
    """With neither a `number` nor `is_formula`, it is a date, a version or the like, and is only its text."""

    text: str
    number: Fraction | None = None
    is_formula: bool = False


_LONGEST = 1000  # characters of a final answer
_SPELLINGS = {
    r"<<[^<>]*>>": "",  # GSM8K's calculator notes
    "[\N{MINUS SIGN}\N{EN DASH}\N{FULLWIDTH HYPHEN-MINUS}]": "-",
    r"\{,\}": ",",
    r"\\!|\\left\b|\\right\b|\\displaystyle\b|(?<!\d)\*\*|\*\*(?!\d)": "",
    r"\\[,;: ]|[~\xa0\u2009\u202f]": " ",
    r"\\\$": "¤",  # a price, which must not open a formula
    r"\\%": "%",
    r"\^\{?\\circ\}?": "°",
}
# All the digits that belong together, so that the end of a version or a date is never taken for a number.
_NUMERAL = re.compile(
    r"""
    (?P<sign> (?<![A-Za-z\d)%]) - )?  [$€£¥¤]?     # a dash after a term subtracts
    (?P<digits>
        (?: \d{1,3} (?:[ ]\d{3})+ (?!\d) | \d+ [ ] (?=\d+/\d) \d+ | \d+ | (?<![\w.]) \.\d+ )
        (?: [-.,:/'] \d+ )* )
    (?P<exponent> [eE] [-+]? \d{1,3} (?!\d) )?
    """,
    re.VERBOSE,
)
_WITH_POINT = re.compile(r"([1-9]\d{0,2}((,\d\d)*,\d{3}|([, ']\d{3})+)|\d*)(\.\d+)?")
_WITH_COMMA = re.compile(r"([1-9]\d{0,2}([. ']\d{3})+|\d+)(,\d+)?")
_FRACTION = re.compile(r"(?:(\d+) )?(\d+)/([1-9]\d*)")
_LATEX_FRACTION = re.compile(r"\s*\\[dt]?frac\{(-?\d+)\}\{(\d+)\}")
_STYLED = re.compile(r"\\(?:text\w*|math(?:rm|bf)|mbox)\s*\{([^{}]*)\}")
_UNIT = re.compile(r"\s*[%°€£¥]?(\s+[^\W\d][^\W\d]+\.?|\s+[^\W\d]\.[^\W\d]\.)*[\s.]*")
_SQUARED_UNIT = re.compile(r"(\d +(?:[a-z]{2,}|m))\^\{?[23]\}?")
_MARK = re.compile(r"####[ \t]*\n?(.+)")
_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_IN_DOLLARS = re.compile(r"\$\$(.+?)\$\$|\$(?=\S)([^$\n]+)(?<=\S)\$(?!\d)|\\\((.+?)\\\)|\\\[(.+?)\\\]", re.S)
_WORD = re.compile(
    r"(?<![\\A-Za-z{\d])(?!sqrt|pi\b)[A-Za-z]{2,}|[^\x00-\u03ff\u2000-\u2bff]|[.:;!?](?!\S)|\n"
)
_FORMULA = re.compile(r"\\[A-Za-z]|[√π^]|sqrt|\bpi\b|[a-z]( ?\+ ?| - )\d|\d ?, ?-?\d[^,]*[)\]]")
_OPERATOR = re.compile(r"[+*×÷]| [-/] |\\times|\\cdot|\\div")


def final_answer(text: str) -> FinalAnswer | None:
    """Return what follows the first `####`, else what is in the last box, else the last number or formula."""
    for spelling, plain in _SPELLINGS.items():
        text = re.sub(spelling, plain, text)
    # The first mark, since a model that runs on makes up further questions.
    for line in _MARK.findall(text):
        is_heading = re.match(r"\d+[.):] +\w|[^\W\d]{2}", line)  # as in "#### 1. Add the eggs"
        if not is_heading and (found := _boxed(line) or _last_in(line)):
            return found
    return _boxed(text) or _last_in(text)


def number_in(text: str) -> Fraction | None:
    """Return the number that `text` is as a whole, apart from a currency or a percent sign."""
    found = _NUMERAL.fullmatch(re.sub(r"^\+|\s?[%€£¥$]$", "", text.strip()))
    return _of_numeral(found).number if found else None


def _boxed(text: str) -> FinalAnswer | None:
    if not (starts := [box.end() for box in _BOX.finditer(text)]):
        return None
    content, depth = text[starts[-1] :][:_LONGEST], 1
    for brace in re.finditer(r"(?<!\\)[{}]", content):
        if not (depth := depth + (1 if brace[0] == "{" else -1)):
            content = content[: brace.start()]
            break
    return _whole(content)


def _last_in(text: str) -> FinalAnswer | None:
    text = _SQUARED_UNIT.sub(r"\1", _STYLED.sub(r" \1", text))
    numerals, formulas = list(_NUMERAL.finditer(text)), list(_IN_DOLLARS.finditer(text))
    if not numerals:
        return _whole(text) if _FORMULA.search(text) and not _WORD.search(text) else None
    last = numerals[-1]
    if around := next((one for one in formulas if one.start() < last.end() < one.end()), None):
        return _whole("".join(around.groups(default="")).rpartition("=")[2])
    # What stands between the nearest words may be a formula that has no dollar signs.
    before, after = text[: last.start()][-_LONGEST:], text[last.end() :][:_LONGEST]
    stretch = (_WORD.split(before)[-1] + last[0] + _WORD.split(after)[0]).rpartition("=")[2].strip(" ,")
    is_more = _FORMULA.search(stretch) or _is_arithmetic(stretch)
    return _whole(stretch) if is_more and last[0] in stretch else _of_numeral(last)


def _whole(latex: str) -> FinalAnswer | None:
    """Read all of `latex` as one answer."""
    if not (latex := latex.strip(" \n$")[:_LONGEST]):
        return None
    plain = _LATEX_FRACTION.sub(r" \1/\2", _STYLED.sub(r" \1", latex))
    plain = re.sub(r"^- ", "-", re.sub(r"^[A-Za-z] ?= ?", "", " ".join(plain.split())))
    if (numeral := _NUMERAL.match(plain)) and _UNIT.fullmatch(plain, numeral.end()):
        return _of_numeral(numeral)
    if _is_arithmetic(latex):  # not worked out, or else repeating "3 + 4" would answer it
        return FinalAnswer("".join(latex.split()))
    return FinalAnswer(latex, is_formula=True)


def _is_arithmetic(text: str) -> bool:
    terms = _OPERATOR.split(text)
    return len(terms) > 1 and all(re.fullmatch(r"-?[\d.]+", term.strip("() ")) for term in terms)


def _of_numeral(numeral: re.Match[str]) -> FinalAnswer:
    sign, digits, exponent = numeral.groups(default="")
    digits = "".join(str(unicodedata.digit(one, -1)) if one.isdecimal() else one for one in digits)
    text = sign + digits + exponent
    if len(digits) > _LONGEST:
        return FinalAnswer(text)
    if fraction := _FRACTION.fullmatch(digits):
        whole, above, below = map(int, fraction.groups(default="0"))
        size = whole + Fraction(above, below)
    elif _WITH_POINT.fullmatch(digits):
        size = Fraction(Decimal(re.sub("[, ']", "", digits) + exponent))
    elif _WITH_COMMA.fullmatch(digits):
        size = Fraction(Decimal(re.sub("[. ']", "", digits).replace(",", ".") + exponent))
    else:
        return FinalAnswer(text)
    return FinalAnswer(text, -size if sign else size)
