"""Which class holds the good images, for the task "anomaly"."""

from collections.abc import Iterable

from fedkin.core.text import some
from fedkin.data.names import in_order, value_key
from fedkin.errors import InputError

ANOMALY = "anomaly"
USUAL_NAMES = ("normal", "good", "ok", "0")
"""The classes that are normal where the settings name none."""
MOST_LISTED = 20


def is_normal(name: str, normal: str | None) -> bool:
    return value_key(name) in ((value_key(normal),) if normal else USUAL_NAMES)


def require_normal(classes: Iterable[str], normal: str | None) -> None:
    """Refuses the classes of all sites together, if there are some and none is the normal one."""
    names = in_order(set(classes))
    if not names or any(is_normal(name, normal) for name in names):
        return
    listed = some(names, MOST_LISTED)
    if normal:
        raise InputError(
            f"data.normal is '{normal}', but no image has that class. Set it to the class of the "
            f"good images. The classes are {listed}."
        )
    raise InputError(
        f"Nothing says which of the classes {listed} holds the good images. "
        "Name it in data.normal, or call it 'good'."
    )


def one_class(name: str) -> InputError:
    return InputError(
        f"Every labeled training image is '{name}', so a model of classes could only ever answer "
        "that. If these are the good ones, learn what they look like: `fedkin init` then chooses "
        "the task anomaly by itself. Otherwise label images of another class."
    )


def not_images(what: object) -> InputError:
    return InputError(
        f'The task "anomaly" learns from the patches of images, and {what} holds none. '
        'For a table or vectors, label some of each kind and set data.task = "classes".'
    )
