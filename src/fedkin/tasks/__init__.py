"""What can be predicted, one file each. A new task is such a file, and its entry here."""

from collections.abc import Container

from fedkin.errors import InputError, suggest
from fedkin.tasks.anomaly import Anomaly
from fedkin.tasks.base import Task
from fedkin.tasks.classes import Classification
from fedkin.tasks.labels import Labels
from fedkin.tasks.number import Regression
from fedkin.tasks.survival import Survival

TASKS: dict[str, Task] = {
    task.name: task for task in (Classification(), Regression(), Survival(), Anomaly(), Labels())
}


class _WithALoss:
    def __contains__(self, name: object) -> bool:
        return task_named(name).has_loss


WITH_A_LOSS: Container[str] = _WithALoss()
"""The tasks that the methods for tables can fit."""


def task_named(name: object) -> Task:
    if not isinstance(name, str) or name not in TASKS:
        raise InputError(f"There is no task {name!r}. {suggest(str(name), TASKS)}")
    return TASKS[name]
