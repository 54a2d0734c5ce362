"""Runs the checks, and rewrites the two tables of docs/compatibility.md.

python -m tests.compatibility.table FOLDER_OF_PUBLIC_DATA
"""

import gc
import os
import re
import sys
import tempfile
from pathlib import Path

import transformers

from tests.compatibility.families import ALL_SHAPES, check_family
from tests.compatibility.templates import STOPS, check_published

PAGE = Path(__file__).parents[2] / "docs/compatibility.md"


def line(name, facts):
    return f"| `{name}` | {' | '.join(facts.values())} |\n"


def table(title, rows):
    headings = [title, *next(iter(rows.values()))]
    lines = "".join(line(name, facts) for name, facts in rows.items())
    return f"| {' | '.join(headings)} |\n{'|---' * len(headings)}|\n{lines}"


def main(public_data):
    transformers.utils.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["SWEEPWRIGHT_CACHE"] = scratch

        def folder():
            gc.freeze()  # or each trial walks the libraries for garbage
            return Path(tempfile.mkdtemp(dir=scratch))

        tables = {
            "`model_type`": {name: check_family(name, folder()) for name in ALL_SHAPES},
            "template": {name: check_published(name, folder(), public_data) for name in STOPS},
        }
    text = PAGE.read_text(encoding="utf-8")
    for title, rows in tables.items():
        text = re.sub(rf"(?m)^\| {title} \|.*\n(\|.*\n)*", table(title, rows), text)
    PAGE.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
