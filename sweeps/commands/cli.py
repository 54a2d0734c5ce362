"""The `sweepwright` command. Each command imports what it needs, so that `--help` answers at once."""

import atexit
import contextlib
import gc
import io
import json
import signal
import sys
import webbrowser
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from trainables.errors import InputError, SweepError, without_secrets

if TYPE_CHECKING:
    from sweeps.folder.results import Results

app = typer.Typer(
    help="Compare ways to train a language model, each tuned on an equal budget.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Sweep = Annotated[
    str,
    typer.Argument(metavar="SWEEP", help="A sweep file, a recipe's name, or a data file with model=NAME."),
]
Folder = Annotated[str, typer.Argument(metavar="DIR", help="A sweep's folder, or its URL.")]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Overrides, such as train.steps=20.")
]
Out = Annotated[str | None, typer.Option(metavar="DIR", help="Where the results go. [default: runs/NAME]")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else, on standard output.")]
_LATEST = "latest"


@app.command()
def run(sweep: Sweep, overrides: Overrides = None, out: Out = None, as_json: Json = False) -> None:
    """Run a sweep. The same command again resumes it."""
    from sweeps.commands.run import run_in
    from sweeps.terminal.console import Terminal

    _conclude(run_in(Terminal(stderr=as_json), sweep, overrides or (), out), as_json)


@app.command()
def plan(sweep: Sweep, overrides: Overrides = None, as_json: Json = False) -> None:
    """Check a sweep and predict its memory and time, without training or fetching weights."""
    from sweeps.commands.plan import plan
    from sweeps.terminal.console import Terminal
    from sweeps.terminal.plan_view import show_plan

    terminal = Terminal(stderr=as_json)
    with terminal.working("Checking the sweep and tokenizing its data"):
        planned = plan(sweep, overrides or ())
    if as_json:
        print(json.dumps(planned, indent=1))
    else:
        show_plan(terminal, planned)


@app.command()
def train(
    sweep: Annotated[
        str, typer.Argument(metavar="SWEEP|DIR", help="A sweep file or recipe, or a sweep's folder.")
    ],
    overrides: Overrides = None,
    arm: Annotated[str | None, typer.Option(metavar="NAME", help="The arm of SWEEP to train.")] = None,
    trial: Annotated[
        str | None, typer.Option(metavar="ID", help="The trial of DIR to repeat, or an arm's best.")
    ] = None,
    out: Out = None,
    resume: Annotated[
        str | None,
        typer.Option(metavar="[STEP|PATH]", help="Go on from a checkpoint; alone, from the latest."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Train once in this process, with no Ray: to debug, repeat or train longer."""
    from sweeps.commands.train import train_in
    from sweeps.terminal.console import Terminal

    start = True if resume == _LATEST else resume or False
    _conclude(train_in(Terminal(stderr=as_json), sweep, overrides or (), arm, trial, out, start), as_json)


@app.command()
def finish(
    folder: Folder,
    overrides: Overrides = None,
    trial: Annotated[
        str | None, typer.Option(metavar="ID", help="Or an arm's name. [default: the best]")
    ] = None,
    with_eval: Annotated[bool, typer.Option("--with-eval", help="Train on the eval rows too.")] = False,
    out: Annotated[
        str | None, typer.Option(metavar="DIR", help="Where the results go. [default: DIR-final]")
    ] = None,
    as_json: Json = False,
) -> None:
    """Train a sweep's winner on all the data, at full length. The same command again resumes it."""
    from sweeps.commands.finish import finish_in
    from sweeps.terminal.console import Terminal

    _conclude(finish_in(Terminal(stderr=as_json), folder, overrides or (), trial, with_eval, out), as_json)


def _conclude(results: "Results", as_json: bool) -> None:
    if as_json:
        print(results.model_dump_json(indent=1))
    raise typer.Exit(0 if results.succeeded else 1)


@app.command()
def data(
    sweep: Sweep,
    overrides: Overrides = None,
    rows: Annotated[int, typer.Option(min=0, metavar="N", help="Examples to show from each split.")] = 3,
    as_json: Json = False,
) -> None:
    """Show how the rows were read, and which text carries loss."""
    from sweeps.commands.data import data
    from sweeps.terminal import data_view
    from sweeps.terminal.console import Terminal

    terminal = Terminal(stderr=as_json)
    description = data(sweep, overrides or (), rows=rows)
    if as_json:
        print(json.dumps(description, indent=1))
    else:
        data_view.show(description, terminal.console)


@app.command()
def status(folder: Folder, as_json: Json = False) -> None:
    """Show who leads, each arm's best so far, what is running, and the time left."""
    from sweeps.commands.status import status_of
    from sweeps.folder.storage import open_storage
    from sweeps.terminal.console import Terminal
    from sweeps.terminal.status_view import show_status

    found = status_of(open_storage(folder))
    if as_json:
        print(found.model_dump_json(indent=1))
    else:
        show_status(Terminal(), found)


@app.command()
def report(folder: Folder) -> None:
    """Write DIR/report.html, trials.csv and predictions.csv, also while the sweep runs."""
    from sweeps.commands.report import write_report

    print(write_report(folder))


@app.command()
def sync(
    folder: Folder,
    to: Annotated[
        str | None, typer.Option(metavar="URI", help="An MLflow store. [default: where the sweep tracked]")
    ] = None,
) -> None:
    """Fill an MLflow store from a sweep's folder. Nothing is added twice."""
    from sweeps.commands.sync import sync

    print(f"MLflow is up to date. The sweep's run is {sync(folder, to)}.")


@app.command()
def ui(
    folder: Folder,
    port: Annotated[
        int | None, typer.Option(min=1, max=65535, help="[default: 5000, or any that is free]")
    ] = None,
    browser: Annotated[bool, typer.Option(help="Open the page in a browser.")] = True,
) -> None:
    """Open the MLflow UI on a sweep's runs."""
    from sweeps.commands.ui import serving

    with contextlib.suppress(KeyboardInterrupt), serving(folder, port) as (link, server):
        print(f"{link}\nPress Ctrl-C to stop.", flush=True)
        if browser and sys.stdout.isatty():
            webbrowser.open(link)
        raise typer.Exit(1 if server.wait() else 0)


@app.command()
def predict(
    folder: Folder,
    file: Annotated[
        str | None,
        typer.Argument(metavar="[FILE]", help="Rows. [default: a text on each line typed or piped]"),
    ] = None,
    trial: Annotated[
        str | None,
        typer.Option(metavar="ID", help="Or the name of an arm or a reference. [default: the best]"),
    ] = None,
    max_new_tokens: Annotated[
        int | None, typer.Option(metavar="N", help="[default: the sweep's, or 2048]")
    ] = None,
    min_confidence: Annotated[
        float | None, typer.Option(metavar="P", help="With labels: an answer less likely than P is null.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Answer new rows with a trial's model and the sweep's own template."""
    from sweeps.commands.predict import predict_in

    predict_in(folder, file, trial, max_new_tokens, as_json, min_confidence)


@app.command()
def export(
    folder: Folder,
    to: Annotated[Path, typer.Option(metavar="PATH", help="A folder that is new, or empty; or FILE.gguf.")],
    trial: Annotated[
        str | None, typer.Option(metavar="ID", help="Or an arm's name. [default: the best]")
    ] = None,
    format: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="merged (the default), adapter, gguf or ollama; a config for axolotl, llamafactory or trl. "
            "What trained nothing is a prompt.",
        ),
    ] = None,
    dtype: Annotated[
        str | None, typer.Option(metavar="bf16|fp16|fp32", help="Of a whole model's weights.")
    ] = None,
    quantize: Annotated[
        str | None, typer.Option(metavar="TYPE", help="For gguf and ollama, such as q8_0 or q4_k_m.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Write a trial's model for stock libraries, and check it by loading it again."""
    from sweeps.commands.export import export
    from sweeps.terminal.console import Terminal

    terminal = Terminal(stderr=as_json)
    with terminal.working("Writing the export and checking it"):
        done = export(folder, to, trial=trial, format=format, dtype=dtype, quantize=quantize)
    if as_json:
        print(done.model_dump_json(indent=1))
    else:
        terminal.line(f"Wrote {done.trial} ({done.format}) to {done.path}", "bold")
        if done.check:
            terminal.line(done.check.describe())
        if done.quantization:
            for sentence in done.quantization.sentences():
                terminal.line(sentence)
        for note in done.notes:
            terminal.note(note)
        if done.next_command:
            terminal.line(f"Next: {done.next_command}", "cyan")


@app.command()
def recipes() -> None:
    """List the built-in sweep files."""
    from sweeps.commands.init import list_recipes

    for name, summary in list_recipes().items():
        print(f"{name:<16}{summary}")


@app.command()
def init(
    source: Annotated[
        str,
        typer.Argument(
            metavar="FILE|RECIPE", help="A data file; an Axolotl, LLaMA-Factory or TRL config; or a recipe."
        ),
    ],
    overrides: Overrides = None,
    model: Annotated[str | None, typer.Option(metavar="NAME", help="A hub name or a folder.")] = None,
    inputs: Annotated[
        list[str] | None,
        typer.Option("--input", metavar="COLUMN", help="What the model sees. Repeat it for several."),
    ] = None,
    answer: Annotated[str | None, typer.Option(metavar="COLUMN", help="What the model should say.")] = None,
    ignore: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="A column or a config's key to leave out. Repeat it for several."),
    ] = None,
    to: Annotated[Path, typer.Option(metavar="DIR", help="The folder to write into.")] = Path(),
) -> None:
    """Write DIR/sweep.yaml for your data or config, or copy a recipe, to edit."""
    from sweeps.commands.init import init

    for path in init(
        source, overrides or (), model=model, inputs=inputs or (), answer=answer, ignore=ignore or (), to=to
    ):
        print(f"Wrote {path}")


@app.command("check-gpu")
def check_gpu(
    device: Annotated[Literal["cuda", "cpu"], typer.Option(help="cpu only tries the check itself.")] = "cuda",
    bench: Annotated[
        bool, typer.Option("--bench", help="Time the loop beside stock transformers and peft.")
    ] = False,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="[default: gpu-check.json, or gpu-bench.json]")
    ] = None,
) -> None:
    """Check the loop on this machine's GPU, or time it. It needs no Ray, MLflow or download."""
    from trainables.gpu_check import check

    raise typer.Exit(0 if check(device, bench=bench, out=out) else 1)


@app.command("runtime-env")
def runtime_env() -> None:
    """Print a runtime environment with which `ray job submit` takes this Sweepwright along."""
    import yaml

    from sweeps.commands.runtime_env import runtime_env

    print(yaml.safe_dump(runtime_env(), sort_keys=False), end="")


def _with_resume_value(arguments: list[str]) -> list[str]:
    """typer has no option whose value may be left out, so give a bare `--resume` one."""
    following = [*arguments[1:], "--"]
    return [
        f"--resume={_LATEST}" if word == "--resume" and (after[:1] == "-" or "=" in after) else word
        for word, after in zip(arguments, following, strict=False)
    ]


def main() -> None:
    # By default a fifth of importing torch and transformers is spent collecting, and most of leaving.
    gc.set_threshold(50_000, 50)
    atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name that the locale lacks must not end a sweep
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that clean-ups run
    try:
        app(_with_resume_value(sys.argv[1:]), prog_name="sweepwright")
    except (InputError, SweepError, OSError) as error:
        from sweeps.wording import printable

        print(*map(printable, without_secrets(str(error)).split("\n")), sep="\n", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
    except SystemExit as ending:
        sys.exit(1 if ending.code == 130 else ending.code)  # typer's status for Ctrl-C
