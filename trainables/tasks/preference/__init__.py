"""Learning from chosen and rejected answers, by one of the losses in `trainables/losses`."""

from trainables.tasks.preference.task import PreferenceTask

PREFERENCE = PreferenceTask()
