"""How much of a file is held out, where the sweep file does not say."""

FEWEST_ROWS = 50  # with fewer, a test split would show nothing and take what there is to learn from
EVAL_SHARE = 0.1


def eval_share(rows: int, most: float = float("inf")) -> float:
    """A tenth. Of a small file more, up to 150 rows, since a few rows cannot tell trials apart."""
    if rows < FEWEST_ROWS:
        return EVAL_SHARE
    return _share(min(most, max(EVAL_SHARE * rows, min(0.15 * rows, 150), min(0.2 * rows, 30))), rows)


def verdict_share(rows: int, most: float = float("inf")) -> float:
    """The test split: a tenth, or a fifth up to 200 rows. A small file gives up to 40% to reach 100."""
    wanted = max(0.1 * rows, min(0.2 * rows, 200), min(0.4 * rows, 100))
    return _share(min(wanted, most), rows)


def _share(count: float, rows: int) -> float:
    return float(f"{count / rows:.3g}")
