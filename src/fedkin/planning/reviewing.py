"""What `init` would mend, or warn of, in one real site's files. None of it leaves the site."""

from pathlib import Path

from fedkin.config.checking import Table
from fedkin.config.sections import Data, resolve_split
from fedkin.data.names import column_key, value_key
from fedkin.data.readers.options import ReadOptions
from fedkin.local.federating import Terms, federate
from fedkin.planning.advice import Question
from fedkin.planning.columns import (
    guess_missing,
    guess_missing_words,
    is_never_zero,
    merged_recodes,
)
from fedkin.planning.guessing import HERE, Reading, guessed, quietly, reader_of
from fedkin.planning.outlines import first_reading
from fedkin.planning.writing import as_toml
from fedkin.privacy import Policy

MOST_FINDINGS = 20


def reviewed(path: Path, own: Table, given: Table, policy: Policy) -> tuple[Table, list[str]]:
    """Returns the settings of [data] that `init` would add, and sentences on all else it would say.

    It raises nothing. The coordinator's settings can ask about any value, so not even a failure
    may show at the server.

    Args:
        own: The site's own settings of [data].
        given: Those, with the coordinator's.
    """
    mends: Table = {}
    given = {name: value for name, value in given.items() if name != "masks"}
    try:
        with quietly():
            plain = first_reading(path, own, policy)
            # These owe nothing to the draft, so that a later one does not undo them.
            mends = about_features(_about_cells(plain), given)
            if _has_other_text(plain, given.get("text")):
                mends["text"] = given["text"] = plain.settings.text
            given["ignore"] = list(dict.fromkeys([*given["ignore"], *plain.settings.ignore]))
            data, _ = guessed([path], reader_of(path), given, is_alone=True)
            mends = _joined(mends, _added(ReadOptions(**given), data.settings))
            doubts = _doubts(path, data, policy)
    except Question as question:
        lines = "".join(f"\n{option}    # {when}" for option, when in question.answers.items())
        doubts = [f"{question.question} Ask the coordinator to draft with one of these:{lines}"]
    except Exception as error:
        doubts = [f"A run may stop at this: {error}"]
    doubts += _leave_doubtful_zeros(mends.get("recode", {}))
    mends = {name: mend for name, mend in mends.items() if mend not in ({}, [])}
    for name in sorted(mends.keys() & own.keys() - {"recode", "ignore"}):
        doubts.append(
            f"init would add {as_toml(mends.pop(name))} to data.{name}, which site.toml sets. "
            "Add that there, if it is right."
        )
    return mends, doubts


def _leave_doubtful_zeros(recode: dict[str, dict[str, str]]) -> list[str]:
    """Takes back each guess that a 0 is a code, unless the column cannot be 0.

    A few houses without a basement look like a few patients without a cholesterol. `init` tells
    them apart by the other sites' values, which one site lacks.
    """
    doubts = []
    for column in [name for name in recode if "0" in recode[name] and not is_never_zero(name)]:
        del recode[column]["0"]
        if not recode[column]:
            del recode[column]
        doubts.append(
            f"The 0 in '{column}' is read as a number. If it stands for no value, put this under "
            f'[data] in site.toml:\nrecode.{as_toml(column)} = {{ 0 = "" }}'
        )
    return doubts


def about_features(mends: Table, data: Table) -> Table:
    """Returns the mends that hold whatever is predicted: none about the targets of ``data``."""
    targets = (data.get("label") or "label", data.get("event") or "")
    keys = {column_key(name) for each in targets for name in (each, *each.split(","))}
    recode = {n: own for n, own in mends.get("recode", {}).items() if column_key(n) not in keys}
    return {"recode": recode, "missing": list(mends.get("missing", ()))}


def _about_cells(data: Reading) -> Table:
    before = data.settings
    data.add(missing=guess_missing_words(data.sites))
    data.add(recode=guess_missing(data.sites, data.settings, None, is_alone=True))
    return _added(before, data.settings)


def _joined(cells: Table, others: Table) -> Table:
    recode = merged_recodes(cells["recode"], others.get("recode", {}))
    missing = list(dict.fromkeys([*cells["missing"], *others.get("missing", ())]))
    return cells | others | {"recode": recode, "missing": missing}


def _has_other_text(data: Reading, named: str | None) -> bool:
    """A text's heading never leaves, so the coordinator may not know this site's."""
    return (
        bool(named and data.settings.text)
        and column_key(named or "") not in data.sites[HERE].headers
    )


def _added(before: ReadOptions, after: ReadOptions) -> Table:
    added: Table = {}
    known = {
        (column_key(column), value_key(old))
        for column, codes in (before.recode or {}).items()
        for old in codes
    }
    for column, codes in (after.recode or {}).items():
        if new := {
            o: n for o, n in codes.items() if (column_key(column), value_key(o)) not in known
        }:
            added.setdefault("recode", {})[column] = new
    for name in ("missing", "numeric", "ignore", "covariates"):
        stated = getattr(before, name) or ()
        if listed := [each for each in getattr(after, name) or () if each not in stated]:
            added[name] = listed
    if before.channels_last is None and after.channels_last is not None:
        added["channels_last"] = after.channels_last
    return added


def _doubts(path: Path, data: Reading, policy: Policy) -> list[str]:
    settings, records = data.settings, data.sites[HERE]
    hold_out = resolve_split({}, Data(sites=str(path), task="classes"))
    terms = Terms({HERE: policy}, rule="crowd")
    found = federate(data.sites, hold_out, settings, 0, terms).load_info
    findings = sorted(found.findings[HERE], key=lambda each: each.action != "warning")
    doubts = [*found.warnings, *found.notes, *map(str, findings[:MOST_FINDINGS])]
    skipped = [f"Skipped {file}: {reason}." for file, reason in records.skipped.items()]
    doubts += skipped[:MOST_FINDINGS]
    if more := len(findings[MOST_FINDINGS:]) + len(skipped[MOST_FINDINGS:]):
        doubts.append(f"There are {more:,} more such findings.")
    return doubts
