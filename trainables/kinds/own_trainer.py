"""Trials that the user's own function runs, in place of the built-in loop."""

from typing import TYPE_CHECKING

from trainables.kinds.kind import TrialKind
from trainables.settings import Settings

if TYPE_CHECKING:
    from trainables.training.job import Job, Outbox
    from trainables.training.process_group import ProcessGroup
    from trainables.training.trial_model import ModelCache


class OwnTrainer(TrialKind):
    """The function loads its own model and data, and returns its own scores. Sweepwright only searches."""

    name = "trainer"
    priority = 2  # whatever the method is, the function gets it as a setting
    is_prepared = False
    has_checkpoints = False
    rungs_count_reports = True
    export_format = None

    def takes(self, method: str | None, trainer: str | None) -> bool:
        return trainer is not None

    def is_random(self, settings: Settings) -> bool:
        return True

    def run(
        self, job: "Job", outbox: "Outbox", cache: "ModelCache | None", group: "ProcessGroup | None"
    ) -> None:
        from trainables.training.user_trainer import run_user_trainer

        run_user_trainer(job, outbox)


OWN_TRAINER = OwnTrainer()
