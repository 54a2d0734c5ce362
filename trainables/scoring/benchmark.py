"""A task of lm-evaluation-harness as a metric: `{name: lm_eval, task: arc_easy}` under `metrics`.

The harness runs in the trial's worker, on the model as it stands in memory. It is an optional extra, and is
imported only inside functions.
"""

import copy
import io
import logging
import random
import re
from collections.abc import Iterator
from contextlib import chdir, contextmanager, redirect_stderr
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from trainables.errors import InputError, MissingFileError, without_secrets
from trainables.fields import Checked, Count, Whole
from trainables.storage.cache import content_key

_SEED = 1234  # the harness's own, for numpy and for drawing the shots


class BenchmarkRows(Checked):
    """What the preflight found of a benchmark's rows."""

    rows: int
    fingerprint: str  # of the requests and their right answers


class Benchmark(Checked):
    name: Literal["lm_eval"] = "lm_eval"
    task: Annotated[str, Field(min_length=1)]  # the name of a task or a group, or a task's YAML file
    score: str | None = None  # as the harness reports it: `acc_norm`, or `exact_match,strict-match`
    limit: Count | None = None
    shots: Whole | None = None
    batch_size: Count = 1

    @property
    def metric(self) -> str:
        """The name under which trials record it."""
        parts = [self.name, Path(self.task).stem if self._is_file else self.task, self.score]
        return re.sub(r"[^A-Za-z0-9]+", "_", "_".join(filter(None, parts)))

    @property
    def _is_file(self) -> bool:
        return self.task.endswith((".yaml", ".yml"))

    def check(self, base: Path) -> BenchmarkRows:
        """Load the task and build its requests, so that what would fail after a training run fails now."""
        if find_spec("lm_eval") is None:
            raise InputError("metrics: lm_eval is an optional extra. Run: pip install 'sweepwright[lm_eval]'")
        if self._is_file and not (base / self.task).is_file():
            raise MissingFileError(
                f"metrics: no such task file: {base / self.task}. A path is relative to the sweep file."
            )
        asked = []
        try:
            with _quiet():
                for task in self._load(base)["tasks"].values():
                    self._score_of(task)
                    task.build_all_requests(limit=self.limit)
                    asked += [
                        ((task.task_name, one.doc_id), str([one.args, task.doc_to_target(one.doc)]))
                        for one in task.instances
                    ]
        except InputError:
            raise
        except Exception as error:  # the harness, a task's own code or the hub may raise anything
            said = without_secrets(f"{type(error).__name__}: {error}").partition("\n")[0]
            raise InputError(f"metrics: lm_eval cannot load the task {self.task}: {said}") from error
        return BenchmarkRows(rows=len(dict(asked)), fingerprint=content_key([whole for _, whole in asked]))

    def scores(self, model: Any, tokenizer: Any, base: Path) -> list[float]:
        """Return each row's score. The rows of a group's tasks follow each other."""
        import torch
        from lm_eval.evaluator import evaluate
        from lm_eval.models.huggingface import HFLM

        # The harness sets autocast anew, and would turn the trial's off.
        device = model.device.type
        autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
        with _quiet():
            # The harness would tie the head to the embedding, though training may have set them apart.
            model.tie_weights = lambda: None
            try:
                wrapped = HFLM(
                    model,
                    backend="causal",
                    tokenizer=copy.deepcopy(tokenizer),  # it may be given a padding token
                    batch_size=self.batch_size,
                    mixed_precision_dtype=autocast,
                )
            finally:
                del model.tie_weights
            loaded = self._load(base)
            samples = evaluate(wrapped, loaded, limit=self.limit, bootstrap_iters=0)["samples"]
        found = []
        for name, task in sorted(loaded["tasks"].items()):
            score, chosen = self._score_of(task)
            found += [float(row[score]) for row in samples[name] if row["filter"] == chosen]
        return found

    def _load(self, base: Path) -> Any:
        """Load the tasks with the seeds and the shots that the harness's own command would use."""
        import numpy as np

        random.seed(0)
        np.random.seed(_SEED)
        with chdir(base):  # a task file names its data from there
            loaded = _index(is_empty=self._is_file).load([self.task])
        for task in loaded["tasks"].values():
            if getattr(task, "UNSAFE_CODE", False):
                raise InputError(
                    f"metrics: {self.task} runs the code that a model writes. Choose another task."
                )
            own = task.get_config("num_fewshot")
            task.set_config("num_fewshot", (own or 0) if self.shots is None or own == 0 else self.shots)
            task.set_fewshot_seed(_SEED)
        return loaded

    def _score_of(self, task: Any) -> tuple[str, str]:
        """Return the task's score and filter. Only a mean over rows has an interval."""
        from lm_eval.api.metrics import mean

        means = [n for n, how in task.aggregation().items() if how is mean and task.higher_is_better()[n]]
        filters = [one["name"] for one in task.get_config("filter_list") or [{"name": "none"}]]
        known = [(score, name) for score in means for name in filters]
        wanted = (one for one in known if self.score in (None, one[0], ",".join(one)))
        if found := next(wanted, None):
            return found
        choices = "; ".join(",".join(one).removesuffix(",none") for one in known)
        raise InputError(
            f"metrics: the score of {task.task_name} must be a mean over rows, where more is better. "
            + (f"Set score to one of: {choices}." if known else "It has none, so choose another task.")
        )


@cache
def _index(*, is_empty: bool) -> Any:
    """Listing the harness's own tasks reads thousands of files."""
    from lm_eval.tasks import TaskManager

    return TaskManager(include_defaults=not is_empty)


@contextmanager
def _quiet() -> Iterator[None]:
    logger = logging.getLogger("lm_eval")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with redirect_stderr(io.StringIO()):  # its progress bars have no switch
            yield
    finally:
        logger.setLevel(level)
