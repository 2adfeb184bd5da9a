"""The commands for NVIDIA FLARE."""

import json
from pathlib import Path
from typing import Annotated

import typer

import fedkin
from fedkin.cli import options
from fedkin.errors import InputError

app = typer.Typer(help="Run on NVIDIA FLARE.", no_args_is_help=True, rich_markup_mode=None)


@app.command()
def job(
    sites: Annotated[str, typer.Option(metavar="A,B,C", help="FLARE's names for the sites.")],
    config: Annotated[
        str | None, typer.Argument(metavar="[CONFIG]", help="A TOML file, or a recipe's name.")
    ] = None,
    draft: Annotated[
        bool, typer.Option("--draft", help="In place of CONFIG: have the job draft one.")
    ] = False,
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
    """Write a FLARE job that runs a config, or that drafts one from what the sites release."""
    if draft == (config is not None):
        raise InputError("Either name a config to run, or give --draft to have one written.")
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
    if draft:
        print(f"Wrote {out}. The config will be fedkin/fedkin.toml in the job's download, and")
        print(f"local/fedkin/drafts/{name}.toml in the server's kit. To start it:")
    else:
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
    print("Turned off the streaming of FLARE's logs to the server, in local/resources.json.")
    print('Add "fedkin.deploy.flare." to class_allow_list there, and start the client anew.')
    print(f"When a job needs you, {folder / 'site.log'} says so.")


@app.command()
def status(
    kit: Annotated[Path, typer.Argument(metavar="KIT", help="The FLARE server's startup kit.")],
) -> None:
    """Show each running job's round, and what it waits for at each site."""
    from fedkin.deploy.flare import JOBS
    from fedkin.deploy.server.status import place_of, read_status, table_of

    if not (local := kit.expanduser() / "local").is_dir():
        raise InputError(f"{kit} has no folder local, so it is not a FLARE startup kit.")
    running = [now for job in sorted((local / JOBS).glob("*")) if (now := read_status(job))]
    for now in running:
        print(f"Running {now['out']}: {place_of(now)}.\n{table_of(now, now['sites'])}")
    if not running:
        print("No fedkin job is running.")
