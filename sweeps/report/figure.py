"""What all charts share. A figure is the JSON that plotly.js draws."""

import html
from collections.abc import Iterable
from itertools import cycle
from typing import Any

from sweeps.folder.results import Results, Trial
from sweeps.wording import named_setting, number, printable

Figure = dict[str, Any]
MUTED = "#858c98"  # like the arms' colours, it shows on both themes; report.css colours text and grids
# The first six are Okabe and Ito's, which colour-blind readers can tell apart.
_PALETTE = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#8b6bd6", "#a07a52")


def arm_colours(results: Results) -> dict[str, str]:
    return dict(zip(results.arms, cycle(_PALETTE)))


def label(text: str, limit: int = 40) -> str:
    """Users' text for plotly, which would otherwise follow its tags and links."""
    text, half = printable(text), (limit - 1) // 2
    # Long names often differ only at the end.
    return html.escape(text if len(text) <= limit else f"{text[:half]}…{text[-half:]}", quote=False)


def searched_settings(results: Results, trial: Trial) -> list[str]:
    names = [name for name in results.arms[trial.arm].searched if name in trial.ran_with]
    return [named_setting(name, trial.ran_with[name]) for name in names]


def hover(results: Results, trial: Trial, *metrics: str) -> str:
    lines = [f"{trial.status}{', baseline' * trial.baseline}", *searched_settings(results, trial)]
    lines += [f"{name} {number(trial.metrics[name])}" for name in metrics if name in trial.metrics]
    return "<br>".join([f"<b>{label(trial.id)}</b>", *(label(line, 60) for line in lines)])


def axis(title: str, values: Iterable[float] = ()) -> dict[str, Any]:
    """An axis, logarithmic when `values` spread so far that the small ones would merge."""
    seen = list(values) or [0.0]
    low, high = min(seen), max(seen)
    ticks = {}
    if low > 0 and high > 4 * low:
        steps = "D1" if high < 6 * low else "D2" if high < 300 * low else None
        ticks = {"type": "log", "dtick": steps, "minorloglabels": "complete"}
    return {
        "title": {"text": label(title, 50), "font": {"size": 12}, "standoff": 10},
        "zeroline": False,
        "automargin": True,
        **ticks,
    }


def trace(x: Iterable[Any], y: Iterable[Any], mode: str, **style: Any) -> dict[str, Any]:
    hoverinfo = "text" if "hovertext" in style else "skip"
    shown = {"hoverinfo": hoverinfo, "showlegend": "name" in style}
    return {"type": "scatter", "x": list(x), "y": list(y), "mode": mode, **shown, **style}


def figure(
    traces: list[dict[str, Any]], x: dict[str, Any], y: dict[str, Any], height: int = 340, **layout: Any
) -> Figure:
    return {
        "data": traces,
        "layout": {
            "xaxis": x | {"tickangle": 0},  # report.js drops the labels that have no room
            "yaxis": y,
            "height": height,
            "margin": {"l": 10, "r": 14, "t": 12, "b": 10},
            "font": {"family": "system-ui, sans-serif", "size": 12},
            "paper_bgcolor": "transparent",
            "plot_bgcolor": "transparent",
            "legend": {"orientation": "h", "x": 0, "y": 1.02, "yanchor": "bottom"},
            "hovermode": "closest",
            "hoverlabel": {"align": "left"},
            **layout,
        },
    }
