"""The losses of `task: preference`: one file for each."""

from trainables.extensions.table import Table
from trainables.losses.loss import PreferenceLoss
from trainables.losses.sft import SFT
from trainables.settings import Settings

PREFERENCE_LOSSES = Table(__name__, PreferenceLoss, "a loss")


def loss_of(settings: Settings) -> PreferenceLoss:
    return PREFERENCE_LOSSES[settings.loss] if settings.loss else SFT
