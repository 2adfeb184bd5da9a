"""The commands that train."""

from pathlib import Path
from typing import Annotated

import typer

import fedkin
from fedkin import recipes
from fedkin.cli import options

DEMO = """\
Twenty sites hold five kinds of handwritten digit each, and only ten labels. The images are
scikit-learn's digits, each given a seeded random shift and rotation. The sites learn one encoder
without labels (FedSC); then each keeps the best, on its own labels, of several classifiers (auto).
"""


def demo(
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Keep the run in this folder.")
    ] = None,
) -> None:
    """Run both stages on embedded data, offline."""
    print(DEMO, flush=True)
    options.show(fedkin.run("demo", out), out)


def run(
    config: options.Config,
    out: options.Out = None,
    settings: options.Settings = None,
    parent: options.Parent = None,
) -> None:
    """Start a run, or resume the one in DIR."""
    out = out or Path("runs", Path(config).stem)
    result = fedkin.run(config, out, overrides=options.overrides(settings), parent=parent)
    options.show(result, out)


def compare(
    config: options.Config,
    methods: Annotated[
        str, typer.Option(metavar="A,B", help="Such as local,cgpfl:4 or fedsc,fedavg:byol.")
    ],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The table's folder. It resumes.")],
    seeds: Annotated[int, typer.Option(metavar="N", help="Seeds for each row.")] = 3,
    stage: Annotated[
        str | None, typer.Option(help="pretrain or personalize. Default: by the methods.")
    ] = None,
    grid: Annotated[
        list[str] | None, typer.Option(metavar="KEY=V1,V2", help="Sweep a setting.")
    ] = None,
    settings: options.Settings = None,
    tune: Annotated[
        int, typer.Option(metavar="N", help="Trials for each row, judged on validation data.")
    ] = 0,
    baseline: Annotated[
        str | None, typer.Option(help="What differences are from. Default: the first method.")
    ] = None,
    score: Annotated[
        str | None,
        typer.Option(
            help="Such as balanced_accuracy, auc or log_loss. For pretraining: linear (default), "
            "few_shot or knn."
        ),
    ] = None,
    target: Annotated[
        float | None,
        typer.Option(metavar="SCORE", help="Count the rounds until a learning curve reaches this."),
    ] = None,
    jobs: Annotated[int, typer.Option(metavar="N", help="Runs side by side.")] = 1,
) -> None:
    """Set methods against each other, on the same splits and seeds."""
    comparison = fedkin.compare(
        config,
        methods.split(","),
        out,
        seeds=seeds,
        stage=stage,
        grid=options.grid(grid),
        overrides=options.overrides(settings),
        tune=tune,
        baseline=baseline,
        score=score,
        target=target,
        jobs=jobs,
    )
    print(f"\n{comparison}\n\nTable: {out / 'table.csv'}\nReport: {out / 'report.html'}")
    if comparison.failures:
        raise typer.Exit(1)


def show_recipes(name: Annotated[str | None, typer.Argument(metavar="[NAME]")] = None) -> None:
    """List the shipped recipes, or print one as TOML."""
    if name is not None:
        print(recipes.text(name), end="")
        return
    width = max(map(len, recipes.names()))
    for recipe in recipes.names():
        print(f"{recipe:{width}}  {recipes.summary(recipe)}")
