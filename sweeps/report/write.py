"""`report.html`, `trials.csv` and `predictions.csv`, from a sweep's folder alone."""

import shlex
from importlib.resources import files
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined
from plotly.offline import get_plotlyjs

from sweeps import wording
from sweeps.folder.own_files import REPORT, place_for
from sweeps.folder.results import Results
from sweeps.folder.selection import common_score, losses_compare, ranked_arms, recommended_trial
from sweeps.folder.storage import load_results
from sweeps.report import sections
from sweeps.report.abstaining import abstaining_section
from sweeps.report.arm_charts import interval_charts
from sweeps.report.commands import export_of, folder_digests
from sweeps.report.curve_charts import curve_charts
from sweeps.report.errors.section import errors_of
from sweeps.report.figure import arm_colours
from sweeps.report.importance import effects
from sweeps.report.length_chart import length_chart
from sweeps.report.more_data import more_data
from sweeps.report.search_charts import cost_charts, rate_chart
from sweeps.report.spreadsheets import write_predictions, write_trials
from sweeps.summary.comparison import Group, comparison
from sweeps.summary.notes import cautions
from trainables.storage.files import replace_text

_PARTS = ("report", "commands", "errors")  # each has a style sheet and a script


def write_files(folder: Path, uri: str | None = None) -> Path:
    """Write the files, each atomically, and return the report's path. The sweep may be running.

    `uri` is where the sweep is kept, if `folder` is only a copy.
    """
    results = load_results(folder)
    write_trials(results, folder)
    write_predictions(results, folder)
    replace_text(path := place_for(REPORT, folder), _page(results, folder, uri))
    return path


def renew_report(folder: Path, uri: str | None) -> None:
    """Before it goes to MLflow. One without the mark may hold fields that are not to leave the folder."""
    if (path := place_for(REPORT, folder)).exists():
        with path.open("rb") as file:
            is_marked = b'<meta name="generator"' in file.read(1024)
        if not is_marked:
            replace_text(path, _page(load_results(folder), folder, uri))


def _page(results: Results, folder: Path, uri: str | None) -> str:
    pages = Environment(
        loader=PackageLoader("sweeps.report", "page"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    pages.filters |= {"number": wording.number, "setting": wording.setting, "counted": wording.counted}
    pages.filters |= {"quoted": shlex.quote, "memory": wording.memory}
    assets, best, arms = files("sweeps.report") / "page", sections.best_trial(results), ranked_arms(results)
    export = export_of(results, folder)
    return pages.get_template("report.html").render(
        results=results,
        comparison=comparison(results),
        Group=Group,
        caution_count=len(cautions(results)),
        arms=arms,
        colours=arm_colours(results),
        facts=sections.facts(results),
        intervals=interval_charts(results),
        costs=cost_charts(results),
        score=common_score(results),
        losses_compare=losses_compare(results),
        rates=rate_chart(results),
        lengths=length_chart(results),
        more_data=more_data(results, folder),
        curves=curve_charts(results, folder),
        effects={arm: found for arm in arms if (found := effects(results, arm))},
        best=best,
        errors=best and errors_of(results, folder, best.arm, export.trial.id if export else None),
        abstaining=abstaining_section(results, folder),
        recommended=recommended_trial(results),
        export=export,
        uri=uri,
        folder_digests=folder_digests(folder),
        failures=sections.failures(results),
        trial_settings=sections.trial_settings,
        trial_marks=sections.trial_marks(results),
        trial_columns=sections.trial_columns,
        style="".join((assets / f"{part}.css").read_text(encoding="utf-8") for part in _PARTS),
        script="".join((assets / f"{part}.js").read_text(encoding="utf-8") for part in _PARTS),
        plotly=get_plotlyjs(),
    )
