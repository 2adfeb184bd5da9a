"""Writing a FLARE job from a config."""

import json
import os
import re
import secrets
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tomli_w

from fedkin.config import read_config
from fedkin.deploy.flare import TASK
from fedkin.errors import InputError
from fedkin.store import files

PathLike = str | os.PathLike[str]
CONFIG, ASKED = "fedkin.toml", "draft.toml"
CONTROLLER = "fedkin.deploy.flare.controller.FedkinController"
EXECUTOR = "fedkin.deploy.flare.executor.FedkinExecutor"
POLLING_SECONDS = 0.05

NEVER = 1e9  # seconds


def flare_job(
    config: PathLike | None,
    out: PathLike,
    *,
    sites: Sequence[str],
    overrides: Mapping[str, Any] | None = None,
    deadline: float = 900,
    quorum: int | None = None,
    run: str | None = None,
    parent: str | None = None,
) -> Path:
    """Writes a job for NVIDIA FLARE, as ``fedkin flare`` does, and returns its folder.

    Args:
        config: None writes a job that drafts one, as ``fedkin server draft`` does.
        sites: FLARE's names for them. One that a finished run lacked joins it late.
        run: The run's name at the server. Any job of this name resumes it. Default: a new name.
        parent: The name of a finished run to build on.

    The other arguments are those of ``fedkin server run``.

    >>> import fedkin
    >>> from pathlib import Path
    >>> _ = Path("fedkin.toml").write_text('data.label = "disease"\\npersonalize.method = "glm"')
    >>> job = fedkin.flare_job("fedkin.toml", "job", sites=["north", "south"])
    >>> sorted(path.name for path in job.iterdir())
    ['app', 'meta.json']
    """
    from fedkin.deploy.server.coordinator import Coordinator
    from fedkin.planning.description import Asked
    from fedkin.planning.from_outlines import stated_for_a_draft

    folder, names = Path(out).expanduser(), list(dict.fromkeys(filter(None, sites)))
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise InputError(f"{folder} exists. Choose a new folder for the job.")
    if not names:
        raise InputError("Name the job's sites, as FLARE knows them, with --sites.")
    if not 1 <= (quorum or 1) <= len(names):
        raise InputError(f"--quorum must be from 1 to {len(names)}, the run's sites.")
    if config is None:
        if parent:
            raise InputError("A draft builds on no run. Leave out --from.")
        asked = Asked.of(folder / CONFIG, {}, None, False, overrides)
        stated_for_a_draft(asked)  # refuses what no draft can use
        table = asked.given
    else:
        settings = read_config(config, {**(overrides or {}), "data.sites": "."})
        Coordinator(settings, folder, lambda: names, deadline)  # refuses what real sites cannot run
        table = settings.as_table(stated_only=True)  # the rest is the server's to decide
        table["data"]["sites"] = "."
    arguments = {
        "sites": names,
        "deadline": deadline,
        "quorum": quorum,
        "run": checked_name(run or f"{'run' if config else 'draft'}-{secrets.token_hex(4)}"),
        "parent": parent and checked_name(parent),
    }
    described = {
        "meta.json": {
            "name": arguments["run"],
            "deploy_map": {"app": ["server", *names]},
            "min_clients": quorum or len(names),
            "resource_spec": {},
        },
        "app/config/config_fed_server.json": {
            "format_version": 2,
            "server": {"task_request_interval": POLLING_SECONDS},
            # FLARE would give a site up sooner than the deadline does.
            "dead_client_grace_period": NEVER,
            "workflows": [{"id": "fedkin", "path": CONTROLLER, "args": arguments}],
        },
        "app/config/config_fed_client.json": {
            "format_version": 2,
            "executors": [{"tasks": [TASK], "executor": {"path": EXECUTOR, "args": {}}}],
        },
    }
    with files.writing(folder):
        (folder / "app/config").mkdir(parents=True)
    for name, content in described.items():
        files.replace_file(folder / name, json.dumps(content, indent=2).encode())
    path = folder / "app/config" / (ASKED if config is None else CONFIG)
    files.replace_file(path, tomli_w.dumps(table).encode())
    return folder


def checked_name(run: str) -> str:
    """A run's name is that of a folder at the server, so it cannot be a path."""
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}", run):
        raise InputError(
            f"A run's name has up to 64 letters, digits, - and _, unlike {run[:80]!r}."
        )
    return run
