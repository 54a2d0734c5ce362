"""What updates the weights: one file for each optimizer."""

from trainables.extensions.table import Table
from trainables.optimizers.optimizer import Optimizer
from trainables.optimizers.own import OwnOptimizer

OPTIMIZERS: Table[Optimizer] = Table(__name__, Optimizer, "an optimizer", own=OwnOptimizer)
