"""report.html, from nothing but the run folder."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from fedkin.core.state import Values
from fedkin.core.text import some
from fedkin.errors import InputError
from fedkin.privacy.statement import Statement
from fedkin.report import columns, figures, pages, scores
from fedkin.report.coefficients import coefficients_table
from fedkin.report.covariates import covariates_table
from fedkin.report.figures import confusion, reliability, roc
from fedkin.report.headline import headline, metrics_in, scores_in
from fedkin.report.scores import Row, since_parent
from fedkin.store import files
from fedkin.store.folder import joined_runs
from fedkin.store.ledgers import Ledgers
from fedkin.store.metrics import MetricsLog
from fedkin.store.reading import read_config, read_results
from fedkin.tasks import TASKS

MOST_ROWS = 200
MOST_STATEMENTS = 50
PROBES = {
    "few_shot": "A linear classifier with a few labels of each class",
    "linear": "A linear classifier with all labels",
    "knn": "A vote of the nearest neighbours",
}


def write_report(run: Path) -> Path:
    """Writes a finished run's report.html, and returns its path."""
    try:
        results, drawn = read_results(run), files.read_json(run / "pictures.json")
        settings = read_config(run)
        late = [read_results(each) for each in joined_runs(run).values()]
    except InputError:
        raise
    except (OSError, ValueError) as error:
        raise InputError(f"{run} does not hold a finished run: {error}.") from error
    own = results.get("personalize")
    ledgers, metrics = Ledgers.open(run), metrics_in(results["data"])
    joined = {name: site for each in late for name, site in each["personalize"]["sites"].items()}
    page = pages.render(
        "run.html",
        results=results,
        own=own,
        metrics=metrics,
        top=headline(results),
        by_site=own and _tables(results, joined),
        encoder_verdict=scores.encoder_verdict(own or {}),
        coefficients=coefficients_table(own) if own and own.get("coefficients") else None,
        by_label=scores.labels_cells(own or {}),
        covariates=covariates_table(metrics, results) if "covariates" in results else None,
        change=since_parent(results),
        counts=_counts(results["data"]["sites"]),
        contexts=_contexts(own["sites"]) if own else {},
        probes=dict(_probes(results["pretrain"])) if "pretrain" in results else {},
        figures=_figures(results, drawn.get("embedding"), MetricsLog(run / "metrics.jsonl")),
        examples=drawn["examples"],
        statements=Statement.read(ledgers, ledgers.sites[:MOST_STATEMENTS]),
        scope=ledgers.scope,
        settings=settings,
        most_rows=MOST_ROWS,
    )
    files.replace_file(run / "report.html", page)
    return run / "report.html"


def _counts(sites: Values) -> scores.Cells:
    """Lists each site's examples. A count that is 0 everywhere may be one that no site told."""
    rows = [
        {
            "training examples": own["train"],
            "with a label": own["labeled"],
            "classes": len(own["classes"]),
            "validation": own["validation"],
            "test": own["test"],
            "skipped files": own["skipped"],
        }
        for own in sites.values()
    ]
    titles = [title for title in rows[0] if any(row[title] for row in rows)]
    cells = [[name, *(row[t] for t in titles)] for name, row in zip(sites, rows, strict=True)]
    return ["site", *titles], cells


def _contexts(sites: Values) -> dict[int, str]:
    """Names the sites of each context."""
    by_context = defaultdict(list)
    for name, own in sites.items():
        by_context[own.get("context")].append(name)
    return {k: some(by_context[k], MOST_ROWS) for k in sorted(by_context.keys() - {None})}


def _tables(results: Values, late: Values) -> Values:
    """Returns what the template needs for the tables of each site's scores."""
    section, metrics = scores_in(results), metrics_in(results["data"])
    yardstick, sites = metrics.yardstick(section), section["sites"]
    rows = Row.of_each(metrics, yardstick, dict(list(sites.items())[:MOST_ROWS]))
    total = {"All sites": section} if len(sites) > 1 and section["test"] else {}
    totals = Row.of_each(metrics, yardstick, total)
    late_rows = Row.of_each(metrics, yardstick, {f"{n} (joined later)": s for n, s in late.items()})
    everyone = rows + totals + late_rows
    is_scored = any(row.standing.reading for row in everyone)
    return {
        "rows": everyone,
        "total": totals[0] if totals else None,
        "yardstick": yardstick,
        "others": scores.other_cells(metrics, everyone) if is_scored else None,
        "all_scores": scores.all_scores(metrics, section),
        "figure": figures.gains(rows),
    }


def _probes(section: Values) -> Iterator[tuple[str, tuple[float, float]]]:
    """Yields each probe's title, with the trained and the untrained encoder's score."""
    for name, untrained in section["untrained"].items():
        if isinstance(untrained, float):
            share = name.removeprefix("semi_supervised_")
            title = PROBES.get(name, f"Fine-tuning with {share}% of the labels")
            yield title, (section[name], untrained)


def _figures(
    results: Values, embedding: Values | None, metrics: MetricsLog
) -> dict[str, str | None]:
    data = results["data"]
    own = results.get("personalize")
    first = {"pretrain": metrics.lines("pretrain")}
    second = {"federated": metrics.lines("personalize"), "alone": metrics.lines("alone")}
    return {
        "roc": own and roc(own),
        "reliability": own and reliability(own),
        "confusion": own and confusion(own, data["classes"]),
        "importance": own and columns.importance(own),
        "forest": own and columns.forest_plot(own),
        "classes": figures.classes(data)
        if TASKS[data.get("task", "classes")].has_classes
        else None,
        "pretrain_loss": figures.curve(first, "loss", "pretraining loss"),
        "knn": figures.curve(first, "knn", "nearest-neighbour accuracy, %"),
        "loss": figures.curve(second, "loss", "training loss"),
        "accuracy": figures.curve(second, "accuracy", "test accuracy, %"),
        "contexts": own and figures.contexts(second["federated"], own),
        "context_error": own and figures.context_error(own.get("context_error")),
        "spectrum": figures.spectrum(embedding["spectrum"]) if embedding else None,
        "map": figures.feature_map(embedding, data) if embedding else None,
    }
