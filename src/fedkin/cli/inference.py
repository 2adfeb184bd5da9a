"""The commands that use a run."""

import gc
import io
import json
import shlex
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

import fedkin
from fedkin import errors
from fedkin.cli import options
from fedkin.core.text import printable
from fedkin.errors import InputError
from fedkin.report import text

Input = Annotated[
    Path, typer.Argument(metavar="INPUT", help="A file, or a folder of images or texts.")
]
Masks = Annotated[
    Path | None,
    typer.Option(metavar="DIR", help="Mirrors DATA with masks. Default: masks in or beside DATA."),
]
Data = Annotated[Path, typer.Argument(metavar="DATA", help="The site's folder or table.")]
Per = Annotated[
    str | None,
    typer.Option(metavar="group", help="One answer for each group, or for each value of a column."),
]
Csv = Annotated[Path | None, typer.Option(metavar="FILE.csv", help="Default: print it.")]


def predict(
    run: options.Run,
    source: Input,
    out: Csv = None,
    site: options.Site = None,
    model: options.Model = None,
    probabilities: Annotated[
        bool, typer.Option("--probabilities", help="Add each class's probability.")
    ] = False,
    flags: Annotated[
        bool, typer.Option("--flags", help="Add a column that marks unsure and unfamiliar ones.")
    ] = False,
    keep: Annotated[
        list[str] | None, typer.Option(metavar="COLUMN", help="Copy a column, such as an id.")
    ] = None,
    recall: Annotated[
        list[str] | None,
        typer.Option(metavar="CLASS=SHARE", help="Find that share of a class, as in defect=0.9."),
    ] = None,
    error_rate: Annotated[
        float, typer.Option(metavar="SHARE", help="Of the answers that are not unsure.")
    ] = 0.05,
    heatmaps: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Show where: write ITEM.png and ITEM.npy for each image."),
    ] = None,
    per: Per = None,
) -> None:
    """Label new examples with a site's model."""
    _refuse_to_replace(source, out)
    rows = fedkin.predict(
        run,
        source,
        site=site,
        model=model,
        probabilities=probabilities,
        flags=flags,
        keep=keep or (),
        recall=dict(map(_wanted_recall, recall or ())),
        error_rate=error_rate,
        heatmaps=heatmaps,
        per=per,
    )
    _write_rows(rows, out, "predictions")
    if out and heatmaps:
        print(f"Wrote their heat maps to {heatmaps}.")


def review(
    run: options.Run,
    data: Data,
    site: options.Site = None,
    port: Annotated[
        int, typer.Option(metavar="N", min=0, max=65535, help="Default: any that is free.")
    ] = 0,
    model: options.Model = None,
) -> None:
    """Serve a page for labeling, checking labels and training again, to this machine only."""
    gc.set_threshold(1_000_000)  # searching the libraries' objects takes a fifth of the start
    fedkin.review(run, data, site=site, port=port, model=model)


def suggest(
    run: options.Run,
    data: Data,
    out: Csv = None,
    site: options.Site = None,
    count: Annotated[int, typer.Option(metavar="N", help="How many to suggest.")] = 10,
    hunt: Annotated[
        str | None, typer.Option(metavar="CLASS", help="Look for more of this one class.")
    ] = None,
    model: options.Model = None,
) -> None:
    """List the unlabeled examples that are most worth labeling."""
    _refuse_to_replace(data, out)
    rows = fedkin.suggest(run, data, site=site, count=count, hunt=hunt, model=model)
    _write_rows(rows, out, "suggestions")
    if out:
        has_models = len(rows[0]) > 1
        more = f"--from {shlex.quote(str(run))}" if has_models else "--set personalize.method=auto"
        print(f"Label them, and then: fedkin run CONFIG --out NEW {more}")


def doubts(
    run: options.Run,
    data: Data,
    out: Csv = None,
    site: options.Site = None,
    count: Annotated[
        int | None, typer.Option(metavar="N", help="Default: those worth a second look.")
    ] = None,
    model: options.Model = None,
) -> None:
    """List the labels that are probably wrong."""
    _refuse_to_replace(data, out)
    rows = fedkin.doubts(run, data, site=site, count=count, model=model)
    _write_rows(rows, out, "doubtful labels", ["item", "label", "guess", "doubt"])


def embed(
    run: options.Run,
    source: Input,
    out: Annotated[Path, typer.Option(metavar="FILE.npz", help="Arrays items and features.")],
    site: options.Site = None,
    model: options.Model = None,
) -> None:
    """Write the encoder's features of new examples."""
    import numpy as np

    _refuse_to_replace(source, out)
    items, features = fedkin.embed(run, source, site=site, model=model)
    np.savez(content := io.BytesIO(), items=np.array(items), features=features)
    options.write(out, content.getvalue())
    print(f"Wrote {features.shape[1]} features for each of {len(items)} examples to {out}.")


def export(
    run: options.Run,
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder to write.")],
    site: options.Site = None,
    model: options.Model = None,
) -> None:
    """Write a site's model as ONNX and safetensors, to run without fedkin."""
    fedkin.export(run, out, site=site, model=model)
    print(f"Wrote {out}. Its predict.py runs the model, and shows how to prepare inputs.")


def join(
    run: options.Run,
    data: Data,
    site: Annotated[str | None, typer.Option(metavar="NAME", help="Default: DATA's name.")] = None,
    model: options.Model = None,
    masks: Masks = None,
) -> None:
    """Give a late site a context and its own model. The others' do not change."""
    name = site if site is not None else data.resolve().name if data.is_dir() else data.stem
    print(f"\n{fedkin.join(run, data, site=name, model=model, masks=masks)}")


def refit(
    run: options.Run,
    data: Data,
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new run folder, beside RUN.")],
    site: options.Site = None,
    model: options.Model = None,
) -> None:
    """Fit a real or late site's own model again, on its labels of today. Sends nothing."""
    options.show(fedkin.refit(run, data, out, site=site, model=model), out)


def report(run: options.Run) -> None:
    """Write report.html again from the run folder."""
    from fedkin.report.run import write_report

    print(f"Report: {write_report(run.expanduser())}")


def audit(
    run: options.Run,
    site: options.Site = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Say what left each site, and what protects it."""
    from fedkin.privacy.statement import Statement
    from fedkin.store.folder import joined_runs
    from fedkin.store.ledgers import Ledgers

    run = run.expanduser()
    found = [Ledgers.open(folder) for folder in (run, *joined_runs(run).values())]
    ledgers = {name: each for each in found for name in each.sites}
    if site is not None and site not in ledgers:
        raise InputError(
            f"There is no site named '{site}'. {errors.suggest(site, list(ledgers)[:100])}"
        )
    statements = [
        statement
        for each in found
        for statement in Statement.read(each, [name for name in each.sites if site in (None, name)])
    ]
    if as_json:
        print(json.dumps({"format": 1, "sites": list(map(asdict, statements))}, indent=2))
        return
    if not ((run / "results.json").exists() or found[0].are_of_drafts):
        print("This run has not ended. A simulation's ledgers may lack its last few rounds.\n")
    for each in statements:
        rows = [
            [f"{r['stage']}: {r['what']}", r["times"], text.in_bytes(r["bytes"]), r["protection"]]
            for r in each.releases
        ]
        print(printable(each.site), *(f"  {sentence}" for sentence in each.sentences), sep="\n")
        print(f"\n{text.as_plain(['what left', 'times', 'size', 'protection'], rows)}")
        print(f"  Ledger: {ledgers[each.site].path(each.site)}\n")
    print(found[0].scope)


def _refuse_to_replace(source: Path, out: Path | None) -> None:
    if out is not None and out.exists() and source.exists() and out.samefile(source):
        raise InputError(f"--out would replace the input {source}. Choose another file.")


def _wanted_recall(given: str) -> tuple[str, float]:
    name, _, share = given.rpartition("=")
    with suppress(ValueError):
        if name:
            return name, float(share)
    raise InputError(f"--recall takes a class and a share, as in defect=0.9, and not '{given}'.")


def _write_rows(
    rows: list[dict[str, Any]], out: Path | None, noun: str, header: Sequence[str] = ()
) -> None:
    table = text.as_csv(header or list(rows[0]), (list(row.values()) for row in rows))
    if out is None:
        print(table.replace("\r\n", "\n"), end="")
    else:
        options.write(out, table.encode(errors="surrogateescape"))
        print(f"Wrote {len(rows)} {noun} to {out}.")


def score(
    run: options.Run,
    data: Annotated[
        Path,
        typer.Argument(
            metavar="DATA", help="A labeled folder or table; without --site, one for each site."
        ),
    ],
    site: options.Site = None,
    model: options.Model = None,
    masks: Masks = None,
    by: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="Add a row for each of its values.")
    ] = None,
    per: Per = None,
    with_training: Annotated[
        bool, typer.Option("--with-training", help="Score the run's training examples too.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Score the sites' models on labeled examples, and their heat maps on any masks."""
    from fedkin.runs import summary

    scores = fedkin.score(
        run, data, site=site, model=model, masks=masks, by=by, per=per, with_training=with_training
    )
    print(json.dumps(scores, indent=2) if as_json else summary.of_new_labels(scores))
