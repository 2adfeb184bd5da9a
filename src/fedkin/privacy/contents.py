"""What a ledger's own values show about the names and statistics that left a site."""

from collections.abc import Sequence

from fedkin.core.ledger import json_digest
from fedkin.core.state import Values

UNCHECKED = (
    "No field is declared to hold a raw example. What the fields let others infer is not checked."
)
ONLY_DIGESTS = "The ledger holds only digests of some names that left, so it cannot show them."
UNSCREENED = (
    "fedkin 0.1 sent every category's name and every column's mean, even of a single record."
)


def about_contents(entries: Sequence[Values]) -> list[str]:
    """Returns sentences that claim only what the entries bear out."""
    as_json = [entry for entry in entries if "value" in entry and entry["shape"] is None]
    intact = [entry for entry in as_json if json_digest(entry["value"]) == entry["digest"]]
    if damaged := len(as_json) - len(intact):
        return [f"The ledger was altered: in {damaged} of its lines, value and digest differ."]
    unknown = [entry for entry in entries if entry["kind"] == "names" and "value" not in entry]
    if any(entry.get("is_unscreened") for entry in unknown):
        return [ONLY_DIGESTS, UNSCREENED, UNCHECKED]
    if unknown:
        return [ONLY_DIGESTS, UNCHECKED]

    def values_of(field: str) -> list[Values]:
        return [entry["value"] for entry in intact if entry["field"] == field]

    columns = {key for told in values_of("columns") for key in told}
    classes = {name: count for told in values_of("classes") for name, count in told.items()}
    categories = {
        (key, name): count
        for told in values_of("categories")
        for key, counts in told.items()
        for name, count in counts.items()
    }
    sizes = [size for told in values_of("moments") for size, *_ in told["columns"].values()]
    named = {"columns": columns, "categories": categories, "classes": classes}
    counted = ", ".join(f"{len(names)} {what}" for what, names in named.items() if names)
    sentences = [f"It named {counted}, which the ledger lists."] if counted else []
    behind = {"a category": categories.values(), "a class": classes.values(), "a mean": sizes}
    fewest = [
        f"{min(counts)} for {what}" for what, counts in behind.items() if counts and all(counts)
    ]
    if fewest:
        sentences.append(f"The fewest records behind one were {', '.join(fewest)}.")
    return [*sentences, UNCHECKED]
