"""The page that states a site's guarantee for a run in which nothing exact left."""

from collections.abc import Sequence

from fedkin.core.state import Values

EXACT_SCORES = (
    "A simulation's scores, curves and pictures are exact, and so outside the guarantee. They are "
    "in no ledger, and real sites do not send them."
)
OWN_MODEL = (
    "The site's own model is fitted to its records without noise. It never leaves, but it and any "
    "export of it are not private for those records."
)
FROM_THE_SEED = (
    "This simulation's noise follows from its seed, so it shows the cost in accuracy and protects "
    "nothing."
)
ONLY_THE_SKETCH = "The classes' totals have no noise, and are not covered."
CUTS = " So is the time or the hash at which any split.time or split.labels_per_site cuts."
ONLY_PUBLIC = "Only what is public left this site: names of columns, settings and sizes."
CROWDS = (
    "All that left this site without noise was public, or was its masked part of a total over a "
    "crowd. Whichever site's part is taken away, such a total still holds policy.crowd records or "
    "groups, and a matrix of products three for each of its rows. A record enters each kind of "
    "total once, over all runs, and stays in it if it is later corrected or deleted.",
    "Taken as public: the site's name and its taking part; its numbers of examples; their kind and "
    "shape; the settings; and, under tags that only the sites can compute, whether it has one, two "
    "or enough labels of a class. A class is named only once it is a crowd. For anomalies, about "
    "how many good images it has.",
    "No epsilon is claimed. Someone who already holds a labeled image may tell that it was used, "
    "and someone who holds all the others of a total can work out the last. A total also shows "
    "what a class typically looks like. privacy.epsilon closes these gaps, at a cost in accuracy.",
    "Assumptions: the pinned peers are real, at most one of them works with the server, and the "
    f"encoder is the published one. {OWN_MODEL}",
)


def beside_crowds(mechanisms: Sequence[Values]) -> list[str]:
    """Says what has left with noise, in a ledger of crowd totals."""
    sketches = [each for each in mechanisms if each["scope"] == "sketch"]
    sentences = []
    if sketches:
        last = sketches[-1]
        sentences.append(
            f"Beside those totals, the server has seen a sketch of how this site's labels differ "
            f"from them, with noise at epsilon {last['epsilon']:.3f} and delta {last['delta']:g} "
            f"for one {last['unit']}. That takes the totals and the training set as given. The "
            "server and the other sites so learn which context it is in. "
            f"{ONLY_THE_SKETCH}{f' {FROM_THE_SEED}' * (last['noise'] == 'seed')}"
        )
    if earlier := [each["epsilon"] for each in mechanisms if each not in sketches]:
        sentences.append(f"A parent run's releases had noise, and cost epsilon {max(earlier):.3f}.")
    return sentences


def is_whole(entries: Sequence[Values]) -> bool:
    """Says whether one epsilon covers everything in a ledger that is not taken as public."""
    private = [entry["mechanism"] for entry in entries if not entry.get("public")]
    return bool(private) and all(each and each.get("scope") == "all" for each in private)


def page(entries: Sequence[Values]) -> list[str]:
    """Returns the guarantee, its neighbours, its assumptions, and what is outside it."""
    mechanisms = [entry["mechanism"] for entry in entries if entry["mechanism"]]
    spent = max(mechanisms, key=lambda each: each["epsilon"])
    unit = "group of records" if spent["unit"] == "group" else "record"
    earlier = ""
    if spent["spent_before"]:
        earlier = f" That includes earlier runs, which had come to {spent['spent_before']:.3f}."
    return [
        f"Guarantee: all that left this site is differentially private for one {unit}, with "
        f"epsilon {spent['epsilon']:.3f} at delta {spent['delta']:g}. That counts "
        f"{len(mechanisms)} releases with Gaussian noise, composed exactly.{earlier}",
        f"Neighbours: any two versions of the site's files in which one {unit} is replaced by "
        "another, label included, and which have the same public values.",
        "Taken as public: the site's name and its taking part; its numbers of training, labeled, "
        "held-out and unreadable records; the kind and shape of its examples; the names of the "
        "columns that it offers; what its groups go by; any schema and the other settings; and any "
        f"published encoder.{CUTS if spent['unit'] == 'group' else ''}",
        f"Assumptions: {' '.join(_assumptions(mechanisms))}",
        "Outside the guarantee: other runs on the same records, and the same person's records at "
        f"other sites, whose costs add up. {_of_groups(spent)}Whether and when the site answers or "
        "fails, and any objection of its to the other sites' units or labels. The lowest bits of "
        f"floating-point noise. The site's own run folder, with its scores. {OWN_MODEL}",
    ]


def _assumptions(mechanisms: Sequence[Values]) -> list[str]:
    assumptions = [
        "One record does not change how the files are read, such as their encoding, header or "
        "decimal mark, and they fit any schema."
    ]
    if shared := [each for each in mechanisms if each["sharers"] > 1]:
        colluders = min(each["colluders"] for each in shared)
        assumptions.append(
            "The noise was shared in secure sums. So the list of sites must be true, and of those "
            f"sites at most {colluders} may fail to add their share or make it known. The "
            "guarantee holds for what the server and those sites see."
        )
    else:
        assumptions.append("The site added all the noise itself, so it need trust nobody.")
    if any(each["split"] != "record" for each in mechanisms):
        assumptions.append("Which records were held out is taken as given.")
    return assumptions


def _of_groups(spent: Values) -> str:
    return "A person who has several records here. " if spent["unit"] == "record" else ""
