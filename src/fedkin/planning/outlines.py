"""What a real site tells a coordinator who drafts a config, from its files and its own settings.

These functions take nothing from the server. So a site gives the same replies however often, and
with whatever options, it is asked.
"""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from fedkin.agreement.site import SiteFiles, example_counts, example_form
from fedkin.agreement.site_columns import column_names
from fedkin.agreement.site_files import divided, screened
from fedkin.config.checking import Table
from fedkin.config.sections import Data, resolve_split
from fedkin.core import on_site
from fedkin.core.releases import PUBLIC, PUBLIC_NAMES
from fedkin.core.state import Values
from fedkin.data.names import column_key
from fedkin.data.readers.paths import kind_of
from fedkin.errors import InputError
from fedkin.models.huggingface import PATCH
from fedkin.planning.columns import LABEL_NAMES
from fedkin.planning.encoder import LARGER_SIDES, LARGEST_FROM_SCRATCH_ON_GPU
from fedkin.planning.guessing import Reading, guessed, quietly, reader_of
from fedkin.planning.signals import guess_layout
from fedkin.planning.texts import guess_text
from fedkin.privacy import Policy


@dataclass(frozen=True)
class Outline:
    """One site's screened files, with the label and the task that `init` would take there."""

    files: SiteFiles
    task: str | None
    """None if the site cannot tell, or may not."""
    label: str | None
    """The key of the column that the task is about. None if the site finds its labels unaided."""

    @classmethod
    def of(cls, path: Path, own: Table, policy: Policy) -> "Outline":
        """``own`` holds the site's own settings of [data]."""
        wants_noise = bool(policy.max_epsilon) or policy.scope == "all"
        with quietly():
            data = first_reading(path, own, policy)
            hold_out = resolve_split({}, Data(sites=str(path), task=data.settings.task))
            [files] = divided(data.sites, hold_out, 0, data.settings.decoder)
            files = screened(
                files, policy, data.settings, "noise" if wants_noise else "crowd", None
            )
            with suppress(InputError):
                if not wants_noise:  # one record can change a guess
                    return cls._with_guesses(files, path, data)
        return cls(files, None, None)

    @classmethod
    def _with_guesses(cls, files: SiteFiles, path: Path, data: Reading) -> "Outline":
        whole, task = guessed([path], reader_of(path), data.chosen, is_alone=True)
        if data.settings.label or not files.records.headers:
            return cls(files, task.task, None)
        # Beside texts, nothing shows that the first row is a header, so only a stock name leaves.
        key = column_key(whole.settings.label or "label")
        if task.event or key not in (*LABEL_NAMES, *_offered(files)):
            return cls(files, None, None)
        return cls(files, task.task, key)


@on_site(releases={"counts": PUBLIC, "form": PUBLIC, "side": PUBLIC, "task": PUBLIC})
def outline(site: Outline) -> Values:
    """Releases what a run's handshake does, the usual side of image files, and the label's task.

    The side is rounded as far as the choice of a size allows. A run would show the task too.
    """
    side = site.files.records.usual_side
    if side > LARGEST_FROM_SCRATCH_ON_GPU:
        side = min(side - side % PATCH, LARGER_SIDES[-1])
    return example_counts(site.files) | example_form(site.files) | {"side": side, "task": site.task}


@on_site(releases={"column_names": PUBLIC_NAMES, "label": PUBLIC_NAMES})
def headings(site: Outline) -> Values:
    """Releases the screened names of a table's columns, and which of them is like a label."""
    return {"column_names": _offered(site.files), "label": site.label}


@on_site(releases={})
def review(site: object, data: Table) -> Values:
    """Releases nothing: the site shows its operator what `init` would mend under those settings."""
    return {}


def _offered(files: SiteFiles) -> list[str]:
    return [] if files.records.are_texts else column_names(files)["column_names"]


def first_reading(path: Path, own: Table, policy: Policy) -> Reading:
    """Reads a site's examples under its own settings, which may not name its labels."""
    own = {name: value for name, value in own.items() if name != "masks"}
    data = _with_any_labels(path, guess_layout([path], own) | own)
    data.keep_to(policy.columns)
    if data.settings.text is None:
        data.add(text=guess_text(data.sites, data.settings))
    return data


def _with_any_labels(path: Path, given: Table) -> Reading:
    """An array's numbers or sets of labels cannot be read as classes."""
    data = Reading(reader_of(path, expects_labels=False), dict(given))
    if "task" in given or kind_of(path) != "arrays":
        return data
    for task in ("classes", "number", "labels"):
        other = Reading(data.read, given | {"task": task} if task != "classes" else dict(given))
        with suppress(InputError):
            if other.sites:
                return other
    return data
