"""The commands that come before a run."""

from pathlib import Path
from typing import Annotated

import typer

from fedkin.cli import options

Out = Annotated[Path, typer.Option(metavar="FILE", help="The config to write.")]
Label = Annotated[str | None, typer.Option(metavar="COLUMN", help="The label column.")]
Text = Annotated[
    str | None, typer.Option(metavar="COLUMN", help="The column that holds each text.")
]
Task = Annotated[
    str | None, typer.Option(metavar="T", help="classes, labels, number, survival or anomaly.")
]
Normal = Annotated[
    str | None,
    typer.Option(metavar="CLASS", help="Learn what these images look like, and flag others."),
]
Event = Annotated[
    str | None, typer.Option(metavar="COLUMN", help="For survival: 1 if the event was seen.")
]
Group = Annotated[
    str | None,
    typer.Option(
        metavar="NAME", help="A column, such as the patient, or folder for each image's folder."
    ),
]
Covariates = Annotated[
    str | None,
    typer.Option(metavar="A,B", help="Columns to use beside the images or the text."),
]
Encoder = Annotated[
    str | None,
    typer.Option(
        metavar="NAME",
        help="A Hugging Face name or a folder, or for images none to train a new one.",
    ),
]
Tune = Annotated[
    bool,
    typer.Option(
        "--tune",
        help="Also train the published encoder's last blocks. Averaged weights then leave.",
    ),
]


def init(
    data: Annotated[
        Path, typer.Argument(metavar="DATA", help="A sub-folder or a table for each site.")
    ],
    out: Out = Path("fedkin.toml"),
    label: Label = None,
    text: Text = None,
    task: Task = None,
    normal: Normal = None,
    masks: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Mirrors DATA, with a PNG that marks a region for some."),
    ] = None,
    event: Event = None,
    group: Group = None,
    covariates: Covariates = None,
    decimal: Annotated[
        str | None, typer.Option(metavar="MARK", help="The decimal mark, if in doubt.")
    ] = None,
    sheet: Annotated[
        str | None, typer.Option(metavar="NAME", help="The workbooks' sheet, if in doubt.")
    ] = None,
    encoder: Encoder = None,
    schema: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also draft the classes and columns there.")
    ] = None,
    tune: Tune = False,
    settings: options.Settings = None,
) -> None:
    """Look at a folder of sites, and write a config for it."""
    from fedkin.planning.init import init

    columns = {"label": label, "task": task, "event": event, "group": group}
    columns |= {"decimal": decimal, "sheet": sheet, "normal": normal}
    columns |= {"text": text, "covariates": covariates}
    overrides = options.overrides(settings)
    init(
        data,
        out,
        masks=masks,
        encoder=encoder,
        schema=schema,
        tune=tune,
        overrides=overrides,
        **columns,
    )
    print(f"Wrote {out}. Read it, and then try: fedkin check {out}")


def check(config: options.Config, settings: options.Settings = None) -> None:
    """Check the data, and print the plan. No run is started."""
    from fedkin.config import read_config
    from fedkin.planning.check import check

    for part in check(read_config(config, options.overrides(settings))):
        print(part, flush=True)
