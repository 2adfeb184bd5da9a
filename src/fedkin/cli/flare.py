"""The commands for NVIDIA FLARE."""

import json
from pathlib import Path
from typing import Annotated

import typer

import fedkin
from fedkin.cli import options

app = typer.Typer(help="Run on NVIDIA FLARE.", no_args_is_help=True, rich_markup_mode=None)


@app.command()
def job(
    config: options.Config,
    sites: Annotated[str, typer.Option(metavar="A,B,C", help="FLARE's names for the sites.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The job to write.")] = Path(
        "fedkin-job"
    ),
    settings: options.Settings = None,
    deadline: options.Deadline = 900,
    quorum: options.Quorum = None,
    run: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The run to start or resume. Default: a new one."),
    ] = None,
    parent: Annotated[
        str | None, typer.Option("--from", metavar="NAME", help="A finished run to build on.")
    ] = None,
) -> None:
    """Write a FLARE job that runs a config."""
    names, overrides = [name.strip() for name in sites.split(",")], options.overrides(settings)
    fedkin.flare_job(
        config,
        out,
        sites=names,
        overrides=overrides,
        deadline=deadline,
        quorum=quorum,
        run=run,
        parent=parent,
    )
    name = json.loads((out.expanduser() / "meta.json").read_bytes())["name"]
    print(f"Wrote {out}, for the run {name}. To start it, or to resume it:")
    print(f"  nvflare job submit -j {out}")


@app.command()
def site(
    kit: Annotated[Path, typer.Argument(metavar="KIT", help="The site's FLARE startup kit.")],
    data: Annotated[Path, typer.Option(metavar="DIR", help="This site's folder or table.")],
) -> None:
    """Give a FLARE site its data, its policy and a key, for all fedkin jobs."""
    from fedkin.deploy.site.folder import SiteDirectory

    folder = SiteDirectory.create_for_flare(kit, data)
    print(f"Wrote {folder / 'site.toml'}. Read its [policy].")
    print('Then, in local/resources.json, add "fedkin.deploy.flare." to class_allow_list,')
    print("and set allow_log_streaming to false.")
