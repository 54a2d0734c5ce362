"""`data.retain`: text that a model should not get worse at, prepared as a held-out split of its own."""

from typing import cast

from trainables.data.examples import HeldOut

SPLIT = cast(HeldOut, "retain")  # the one split of such a folder
