"""What left a site, and what protects it, in plain words."""

from collections.abc import Sequence
from dataclasses import dataclass

from fedkin.core.ledger import json_digest
from fedkin.core.state import Values
from fedkin.privacy import guarantee
from fedkin.store.ledgers import Ledgers

EXACT = (
    "What left exactly is not protected. Single records can be read from such sums, histograms or "
    "weights, even from their total over all sites."
)
ONLY_DIGESTS = "The ledger holds only digests of some names that left, so it cannot show them."
UNSCREENED = (
    "fedkin 0.1 sent every category's name and every column's mean, even of a single record."
)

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
    "classes": "class names",
    "counts": "the numbers of examples, labels and skipped files",
    "temperature_losses": "its log loss on held-out labels, at several temperatures",
    "score_sums": "counts of its answers on held-out data, by class and by probability",
    "scores": "its right answers on held-out data, beside those of training alone",
    "form": "the kind and shape of the examples",
    "side": "the usual side of its images, roughly",
    "task": "whether its labels are classes, numbers or sets, or all one class",
    "label": "which column is like a label",
    "columns": "column names and kinds, and about how many rows fill each",
    "moments": "each column's count, mean and variance, and whether it has wild values",
    "categories": "category names",
    "column_totals": "the counts, sums and sums of squares of its columns",
    "min_count": "its policy.min_count",
    "wild_features": "which features of its vectors hold wild values",
    "column_names": "column names",
    "is_dense": "whether its vectors are dense",
    "crowd_size": "its policy.crowd",
    "check_totals": "each column's size and each class's total, for comparing the sites",
    "objections": "whether a column is so unlike the other sites' that the run should stop",
    "is_opposed": "after another site's objection, whether its labels side with that site's",
    "crowd_census": "how many records it could add to each total, under tags that hide their names",
    "crowd_names": "the names of classes that are a crowd",
    "buckets": "how common each class is, by a hash of its name",
    "spelling": "its labels' votes on the letters of common classes' names",
    "totals": "the total of each class's features, and its number of labels",
    "units": "how many of its rows make a group",
    "survey": "the shares of each column's cells, by the size of a number or the hash of a word",
    "zoom": "the shares of each column's numbers between some cuts",
    "strata": "the share of each common class, or of events",
    "mean_features": "the mean of its features",
    "second_moments": "the mean products of its columns",
    "leaf_totals": "its summed residuals in each leaf of a tree",
    "shared_losses": "the shared model's errors on its rows",
    "*": "the method's sums",
    "size": "the number of training examples",
    "mean": "the mean of each input channel",
    "variance": "the variance of each input channel",
    "square": "the mean square of each input channel",
    "sketch": "if contexts are looked for, a short random projection of one update or gradient",
    "context_totals": "if there are contexts, the same totals again, for the sum of its own",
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
    "summed_loss": "its summed loss, on all labels and without each fold",
    "rows": "the number of those labels",
    "squared_effect": "the square of its own intercept",
    "freedom": "how far its labels determine that intercept",
    "hessian": "the curvature of its loss, which sums products of features",
    "gradient": "the gradient of its loss",
    "curvature": "the curvature of its loss",
    "below": "how many of each column's values lie below some probes",
    "histograms": "its summed gradients, by node of a tree, column and bin",
    "held_out_loss": "its loss on folds of its labels",
    "gain": "how far its context's model lowers that loss",
    "rises": "how far that loss rises when each column is shuffled",
    "census": "the mean of its features",
    "matrices": "the mean products of its images' features",
    "patch_moments": "the mean over its good images of their patches' products",
    "products": "the summed products of its labeled examples' features",
    "cross": "the summed features of each class; of texts, also its weights on common hashed words",
    "known": "at how many examples each label, or each pair of labels, is known",
    "label_shares": "each label's share, which tells whether it has recorded that label",
    "total": "the sum of its labeled examples' features",
    "positives": "how many examples have each label",
    "word_heads": "its weights on the hashed words that are common there",
    "label_counts": "how many labels of each class",
    "feature_sum": "the sum of its features",
    "summed": "the number of examples in that sum",
    "losses": "the held-out loss of several blends",
    "error_counts": "how many held-out errors are within each size",
}


def about_contents(entries: Sequence[Values]) -> list[str]:
    """Returns sentences that claim only what the entries bear out."""
    as_json = [entry for entry in entries if "value" in entry and entry["shape"] is None]
    intact = [entry for entry in as_json if json_digest(entry["value"]) == entry["digest"]]
    if damaged := len(as_json) - len(intact):
        return [f"The ledger was altered: in {damaged} of its lines, value and digest differ."]
    unknown = [entry for entry in entries if entry["kind"] == "names" and "value" not in entry]
    if any(entry.get("is_unscreened") for entry in unknown):
        return [ONLY_DIGESTS, UNSCREENED]
    if unknown:
        return [ONLY_DIGESTS]

    def values_of(field: str) -> list[Values]:
        return [entry["value"] for entry in intact if entry["field"] == field]

    named: dict[str, set[object]] = {
        "columns": {key for told in values_of("columns") for key in told},
        "categories": {
            (key, name) for told in values_of("categories") for key in told for name in told[key]
        },
        "classes": {name for told in values_of("classes") for name in told},
    }
    counted = ", ".join(f"{len(names)} {what}" for what, names in named.items() if names)
    return [f"It named {counted}, which the ledger lists."] if counted else []


@dataclass(frozen=True)
class Statement:
    """A statement is one site's ledger, summed up and put into sentences."""

    site: str
    releases: list[Values]
    """One for each stage and field: what it is, how often it left, its bytes and its protection."""
    sentences: list[str]

    @classmethod
    def read(cls, ledgers: Ledgers, sites: Sequence[str]) -> list["Statement"]:
        """Returns the statements of some sites of a run folder."""
        entries = {site: ledgers.read(site) for site in sites}
        on_image_folders = None
        if any(map(_drew_by_position, entries.values())):
            on_image_folders = ledgers.are_of_image_folders()
        return [cls.of(site, own, on_image_folders) for site, own in entries.items()]

    @classmethod
    def of(
        cls, site: str, entries: Sequence[Values], on_image_folders: bool | None = None
    ) -> "Statement":
        """Sums up a ledger. The kind of data, None if unknown, matters for draws by position."""
        rows: dict[tuple[str, str], Values] = {}
        for entry in entries:
            stage = "cross-validation" if entry["stage"].startswith("fold") else entry["stage"]
            fresh = {
                "stage": stage,
                "what": described(entry["field"], entry["kind"]),
                "kind": entry["kind"],
                "times": 0,
                "bytes": 0,
                "protection": _protection(entry),
            }
            row = rows.setdefault((stage, entry["field"]), fresh)
            row["times"] += 1
            row["bytes"] += entry["bytes"]
        return cls(site, list(rows.values()), _sentences(entries, on_image_folders))


def described(field: str, kind: str) -> str:
    if kind in ("model", "features", "data"):
        return KINDS[kind]
    return FIELDS.get(field) or f"{KINDS.get(kind, kind)}: {field}"


def _protection(entry: Values) -> str:
    return entry["protection"] + ", in a secure sum" * bool(entry.get("summed"))


def _drew_by_position(entries: Sequence[Values]) -> bool:
    return any(e["mechanism"] and e["mechanism"].get("draws") != "record" for e in entries)


def _sentences(entries: Sequence[Values], on_image_folders: bool | None) -> list[str]:
    kinds = {entry["kind"] for entry in entries}
    if "data" in kinds:
        return ["All of this site's training data left it, to be pooled. No epsilon is claimed."]
    mechanisms = [entry["mechanism"] for entry in entries if entry["mechanism"]]
    if guarantee.is_whole(entries):
        return [*guarantee.page(entries), _on_the_noise(mechanisms[-1])]
    ways = {entry["protection"] for entry in entries}
    if "exact" not in ways and (not mechanisms or "crowd" in ways):
        spent = guarantee.beside_crowds(mechanisms)
        return [*(guarantee.CROWDS if "crowd" in ways else [guarantee.ONLY_PUBLIC]), *spent]
    if any(each.get("scope") == "all" for each in mechanisms):
        sentences = [
            "Some releases left without noise beside those with it. No epsilon is claimed."
        ]
    elif mechanisms:
        spent = max(mechanisms, key=lambda each: each["releases"])
        if not _drew_by_position(entries):
            sentences = [*_guarantee(spent), *_on_the_split(spent)]
        elif any(entry["field"] == "columns" for entry in entries):  # only tables have columns
            sentences = _by_position(spent, on_image_folders=False)
        else:
            sentences = _by_position(spent, on_image_folders)
        sentences.append(_on_the_noise(spent))
    else:
        sentences = ["Nothing left with noise, so no epsilon is claimed."]
    sentences.append(EXACT)
    if "features" in kinds:
        sentences.append("Features of single examples left unprotected.")
    return [*sentences, *about_contents(entries)]


def _guarantee(spent: Values) -> list[str]:
    unit = "group of records" if spent["unit"] == "group" else "record"
    return [
        f"The correlation matrices are differentially private for replacing one {unit}, with "
        f"epsilon {spent['epsilon']:.3f} at delta {spent['delta']:g} (the paper's formula, which "
        f"understates the sensitivity, gives {spent['paper_epsilon']:.3f}). {NOT_COVERED}",
        f"That counts {spent['releases']} releases, each a mean over {spent['records']} "
        f"{spent['unit']}s with mu {spent['mu']:g} and noise of sigma {spent['sigma']:.3g}. "
        "It takes the model as given. Sizes, input scaling, names, losses and scores also leave "
        "without noise.",
    ]


def _on_the_split(spent: Values) -> list[str]:
    if spent["split"] == "record":
        return []
    return [
        "It takes the training set as given. Examples were not held out by record, so replacing "
        "one in the files can move others into or out of that set, and epsilon does not cover that."
    ]


def _by_position(spent: Values, on_image_folders: bool | None) -> list[str]:
    """What is left of the guarantee, for releases that fedkin 0.1 made."""
    stated = f"The epsilon of {spent['epsilon']:.3f} that this run stated"
    cause = (
        "fedkin 0.1 ordered a folder's images by content, and drew samples and views by position, "
        "so replacing one file changed many terms of a matrix."
    )
    in_place = (
        "only for a record that is replaced in its own row and keeps its label, its group and its "
        "side of the split. fedkin 0.1 drew samples, views and held-out examples by position, so "
        "any other change can move many records."
    )
    if on_image_folders:
        return [f"{stated} does not hold, and none is claimed. {cause} {NOT_COVERED}"]
    if on_image_folders is None:
        return [
            f"{stated} does not hold if the site's data was a folder of images, which this run "
            f"folder cannot rule out. {cause} {NOT_COVERED}",
            f"For arrays or image Parquet it holds {in_place}",
        ]
    return [*_guarantee(spent), f"That epsilon holds {in_place}"]


def _on_the_noise(spent: Values) -> str:
    if spent["noise"] == "seed":
        return (
            "This is a simulation whose noise was derived from the run's seed. Anyone who knows "
            "the seed can remove it, so it shows the cost in accuracy, and protects nothing."
        )
    return "The noise came from a secret that only this site's folder holds."
