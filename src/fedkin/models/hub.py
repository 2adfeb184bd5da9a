"""Fetching a model's files from Hugging Face, or finding them in its local cache."""

import json
import logging
from collections.abc import Iterator
from contextlib import suppress
from http import HTTPStatus
from pathlib import Path

from fedkin.errors import InputError
from fedkin.models import sentence_files
from fedkin.models.sentence_files import CONFIG as CONFIG
from fedkin.models.sentence_files import WEIGHTS as WEIGHTS

PROCESSOR, JOINT_PROCESSOR = "preprocessor_config.json", "processor_config.json"
"""A model of images and text may keep its image processor's settings in the second."""
PROCESSORS = (PROCESSOR, JOINT_PROCESSOR)
MAIN = "main"
PATIENCE_SECONDS = 10
log = logging.getLogger("fedkin")


def fetch(name: str, revision: str | None = None) -> Path:
    """Returns the path of the model's weights, in a folder named for their commit.

    Its other files lie beside them. A copy in the cache wins, so that a run resumes offline.
    """
    from huggingface_hub import errors

    try:
        return _in_cache(name, revision or MAIN) or _downloaded(name, revision or MAIN)
    except errors.HFValidationError as error:
        raise InputError(
            f"model.weights: '{name}' is neither a file or folder, nor a Hugging Face name such as "
            "facebook/dinov2-small. Check the path."
        ) from error
    except errors.GatedRepoError as error:
        raise InputError(
            f"model.weights: '{name}' is gated. Accept its terms on its page at Hugging Face, and "
            "run `hf auth login`."
        ) from error
    except errors.RepositoryNotFoundError as error:
        raise InputError(
            f"model.weights: '{name}' is not a file, and Hugging Face shows no such model. Check "
            "the name. If the model is private, run `hf auth login`."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise InputError(
            f"model.revision: '{name}' has no commit, branch or tag '{revision}'. Correct or "
            "remove that setting."
        ) from error
    except errors.RemoteEntryNotFoundError as error:
        raise InputError(
            f"model.weights: '{name}' has no {CONFIG} or no {WEIGHTS}. A pickled checkpoint can "
            "run code, so none is read, and nor are weights in several files."
        ) from error
    except Exception as error:  # the hub, its client and the network each have their own
        wanted = f"{name} --revision {revision}" if revision else name
        raise InputError(
            f"model.weights: '{name}' is not a file, and cannot be fetched from Hugging Face "
            f"({type(error).__name__}). Check the name and the connection. Or, on another "
            f"machine, run `hf download {wanted} --local-dir encoder`, copy that folder here, and "
            "name it."
        ) from error


def is_within_reach(name: str) -> bool:
    """Says whether the model is in the cache, or the hub answers at once. `fetch` tries longer."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    if _in_cache(name, MAIN):
        return True
    try:
        get_hf_file_metadata(hf_hub_url(name, CONFIG), timeout=PATIENCE_SECONDS)
    except Exception:  # as in `fetch`
        return False
    return True


def _downloaded(name: str, revision: str) -> Path:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import LocalEntryNotFoundError, RemoteEntryNotFoundError

    config = Path(hf_hub_download(name, CONFIG, revision=revision))
    commit = config.parent.name  # a branch can move between two files
    for file in _wanted(config.parent):
        try:
            hf_hub_download(name, file, revision=commit)
        except RemoteEntryNotFoundError:
            continue
        except LocalEntryNotFoundError as error:  # a mirror's 404 may not say what is missing
            response = getattr(error.__cause__, "response", None)
            if response is None or response.status_code != HTTPStatus.NOT_FOUND:
                raise
            _note_absence(config.parent, file)
    log.info("Fetching %s from Hugging Face. This is done once.", name)
    return Path(hf_hub_download(name, WEIGHTS, revision=commit))


def _in_cache(name: str, revision: str) -> Path | None:
    """Any program that reads one file moves the cache's "main", which may then have no weights.

    The commit that was fetched last then stands in for it.
    """
    from huggingface_hub import constants, try_to_load_from_cache

    config = try_to_load_from_cache(name, CONFIG, revision=revision)
    snapshots = [Path(config).parent] if isinstance(config, str) else []
    folder = Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}")
    if revision == MAIN and (folder / "refs" / MAIN).exists():
        snapshots += sorted(folder.glob("snapshots/*"), key=lambda each: -each.stat().st_mtime)
    return next((each / WEIGHTS for each in snapshots if _is_whole(name, each)), None)


def _is_whole(name: str, snapshot: Path) -> bool:
    from huggingface_hub import try_to_load_from_cache

    if not ((snapshot / CONFIG).exists() and (snapshot / WEIGHTS).exists()):
        return False
    if any((snapshot / file).exists() for file in PROCESSORS):
        return True
    # The cache also remembers that a file does not exist. None means that nobody has asked.
    found = (try_to_load_from_cache(name, own, revision=snapshot.name) for own in _wanted(snapshot))
    return all(found)


def _wanted(snapshot: Path) -> Iterator[str]:
    """Names the files that say how the model's inputs are prepared, and its outputs pooled."""
    # Whatever is wrong with these files is told when they are read.
    with suppress(ValueError, LookupError, TypeError):
        config = dict(json.loads((snapshot / CONFIG).read_bytes()))
        if "model_type" in config:
            is_for_text = sentence_files.is_for_text(config)
            yield from sentence_files.wanted_in(snapshot) if is_for_text else PROCESSORS


def _note_absence(snapshot: Path, file: str) -> None:
    """Does what the hub's client does after the hub's own 404, so that a run resumes offline."""
    marker = snapshot.parent.with_name(".no_exist") / snapshot.name / file
    with suppress(OSError):
        marker.parent.mkdir(parents=True, exist_ok=True)
        marker.touch()
