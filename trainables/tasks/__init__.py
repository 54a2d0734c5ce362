"""A task says what a sweep trains for: how its data becomes rows, and how the rows become a loss.

`task.py` and `criterion.py` define the interface, and `TASKS` finds the tasks in this folder by name. The
loop and the preflight ask the `Task` object, so a new task changes neither. Checking a sweep file imports
this package, so a task imports torch only inside its functions.
"""

from trainables.extensions.table import Table
from trainables.tasks.task import Task

TASKS = Table(__name__, Task, "a task")
