"""What left a site, and what protects it, in plain words. It reads nothing but the ledger."""

from collections.abc import Sequence
from dataclasses import dataclass

from fedkin.core.state import Values

NOT_COVERED = "Model weights leave without noise and are not covered."
KINDS = {
    "model": "model weights",
    "statistic": "a statistic",
    "features": "features of single examples",
    "metric": "a loss or measure",
    "names": "names",
    "data": "all training examples",
}
FIELDS = {
    "classes": "class names, and how many labels of each",
    "counts": "the numbers of examples, labels and skipped files",
    "scores": "its right answers on held-out data, beside those of training alone",
    "form": "the kind and shape of the examples",
    "columns": "column names and kinds",
    "moments": "each column's count, mean and variance",
    "categories": "category names, and their counts",
    "size": "the number of training examples",
    "mean": "the mean of each input channel",
    "variance": "the variance of each input channel",
    "matrix": "the correlation matrix of its embeddings",
    "correct": "the number of right answers on held-out data",
    "examples": "the number of held-out examples",
    "balanced": "the balanced accuracy on held-out data",
    "disagreements": "how often only one of its two models was right",
    "context": "which model it picked",
    "errors": "each candidate model's error on held-out training labels",
    "judged": "the number of those labels",
    "choice": "which candidate it kept",
    "loss": "the training loss",
}


@dataclass(frozen=True)
class Statement:
    site: str
    releases: list[Values]
    """One for each stage and field: what it is, how often it left, its bytes and its protection."""
    sentences: list[str]

    @classmethod
    def of(cls, site: str, entries: Sequence[Values]) -> "Statement":
        rows: dict[tuple[str, str], Values] = {}
        for entry in entries:
            fresh = {
                "stage": entry["stage"],
                "what": described(entry["field"], entry["kind"]),
                "kind": entry["kind"],
                "times": 0,
                "bytes": 0,
                "protection": "noise" if entry["mechanism"] else "none",
            }
            row = rows.setdefault((entry["stage"], entry["field"]), fresh)
            row["times"] += 1
            row["bytes"] += entry["bytes"]
        return cls(site, list(rows.values()), _sentences(entries))


def described(field: str, kind: str) -> str:
    if kind in ("model", "features", "data"):
        return KINDS[kind]
    return FIELDS.get(field) or f"{KINDS.get(kind, kind)}: {field}"


def _sentences(entries: Sequence[Values]) -> list[str]:
    kinds = {entry["kind"] for entry in entries}
    if "data" in kinds:
        return ["All of this site's training data left it, to be pooled. No epsilon is claimed."]
    mechanisms = [entry["mechanism"] for entry in entries if entry["mechanism"]]
    if mechanisms:
        sentences = _guarantee(max(mechanisms, key=lambda each: each["releases"]))
    else:
        sentences = ["Nothing left with noise, so no epsilon is claimed."]
        if "model" in kinds:
            sentences.append("Model weights can reveal facts about the data that trained them.")
    if "features" in kinds:
        sentences.append("Features of single examples left unprotected.")
    return [*sentences, "No raw example was sent."]


def _guarantee(spent: Values) -> list[str]:
    unit = "group of records" if spent["unit"] == "group" else "record"
    sentences = [
        f"The correlation matrices are differentially private for replacing one {unit}, with "
        f"epsilon {spent['epsilon']:.3f} at delta {spent['delta']:g} (the paper's formula, which "
        f"understates the sensitivity, gives {spent['paper_epsilon']:.3f}). {NOT_COVERED}",
        f"That counts {spent['releases']} releases, each a mean over {spent['records']} "
        f"{spent['unit']}s with mu {spent['mu']:g} and noise of sigma {spent['sigma']:.3g}. "
        "It takes the model as given. Sizes, input scaling, names, losses and scores also leave "
        "without noise.",
    ]
    if spent["noise"] == "seed":
        sentences.append(
            "This is a simulation whose noise was derived from the run's seed. Anyone who knows "
            "the seed can remove it, so it shows the cost in accuracy, and protects nothing."
        )
    else:
        sentences.append("The noise came from a secret that only this site's folder holds.")
    return sentences
