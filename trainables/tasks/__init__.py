"""What a sweep trains for, from rows to a loss: one file for each task."""

from trainables.extensions.table import Table
from trainables.tasks.task import Task

TASKS = Table(__name__, Task, "a task")
