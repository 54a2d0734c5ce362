"""The preference task learns from chosen and rejected answers, by a loss from `trainables/losses`.

`task.py` is light enough for checking a sweep file. A trial also loads `rows.py`, which shapes the rows for
its loss, `reference.py`, which stands in for the reference model, and `criterion.py`.
"""

from trainables.tasks.preference.task import PreferenceTask

PREFERENCE = PreferenceTask()
