"""A method says which weights learn: all of them, an adapter such as LoRA, or none for a prompt.

`method.py` defines the interface. `METHODS` finds the methods in this folder by name, and takes a user's
`module:function` through `own.py`. `priors.py` holds the default search ranges, and `targets.py` picks the
layers that get an adapter. Checking a sweep file imports this package, so a method imports torch and peft
only inside its functions.
"""

from trainables.extensions.table import Table
from trainables.methods.method import Method
from trainables.methods.own import OwnMethod

METHODS: Table[Method] = Table(__name__, Method, "a method", own=OwnMethod, first=("full", "lora"))
