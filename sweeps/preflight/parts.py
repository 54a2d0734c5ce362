"""Tries out the trainer, metrics, backends, optimizers and methods of a sweep before a trial needs them.

This matters most for the user's own code, whose mistakes would otherwise show only in a worker.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from search_spaces.space import Point
from sweeps.config.document import Location
from sweeps.config.sweep_file import SweepFile
from sweeps.folder.own_code import own_parts
from trainables.backends.spec import check_backend
from trainables.errors import InputError
from trainables.extensions.passed import is_passed
from trainables.extensions.user_code import describe, is_only_here, load
from trainables.hardware.detection import available_devices
from trainables.methods import METHODS
from trainables.methods.own import OwnMethod
from trainables.models.files import empty_model
from trainables.models.source import ModelSource
from trainables.optimizers import OPTIMIZERS
from trainables.optimizers.own import OwnOptimizer
from trainables.scoring.own_function import OwnFunction
from trainables.settings import Device, Settings

_MOST_TRIED = 6  # of an arm's settings: each try builds the model, without its weights


@dataclass
class TriedParts:
    notes: list[str] = field(default_factory=list)
    own_parameters: dict[str, dict[str, int]] = field(default_factory=dict)  # by model, then by method


def try_parts(
    file: SweepFile, points: Mapping[str, Sequence[Point]], models: Mapping[str, ModelSource], device: Device
) -> TriedParts:
    """Try the sweep's parts at each arm's corners, which `points` gives by arm.

    A part that fails raises `InputError`, with the line of the sweep file that names it.
    """
    tried, base = TriedParts(), file.base
    if file.sweep.trainer:
        from trainables.training.user_trainer import load_trainer

        with _named_at(file, ("trainer",)):
            load_trainer(file.sweep.trainer, base)
        return tried
    for metric in file.sweep.metrics:
        with _named_at(file, ("metrics",)):
            if metric.function:
                OwnFunction(metric, base, afresh=True)
    for arm, corners in points.items():
        for backend, precision in dict.fromkeys(
            (p["backend"], p["precision"]) for p in corners if "backend" in p
        ):
            with _named_at(file, _setting(file, arm, "backend")):
                check_backend(backend, device, precision, base)
        for settings in _some(corners, "optimizer"):
            if isinstance(optimizer := OPTIMIZERS[settings.optimizer], OwnOptimizer):
                with _named_at(file, _setting(file, arm, "optimizer")):
                    if device in available_devices():
                        tried.notes += filter(None, [optimizer.try_out(settings, base, device)])
                    else:  # it may need the workers' GPU
                        load(optimizer.name, base).check_signature("parameter_groups", "settings")
        for settings in _some(corners, "method", "model"):
            if isinstance(method := METHODS[settings.method], OwnMethod) and settings.model:
                with _named_at(file, _setting(file, arm, "method")):
                    _count(method, settings, models[settings.model], file, tried)
    tried.notes = list({note.split()[0]: note for note in tried.notes}.values())  # one for each part
    return tried


def refuse_unimportable(file: SweepFile, *, on_cluster: bool) -> None:
    """Refuse a user's function that the workers could not import, since trials run in other processes."""
    for name in own_parts(file.sweep):
        module, _, function = name.partition(":")
        remedy = f"to a file such as {file.base / 'own.py'}, and write own:{function}."
        if is_only_here(name, file.base):
            raise InputError(
                f"{name} exists only in this process, and the trials run in others, which cannot import "
                f"{module}. Pass the function itself in place of its name, or move it {remedy}"
            )
        if on_cluster and is_passed(name):
            raise InputError(f"A cluster's nodes cannot import {function}. Move it {remedy}")


def _count(
    method: OwnMethod, settings: Settings, model: ModelSource, file: SweepFile, tried: TriedParts
) -> None:
    try:
        count = method.count_on(empty_model(model), settings, file.base)
    except RuntimeError as error:  # torch's, for reading a value from a tensor that has none
        tried.notes.append(
            f"{method.name} cannot be tried without the weights ({describe(error)}), so its memory is "
            "estimated like LoRA's."
        )
    else:
        counts = tried.own_parameters.setdefault(model.name, {})
        counts[method.name] = max(count, counts.get(method.name, 0))


def _some(corners: Sequence[Point], *names: str) -> Iterator[Settings]:
    """Yield a few evenly spaced corners for each combination of values of the named settings."""
    alike: dict[tuple[object, ...], list[Point]] = {}
    for point in corners:
        alike.setdefault(tuple(map(point.get, names)), []).append(point)
    for points in alike.values():
        for place in sorted({n * (len(points) - 1) // (_MOST_TRIED - 1) for n in range(_MOST_TRIED)}):
            yield Settings.of(points[place])


def _setting(file: SweepFile, arm: str, name: str) -> Location:
    return (
        ("train", name)
        if name in file.sweep.train and name not in file.sweep.arms[arm]
        else ("arms", arm, name)
    )


@contextmanager
def _named_at(file: SweepFile, location: Location) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise type(error)(str(file.document.error(location, f": {error}"))) from error
