"""What learns: one file for each method."""

from trainables.extensions.table import Table
from trainables.methods.method import Method
from trainables.methods.own import OwnMethod

METHODS: Table[Method] = Table(__name__, Method, "a method", own=OwnMethod, first=("full", "lora"))
