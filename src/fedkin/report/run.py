"""report.html, from nothing but the run folder."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from fedkin.core.state import Values
from fedkin.core.text import some
from fedkin.errors import InputError
from fedkin.metrics.base import LOWER_IS_BETTER
from fedkin.privacy.statement import Statement
from fedkin.report import columns, figures, pages, scores
from fedkin.report.coefficients import coefficients_table
from fedkin.report.covariates import covariates_table
from fedkin.report.figures import confusion, reliability, roc
from fedkin.report.scores import since_parent
from fedkin.store import files
from fedkin.store.folder import joined_runs
from fedkin.store.ledgers import Ledgers
from fedkin.store.metrics import MetricsLog
from fedkin.store.reading import read_config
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
        results, drawn = (files.read_json(run / name) for name in ("results.json", "pictures.json"))
        settings = read_config(run)
        late = [files.read_json(each / "results.json") for each in joined_runs(run).values()]
    except InputError:
        raise
    except (OSError, ValueError) as error:
        raise InputError(f"{run} does not hold a finished run: {error}.") from error
    own = results.get("personalize")
    ledgers, metrics = Ledgers.open(run), scores.metrics_in(results["data"])
    lines = scores.first_lines(metrics, own or {})
    if own and "shared_scores" in own and not lines:
        lines = [scores.kept_at_the_sites(own)]
    page = pages.render(
        "run.html",
        results=results,
        own=own,
        metrics=metrics,
        title=own and metrics.title(own),
        verdict=own and _verdict(own, metrics.main.name, "pretrain" in results),
        first_lines=lines,
        encoder_verdict=scores.encoder_verdict(own or {}),
        coefficients=coefficients_table(own) if own and own.get("coefficients") else None,
        by_label=scores.labels_cells(own or {}),
        covariates=covariates_table(metrics, results) if "covariates" in results else None,
        lower_is_better=metrics.main.name in LOWER_IS_BETTER,
        change=since_parent(results),
        contexts=_contexts(own["sites"]) if own else {},
        late={name: site for each in late for name, site in each["personalize"]["sites"].items()},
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


def _contexts(sites: Values) -> dict[int, str]:
    """Names the sites of each context."""
    by_context = defaultdict(list)
    for name, own in sites.items():
        by_context[own.get("context")].append(name)
    return {k: some(by_context[k], MOST_ROWS) for k in sorted(by_context.keys() - {None})}


def _verdict(section: Values, main: str, has_pretrained: bool) -> str:
    """Says in one sentence whether federating helped."""
    if section[main] is None and any(own.get("withheld") for own in section["sites"].values()):
        return "Each site has a model, and keeps its scores to itself"
    if (section[main] is not None or section.get("test")) and section["alone"] is None:
        return "Each site has a model, which was not compared with training alone"
    if section[main] is None or not section["gain_interval"]:
        return "Each site has a model, but none had examples to test it on"
    if section["method"] == "local":
        return "Each site trained a model alone"
    low, high = section["gain_interval"]
    outcome = "made no clear difference"
    if low > 0 or high < 0:
        is_better = (low > 0) != (main in LOWER_IS_BETTER)
        outcome = f"did {'better' if is_better else 'worse'} than training alone"
    # Training alone also has the shared encoder, so that part of federating is judged apart.
    return (
        f"On the shared encoder, federating {outcome}"
        if has_pretrained
        else f"Federating {outcome}"
    )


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
        "gains": own and figures.gains(own["sites"], scores.metrics_in(data).main),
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
