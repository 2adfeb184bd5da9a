"""What can be predicted, one file each. A new task is such a file, and its entry here."""

from fedkin.errors import InputError, suggest
from fedkin.tasks.base import Task
from fedkin.tasks.classes import Classification
from fedkin.tasks.number import Regression
from fedkin.tasks.survival import Survival

TASKS: dict[str, Task] = {task.name: task for task in (Classification(), Regression(), Survival())}


def task_named(name: object) -> Task:
    if not isinstance(name, str) or name not in TASKS:
        raise InputError(f"There is no task {name!r}. {suggest(str(name), TASKS)}")
    return TASKS[name]
