"""The coordinator's command that comes before a run."""

from pathlib import Path
from typing import Annotated

import typer

from fedkin.cli import options, planning


def draft(
    out: planning.Out = Path("fedkin.toml"),
    label: planning.Label = None,
    text: planning.Text = None,
    task: planning.Task = None,
    normal: planning.Normal = None,
    masks: Annotated[
        bool, typer.Option("--masks", help="Learn from the masks that the sites have.")
    ] = False,
    event: planning.Event = None,
    group: planning.Group = None,
    covariates: planning.Covariates = None,
    encoder: planning.Encoder = None,
    tune: planning.Tune = False,
    settings: options.Settings = None,
    deadline: options.Deadline = 900,
    quorum: options.Quorum = None,
    folder: Annotated[
        Path, typer.Option("--dir", metavar="DIR", help="The server's own folder.")
    ] = Path("fedkin-server"),
) -> None:
    """Write a config from what the connected sites release. It is init without the data."""
    from fedkin.deploy.api import draft_config

    draft_config(
        out,
        folder=folder,
        encoder=encoder,
        label=label,
        text=text,
        task=task,
        normal=normal,
        masks=masks,
        event=event,
        group=group,
        covariates=covariates,
        tune=tune,
        overrides=options.overrides(settings),
        deadline=deadline,
        quorum=quorum,
    )
    print("Each site's operator has been shown what needs mending there, in its mends.toml.")
    print(f"Wrote {out}. Read it, and then: fedkin server run {out}")
