"""What `forked.py` imports ahead. Not Ray, which reads its settings as it is imported."""

import gc

import sweeps.commands.run
import sweeps.commands.train  # noqa: F401
import trainables.runners.staging  # noqa: F401
from trainables.models.adapters import import_peft

import_peft()
gc.freeze()
