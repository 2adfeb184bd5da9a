"""From a name or a path to a data set."""

import os
from pathlib import Path

from fedkin.data import digits, published
from fedkin.data.dataset import Dataset
from fedkin.data.parquet import read_parquet
from fedkin.errors import InputError, suggest

EMBEDDED = {"digits": digits.plain, "digits-shifted": digits.shifted}
BUILT_IN = (*EMBEDDED, *published.CATALOG)


def load(source: str | os.PathLike[str], *, size: int | None = None) -> Dataset:
    """Loads a data set.

    Args:
        source: digits, digits-shifted, mnist, fashion-mnist, cifar10, cifar100 or svhn; or image
            Parquet in the Hugging Face layout, by its path or by its name in ``FEDKIN_DATA``.
        size: Scales every image to this height and width.
    """
    name = source.strip().lower() if isinstance(source, str) else None
    if name in EMBEDDED:
        data = EMBEDDED[name]()
    elif name in published.CATALOG:
        data = published.load(name)
    else:
        data = read_parquet(_find(Path(source).expanduser()), size)
    return data if size is None else data.resized(size)


def _find(path: Path) -> Path:
    is_bare_name = len(path.parts) == 1
    elsewhere = [root / path for root in published.data_roots()] if is_bare_name else []
    for candidate in (path, *elsewhere):
        if path.parts and os.path.exists(candidate):  # noqa: PTH110 - Path.exists can raise
            return candidate
    if len(path.parts) > 1:
        raise InputError(f"There is no data at {path}.")
    raise InputError(
        f"'{path}' is not a built-in data set, a path, or a folder in FEDKIN_DATA. "
        + suggest(str(path), BUILT_IN)
    )
