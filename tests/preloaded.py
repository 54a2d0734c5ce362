"""What `forked.py` imports ahead. Not Ray, which reads its settings as it is imported."""

import gc
import importlib
import sys

from trainables.models.adapters import import_peft
from trainables.runners.worker import import_before_fork

for module in (
    *("sweeps.commands.cli", "sweeps.commands.run", "sweeps.commands.train", "sweeps.report.write"),
    *("sweeps.scheduling.scheduler", "sweeps.tracking.writer", "trainables.runners.staging"),
    *(
        "mlflow.pyfunc",
        "mlflow.store.tracking.sqlalchemy_store",
        "mlflow.store.model_registry.sqlalchemy_store",
    ),
):
    importlib.import_module(module)
import_before_fork()
import_peft()
assert "ray" not in sys.modules
gc.freeze()
