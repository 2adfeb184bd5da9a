"""What a real site would send before round 1, worked out from its files, and put in words."""

import functools
import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from fedkin.agreement.site import SiteFiles, feature_totals
from fedkin.agreement.site_columns import column_totals, common_categories
from fedkin.agreement.totals import ColumnTotals
from fedkin.config import Config, read_config
from fedkin.config.schema import EVERY_SITE
from fedkin.core.state import Values, flatten
from fedkin.core.text import printable, some
from fedkin.data import Federation
from fedkin.data.inputs import InputSpec
from fedkin.data.names import column_key
from fedkin.deploy.protocol import job_config
from fedkin.deploy.protocol.job_config import SiteConfig
from fedkin.deploy.site import own_files
from fedkin.deploy.site.approval import DIGITS, Approvals
from fedkin.errors import InputError, Refusal
from fedkin.local.federating import Terms, federate
from fedkin.methods import Local
from fedkin.models.trained import Standardize
from fedkin.privacy.guarantee import CROWDS, OWN_MODEL
from fedkin.privacy.lasting import LastingAccount
from fedkin.privacy.statement import EXACT, described
from fedkin.runs.deciding import decided
from fedkin.runs.inputs import reading_for
from fedkin.runs.policies import planned_releases
from fedkin.runs.privacy_budget import budget_of
from fedkin.runs.stage_plan import StagePlan, inputs_of
from fedkin.site import functions
from fedkin.site.baselines import private_runtime
from fedkin.site.stage_data import StageData

PathLike = str | os.PathLike[str]
SERVER = "the server"
POOLED = "the server, inside a secure sum if the run has them; every site gets them pooled"
RECIPIENTS = {
    "classes": "the server; every site gets the names",
    "columns": "the server; every site gets the names of those that are used",
    "column_names": "the server and every site",
    "categories": "the server; every site gets the names",
    "column_totals": POOLED,
    "mean": POOLED,
    "variance": POOLED,
}


def as_text(
    site: str,
    fingerprint: str,
    settings: Values,
    releases: Sequence[Values],
    withheld: Sequence[str],
    later: Sequence[str],
    protection: Sequence[str],
) -> str:
    """Takes the fields of a `Preview`."""
    lines = ["The plan"]
    for name, value in settings.items():
        shown = _pairs(flatten(value)) if isinstance(value, dict) else _shown(value)
        lines += [f"  {name}: {shown}"] if shown else []
    lines += ["", f"Before round 1, {site} would send"]
    for each in releases:
        lines += [
            "",
            f"  {each['what'].capitalize()}",
            f"  To {each['recipients']} ({each['protection']}).",
        ]
        lines += [f"    {line}" for line in _lines(each["field"], each["value"])] or ["    nothing"]
    if withheld:
        lines += ["", "It would keep back", *(f"  {sentence}" for sentence in withheld)]
    lines += ["", "After that, it may send", *(f"  {line}" for line in later)]
    lines += ["", "What protects it", *(f"  {sentence}" for sentence in protection)]
    lines += ["", f"Nothing was sent. The plan's fingerprint is {fingerprint}."]
    return "\n".join(map(printable, lines))


def _lines(field: str, value: Any) -> Iterator[str]:
    if field == "columns":
        for own in value.values():
            kind = f"{own['kind']}, withheld" if own.get("withheld") else own["kind"]
            rows = f"at least {own['filled']}" if own.get("filled") else "few or no"
            yield f"{own['name']}: {kind}, {rows} rows"
    elif field == "column_totals":
        yield from (f"{key}: {_pairs(own) or 'none'}" for key, own in value.items())
    elif field == "categories":
        yield from (f"{key}: {', '.join(names) or 'none'}" for key, names in value.items())
    elif field in ("classes", "column_names"):
        yield from [", ".join(value)] if value else []
    elif isinstance(value, dict):
        yield from [_pairs(value)] if value else []
    else:
        yield _shown(value)


def _pairs(values: Values) -> str:
    return ", ".join(f"{name} = {_shown(value)}" for name, value in values.items())


def _shown(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_shown, value))}]"
    return f"{value:.6g}" if isinstance(value, float) else json.dumps(value, ensure_ascii=False)


@dataclass(frozen=True)
class Preview:
    """A preview is what one site would send in one run. Printing it gives it in words."""

    site: str
    fingerprint: str
    """The plan's, which `approve` takes."""
    settings: Values
    """The plan: what the server offers to the site."""
    releases: list[Values]
    """For each field before round 1: its "field", "what" it is, its "value", its "recipients" and
    its "protection"."""
    withheld: list[str]
    """Sentences on what the site's policy keeps back."""
    later: list[str]
    """What may leave after that, and in which way."""
    protection: list[str]
    """Sentences on what those ways hide, and on what they do not."""

    def __str__(self) -> str:
        return as_text(**vars(self))


def preview(
    config: PathLike | None,
    data: PathLike,
    *,
    site: str | None = None,
    folder: PathLike | None = None,
) -> Preview:
    """Returns what ``fedkin site preview`` prints. It sends nothing.

    Args:
        config: The coordinator's. None takes the plan that waits for approval in ``folder``.
        data: The site's folder or table.
        site: Its name at the server, which decides its split. Default: that of ``data``.
        folder: The site's own, whose site.toml applies. Without it, the default policy does.

    >>> import fedkin, pathlib
    >>> rows = [f"{40 + row % 7},{'fm'[row % 2]},{row % 3}" for row in range(30)]
    >>> _ = pathlib.Path("north.csv").write_text("\\n".join(["age,sex,label", *rows]))
    >>> _ = pathlib.Path("job.toml").write_text('data.sites = "sites"\\n[personalize]')
    >>> seen = fedkin.preview("job.toml", "north.csv")
    >>> [each["value"] for each in seen.releases if each["field"] == "column_names"]
    [['age', 'sex']]
    """
    own = _own_settings(Path(data).expanduser(), folder)
    if config is None:
        job = Approvals(own.folder / "state").waiting()
    else:
        name = site or (own.data.name if own.data.is_dir() else own.data.stem)
        asked = decided(read_config(config, {}))
        job = job_config.job_for(asked, job_config.offer(asked), name)
    name = job["site"]
    try:
        accepted = job_config.accept(job["offer"], own)
        read = functools.cache(partial(own_files.read_own, name, accepted, own))
        accepted = own_files.for_own_files(accepted, read)
        own_files.require_allowed_plan(name, accepted)
        records = read()
    except Refusal as refusal:
        reason = str(refusal).rstrip(".")
        raise InputError(f"{name} would refuse this run, because {reason}.") from refusal
    files = own_files.screened_files(name, records, accepted)
    assert accepted.split
    reading, seed, terms = reading_for(accepted), accepted.runtime.seed, Terms.of(accepted)
    federation = federate({name: records}, accepted.split, reading, seed, terms)
    told, ways = _told(files, federation, accepted)
    releases = [
        {
            "field": field,
            "what": described(field, "statistic"),
            "value": value,
            "recipients": RECIPIENTS.get(field, SERVER),
            "protection": ways.get(field, "exact"),
        }
        for field, value in told.items()
    ]
    planned = planned_releases(accepted, federation.load_info.ledger)
    later = [
        f"{each.stage}: {described(each.field, each.kind)} ({each.protection})"
        for each in planned
        if each.stage != "handshake"
    ]
    fingerprint = job.get("fingerprint") or job_config.digest_of_offer(job["offer"])[:DIGITS]
    settings = dict(job["offer"])
    if accepted.personalize:  # with the method that `auto` stands for
        settings["personalize"] = accepted.personalize.as_table()
    withheld, protection = _withheld(files, told), _protection(accepted, own)
    later = list(dict.fromkeys(later))
    return Preview(name, fingerprint, settings, releases, withheld, later, protection)


def _own_settings(data: Path, folder: PathLike | None) -> SiteConfig:
    if folder is not None:
        from fedkin.deploy.site.folder import SiteDirectory

        return SiteDirectory(Path(folder)).conditions(data)
    if not data.exists():
        raise InputError(f"There is no data at {data}.")
    return SiteConfig(data.resolve(), Path.cwd())


def _protection(config: Config, own: SiteConfig) -> list[str]:
    account = LastingAccount(own.folder, own.folder / "state")
    spent = account.epsilon()
    after = account.epsilon("this run", budget_of(config.privacy))
    cost = f"It may take this site's epsilon over all runs from {spent:.3g} to {after:.3g}."
    if config.is_exact:
        return [EXACT, *[cost] * bool(config.noise and config.privacy.epsilon)]
    if config.is_fully_private:
        return [f"All that is not public gets noise that hides any one record. {cost}", OWN_MODEL]
    noise = (
        "If the run has no secure sums, those totals get noise instead. If it has six sites or "
        "more, a sketch that shows which are alike may also leave, with noise."
    )
    return [*CROWDS, f"{noise} {cost}"]


def _told(
    files: SiteFiles, federation: Federation, config: Config
) -> tuple[Values, dict[str, str]]:
    """The site's replies before round 1, in a run of which it is the only site, and their ways."""
    assert config.model
    entries = [entry for _, entry in federation.load_info.ledger.entries()]
    told = {entry["field"]: entry.get("value") for entry in entries}
    ways = {entry["field"]: entry["protection"] for entry in entries}
    if "column_totals" in told:
        told["column_totals"] = _in_their_units(files, told, federation.spec)
    # A published encoder brings its own scaling, and its features would take long to compute.
    is_scaled = federation.spec.modality.is_scaled or config.model.mean or config.model.deviation
    data = StageData.of(federation, labeled=not config.pretrain)
    least = 1 if files.records.are_images else config.policy[EVERY_SITE].least_count
    if not config.is_exact or is_scaled or len(data.train[0]) < least:
        return told, ways
    stage = StagePlan(Local(), nn.Sequential(), inputs_of(federation.spec), rounds=1)
    site = private_runtime(stage, data, Standardize.nothing()).batch_of([0], 0)
    return told | {field: own[0].tolist() for field, own in functions.measure(site).items()}, ways


def _in_their_units(files: SiteFiles, told: Values, spec: InputSpec) -> Values:
    """The columns' totals as counts, means and variances, and not as the integers that travel."""
    totals: Values = {key: common_categories(files, key) for key in told.get("categories", ())}
    numbers = [str(at) for at in told.get("wild_features", ())]
    if spec.columns:
        numbers = [column_key(each["name"]) for each in spec.columns.columns if "mean" in each]
    ask = column_totals if spec.columns else feature_totals
    for key in numbers:
        integers = ask(files, limits=[(key, None)], named=[])["column_totals"]
        moments = ColumnTotals.from_integers(integers, is_number=True).moments
        totals[key] = moments._asdict() if moments else {}
    return totals


def _withheld(files: SiteFiles, told: Values) -> list[str]:
    """Says what stays, by columns and counts. It shows no cell, so that it can be passed on."""
    screening, headers = files.screening, files.records.headers
    numbers = [
        key for key, own in told.get("columns", {}).items() if own["kind"] in ("number", "codes")
    ]
    rare = {
        key: len(files.table.cells[key].categories(files.train)[0]) - len(named)
        for key, named in told.get("categories", {}).items()
    }
    too_few = f"fewer than {screening.min_count} records"
    lists = {
        "Not read, since policy.columns does not list them": screening.unread,
        "Not used, since they identify records": screening.identifiers,
        f"No mean or variance, since they rest on {too_few}": [
            key for key in numbers if not told["column_totals"].get(key)
        ],
    }
    sentences = [
        f"{reason}: {some(sorted(headers[key] for key in keys), len(keys))}."
        for reason, keys in lists.items()
        if keys
    ]
    sentences += [
        f"Not named, since they have {too_few}: {count} of the categories of '{headers[key]}'."
        for key, count in rare.items()
        if count
    ]
    return sentences + [f"At this site, {note}" for note in screening.notes]
