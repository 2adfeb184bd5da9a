"""Where the masks of new data lie, for a run that has ended."""

import logging
import tomllib
from collections.abc import Iterator
from pathlib import Path

from fedkin.core.text import printable
from fedkin.data.readers.images.mask_files import mirror_of
from fedkin.data.readers.options import ReadOptions
from fedkin.data.readers.paths import OWN_MASKS
from fedkin.runs.opening import PathLike
from fedkin.store.reading import read_config
from fedkin.tasks import TASKS

log = logging.getLogger("fedkin")


def reading_with_masks(
    options: ReadOptions, run: Path | None, data: Path, masks: PathLike | None
) -> ReadOptions:
    """Returns the run's options, for ``data`` and the folder that is given or found for its masks.

    None is looked for unless the run had masks, or its task is one for which they only score.
    """
    if masks is None and (options.masks or not TASKS[options.task].needs_labels):
        masks = next(filter(Path.is_dir, _mirrors(run, data.resolve())), None)
        if masks:
            log.info("The masks are those in %s.", printable(str(masks)))
    return options.model_copy(update={"masks": str(masks)}) if masks else options


def _mirrors(run: Path | None, data: Path) -> Iterator[Path]:
    """Yields the folders that might mirror ``data``, as masks/test/east does test/east."""
    if not data.is_dir():
        return
    yield data / OWN_MASKS
    names, own = [OWN_MASKS], tomllib.loads(read_config(run) if run else "").get("data", {})
    if isinstance(own.get("masks"), str) and "sites" in own:
        masks, sites = Path(own["masks"]), Path(own["sites"]).resolve()
        if data.is_relative_to(sites) and masks.is_dir():
            yield mirror_of(sites, masks) / data.relative_to(sites)
        # Of truth/sites beside sites, the name is truth.
        names[:0] = [name for name in masks.parts if name not in sites.parts][-1:]
    yield from (top / name / data.relative_to(top) for top in data.parents for name in names)
