"""How sites agree on a table's columns, scaling and categories, from training rows alone."""

from collections import Counter
from collections.abc import Mapping, Sequence

from fedkin.agreement.scaling import Totals
from fedkin.agreement.site_columns import (
    category_names,
    column_kinds,
    column_totals,
    refuse_too_many,
)
from fedkin.agreement.warnings import unshared_values
from fedkin.core.state import Values
from fedkin.core.text import some
from fedkin.data.names import PLAIN_NUMBER, column_key, in_order, nearly_alike
from fedkin.data.readers.options import ReadOptions
from fedkin.data.readers.tables.columns import RARE, Columns
from fedkin.data.readers.tables.grid import MOST_FEATURES
from fedkin.data.readers.tables.values import MOST_WORDS
from fedkin.errors import InputError, Misfit
from fedkin.server.backend import Asks

LEFT_OUT = {
    "id": ("ids or free text", "policy.not_ids, and in data.numeric or data.categorical"),
    "date": ("dates", "data.dates"),
    "empty": ("nothing", None),
    "rare": ("values too rare for any site to tell of (see policy.min_count)", None),
}
LEAST_FOR_A_VOTE = 10  # filled rows; fewer cannot show whether a column holds ids
MOST_NAMED = 100


class NoColumns(InputError):
    """Every column was left out, for the reasons in ``notes``."""

    def __init__(self, notes: list[str]) -> None:
        super().__init__(
            f"No column of numbers or categories is left to learn from. {' '.join(notes)}"
        )
        self.notes = notes


def agree_on_columns(
    asking: Asks, settings: ReadOptions, rows: int, is_resumed: bool
) -> tuple[Columns, list[str], list[str]]:
    """Returns the columns that the sites will use, notes on them, and warnings.

    Args:
        rows: The training rows of all sites.
        is_resumed: As for `Agreement.reach`.
    """
    replies = asking.ask(column_kinds, categorical=list(map(column_key, settings.categorical)))
    found = {site: reply["columns"] for site, reply in replies.items()}
    names = {key: column["name"] for own in reversed(found.values()) for key, column in own.items()}
    kinds = {}
    notes: list[str] = []
    warnings: list[str] = []
    for key in in_order(names):
        at_sites = {site: own[key] for site, own in found.items() if key in own}
        kinds[key] = _agreed_kind(names[key], at_sites)
        warnings += _about_ids(key, kinds[key], at_sites, settings)
    numeric = [key for key in kinds if kinds[key] == "number"]
    others = [key for key in kinds if kinds[key] == "names"]
    told = asking.ask(category_names, keys=others)
    named = {
        key: in_order({name for own in told.values() for name in own["categories"].get(key, ())})
        for key in others
    }
    for key, own_names in named.items():
        refuse_too_many(names[key], len(own_names))
        kinds[key] = kinds[key] if own_names else "rare"
    named = {key: own_names for key, own_names in named.items() if own_names}
    totals = Totals.asked(asking, column_totals, numeric, named)
    least = 1 if is_resumed else max(own["min_count"] for own in told.values())

    columns: list[Values] = []
    for key in in_order([*numeric, *named]):
        name, pooled = names[key], totals.pooled[key]
        if kinds[key] == "number":
            # The sums over a marker's few rows would be those rows.
            is_marked = rows - pooled.filled >= least
            column = totals.scaling_of(key, settings, is_resumed)
            column["empty"] = 1 - pooled.filled / rows if is_marked else 0.0
            if not is_marked and rows > pooled.filled:
                notes.append(f"'{name}' has under {least} empty cells, which count as its mean.")
            if not pooled.moments:
                notes.append(f"'{name}' is not scaled: at each site it rests on too few records.")
        else:
            counts = dict(zip(named[key], pooled.counts, strict=True))
            counts |= {RARE: pooled.beyond} if pooled.beyond else {}
            column = {"categories": list(counts), "shares": [n / rows for n in counts.values()]}
            named_all = {
                site: told[site]["categories"].get(key, [])
                for site, own in totals.by_site.items()
                if sum(own[key].counts) >= own[key].filled
            }
            warnings += unshared_values(f"the column '{name}'", named_all)
            notes += _about_categories(name, named[key])
        is_everywhere = all(key in own for own in found.values())
        columns.append({"name": name, "at_every_site": is_everywhere} | column)

    notes = _about_left_out(names, kinds) + notes
    if not columns:
        raise NoColumns(notes)
    notes += _about_lacking({key: names[key] for key in kinds if kinds[key] not in LEFT_OUT}, found)
    agreed = Columns(columns)
    if agreed.features > MOST_FEATURES:
        widest = sorted(columns, key=lambda column: -len(column.get("categories", ())))
        raise InputError(
            f"The columns make {agreed.features:,} features, and the limit is {MOST_FEATURES:,}. "
            f"List some in data.ignore. The most come from {some(c['name'] for c in widest[:3])}."
        )
    return agreed, notes, warnings


def _agreed_kind(name: str, at_sites: Mapping[str, Values]) -> str:
    """Returns number, names, or a key of `LEFT_OUT`."""
    sites = {own["kind"]: site for site, own in at_sites.items()}
    if _are_mostly_ids(at_sites):
        return "id"
    if "number" in sites and (other := next((k for k in ("names", "date") if k in sites), None)):
        kinds = Counter(own["kind"] for own in at_sites.values())
        raise Misfit(
            sites[min(other, "number", key=kinds.__getitem__)],
            f"The column '{name}' holds numbers at {sites['number']} and {other} at "
            f"{sites[other]}. Correct one, map one to the other in data.recode, or list the "
            "column in data.categorical or data.ignore.",
        )
    # A site with text in a column of numbers is asked for numbers, and then names the cell.
    in_turn = ("date", "names", "number", "amounts", "codes", "id", "text", "empty")
    kind = next(kind for kind in in_turn if kind in sites)
    kind = {"codes": "number", "amounts": "names", "text": "id"}.get(kind, kind)
    is_rare = kind not in LEFT_OUT and not any(map(_filled, at_sites.values()))
    return "rare" if is_rare else kind


def _filled(told: Values) -> int:
    """The rows of a column that a site says it will use."""
    return 0 if told.get("withheld") else told.get("filled", 0)


def _about_ids(
    key: str, kind: str, at_sites: Mapping[str, Values], settings: ReadOptions
) -> list[str]:
    """Warns of a used column that is an id at some sites. Refuses one that is so at most."""
    name = next(iter(at_sites.values()))["name"]
    refusing = [site for site, own in at_sites.items() if own.get("withheld")]
    for setting in ("categorical", "numeric", "dates"):
        if refusing and kind == "id" and key in map(column_key, getattr(settings, setting) or ()):
            raise InputError(
                f"data.{setting} lists '{name}', which identifies records at {some(refusing)}, "
                "so it cannot be used. If it does not, list it in those sites' policy.not_ids."
            )
    if kind in LEFT_OUT:
        return []
    if refusing:
        return [
            f"The column '{name}' looks like an id at {some(refusing)}, so it counts as empty "
            "there. If it is one, list it in data.ignore, and else in policy.not_ids."
        ]
    if like_ids := [site for site, own in at_sites.items() if own["kind"] in ("id", "text")]:
        return [
            f"The column '{name}' is used, but looks like an id at {some(like_ids)}. "
            "If it is one, list it in data.ignore."
        ]
    return []


def _about_left_out(names: Mapping[str, str], kinds: Mapping[str, str]) -> list[str]:
    notes = []
    for kind, (what, setting) in LEFT_OUT.items():
        if left_out := [names[key] for key in kinds if kinds[key] == kind]:
            hint = f" To use one, list it in {setting}." if setting else ""
            notes.append(f"Left out, as columns of {what}: {some(left_out, MOST_NAMED)}.{hint}")
    return notes


def _are_mostly_ids(at_sites: Mapping[str, Values]) -> bool:
    """Each site votes with its rows, so that a small one does not cost the others a column."""
    voters = [own for own in at_sites.values() if own["filled"] >= LEAST_FOR_A_VOTE]
    votes: Counter[str] = Counter()
    for own in voters or at_sites.values():
        votes[own["kind"]] += own["filled"]
    is_text_a_slip = votes["number"] and not votes["id"]  # such as USD5052 beside 5052
    return not is_text_a_slip and votes["id"] + votes["text"] > votes.total() / 2


def _about_lacking(used: Mapping[str, str], found: Mapping[str, Values]) -> list[str]:
    notes = []
    sites_with = Counter(key for own in found.values() for key in own if key in used)
    for site, own in found.items():
        if lacking := [name for key, name in used.items() if key not in own]:
            names = some(lacking, MOST_NAMED)
            notes.append(f"{site} has no column {names}, so its cells count as empty.")
        if empty := [name for key, name in used.items() if own.get(key, {}).get("kind") == "empty"]:
            notes.append(f"{site} has no value to train on in {some(empty, MOST_NAMED)}.")
        if len(found) > 1 and not any(sites_with[key] > 1 for key in own):
            raise Misfit(
                site, f"{site} has no column in common with the other sites: it has {some(own)}."
            )
    return notes


def _about_categories(name: str, categories: Sequence[str]) -> list[str]:
    """Points out a few words that make numbers into categories, and near duplicates."""
    notes = [
        f"In '{name}', {some(own)} are separate categories. If they are one, spell them alike."
        for own in nearly_alike(categories)[:3]
    ]
    words = [each for each in categories if not PLAIN_NUMBER.fullmatch(each)]
    if 0 < len(words) <= MOST_WORDS < len(categories) - len(words):
        notes.append(
            f"The numbers in '{name}' are read as categories, since it also holds {some(words)}. "
            'To keep them numbers, map those to a number or to "" in data.recode.'
        )
    return notes
