"""What the preflight, the scheduler, the summary and the commands ask about a kind of trial."""

from abc import ABC, abstractmethod
from contextlib import closing
from typing import TYPE_CHECKING

from trainables.methods import METHODS
from trainables.settings import Settings

if TYPE_CHECKING:
    from trainables.training.job import Job, Outbox
    from trainables.training.process_group import ProcessGroup
    from trainables.training.trial_model import ModelCache


class TrialKind(ABC):
    """What a trial does, what it needs, and what it leaves behind.

    The defaults are those of training in the built-in loop. Checking a sweep file reads the table of kinds,
    so their files import torch only inside functions.
    """

    name: str
    priority = 1  # of the kinds that take a trial, the highest gets it

    # Whether Sweepwright loads its model and tokenizes its rows. Only then can its memory and time be
    # predicted, and only then are its scores and answers stored row by row.
    is_prepared = True
    needs_row_text = False  # whether the token folders must keep each row's text too
    trains = True  # whether it changes weights, and so has a rate and a length to search
    has_checkpoints = True  # whether it goes on from where it was stopped. Otherwise it starts again
    # Whether its rungs count its own reports. Otherwise they are shares of its steps.
    rungs_count_reports = False
    export_format: str | None = "merged"  # what `export` writes by default. None if it hands over nothing

    @abstractmethod
    def takes(self, method: str | None, trainer: str | None) -> bool:
        """Whether a trial with that method, in a sweep with that trainer, can be of this kind."""

    def is_random(self, settings: Settings) -> bool:
        """Whether another seed may give another score. If not, a finalist is confirmed only once."""
        return METHODS[settings.method].is_random(settings)

    def run(
        self, job: "Job", outbox: "Outbox", cache: "ModelCache | None", group: "ProcessGroup | None"
    ) -> None:
        """Put the trial's records into `outbox`. The last one has its final status."""
        from trainables.training.loop import run_trial

        with closing(run_trial(job, cache, group, outbox)) as records:
            for record in records:
                outbox.put(record)


class Training(TrialKind):
    """The usual kind: the built-in loop trains the model with one of the methods."""

    name = "training"
    priority = 0

    def takes(self, method: str | None, trainer: str | None) -> bool:
        return True


TRAINING = Training()
