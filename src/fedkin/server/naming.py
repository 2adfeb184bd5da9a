"""Finding what the server and the sites have in common, where nothing exact may leave.

A class is common if it is a crowd, or if its count stands out from the noise. Any other stays with
the sites that have it.
"""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import scipy
import torch
from torch import Tensor, nn

from fedkin.core import PORTIONS
from fedkin.core.calls import NAMING, Call
from fedkin.core.releases import Common, SiteFunction, unnamed
from fedkin.core.state import Values
from fedkin.data.classes import BUCKETS, bucket_of
from fedkin.data.names import in_order
from fedkin.errors import RunError
from fedkin.privacy.crowds import PER_ROW, Census, CrowdTable
from fedkin.runs.plan import RunPlan
from fedkin.runs.privacy_budget import noise_for_a_portion
from fedkin.runs.stage_plan import StagePlan
from fedkin.server.backend import Asking, Backend
from fedkin.server.summation import Summation
from fedkin.site import naming
from fedkin.site.naming import LONGEST, MOST_SPELT, PART, SENSITIVITY
from fedkin.tasks import TASKS

FALSE_CLASSES = 0.002
"""How many empty buckets are expected to pass for a class."""
RESOLUTION = 200
"""Counting aims at a noise of all labels over this."""
LEAST_PORTIONS, MOST_TO_COUNT, MOST_TO_SPELL = 2, 120, 50
USUAL_LENGTH, CLEAR = 10, 6.0  # bytes of a name; deviations of the noise
MOST_PARTS = 40
GROWTH = 2
"""A child run spends privacy on a model or on sketches once it has this many times the labels."""
log = logging.getLogger("fedkin")


def find_common(
    plan: RunPlan, backend: Backend, sites: Mapping[str, Values], run: str
) -> tuple[Common, list[str]]:
    """Tells the sites what they have in common, and returns it with any warnings.

    Args:
        sites: Each site's numbers of examples.
    """
    assert plan.inputs.common
    common = replace(plan.inputs.common, space=plan.space)
    sizes = ([own[part] for own in sites.values()] for part in ("train", "labeled"))
    labeled = TASKS[plan.inputs.task].learning(*sizes)
    warnings: list[str] = []
    if plan.crowd_kinds:
        common, warnings = _among_crowds(plan, backend, common, run, labeled)
    elif plan.has_own_inputs:
        common = _inherited(plan, common, sum(labeled)) or _under_noise(
            plan, backend, common, labeled
        )
        task = TASKS[plan.inputs.task]
        if task.names_classes and len(task.with_strata(common.classes)) < 2:
            what = "one" if task.is_multilabel else "two classes"
            warnings.append(
                f"The sites have too few labels for {what} to stand out from the noise, so "
                "each site's model is its own. More labels or sites, or data.schema, would help."
            )
    if common.classes and TASKS[plan.inputs.task].names_classes:
        common = replace(common, classes=TASKS[plan.inputs.task].with_strata(common.classes))
    backend.tell("common", common.as_json())
    return common, warnings


def _among_crowds(
    plan: RunPlan, backend: Backend, common: Common, run: str, labeled: Sequence[int]
) -> tuple[Common, list[str]]:
    asking, key = Asking(backend, NAMING), plan.federation.spec.options.decoder.label_key
    earlier = plan.inherited[0] if plan.inherited and plan.inherited[0].batches else Common()
    least = max(reply["crowd_size"] for reply in asking.ask(naming.crowd_size).values())
    replies = asking.ask(naming.crowd_census, least=least, known=list(earlier.batches))
    censuses = {site: Census(**reply["crowd_census"]) for site, reply in replies.items()}
    table = CrowdTable.of(censuses, least, plan.rows_of_products)
    backend.tell("crowds", table.model_dump())

    found = [*(name for own in censuses.values() for name in own.named), *common.classes]
    if not plan.federation.spec.options.schema:
        found += _names_of_crowds(asking, len(table.classes))
    names = {key(name): name for name in found}
    taken = set(map(key, earlier.classes))
    new = [names[each] for each in in_order(names.keys() - taken)]
    kind = plan.totals_kind or "classes"
    runs = [*table.repeats.get(kind, ()), *[run] * table.has_new(kind)]
    common = replace(common, classes=(*earlier.classes, *new), batches=(*earlier.batches, *runs))
    contexts = _settled_contexts(
        table, earlier, dict(zip(plan.federation.names, labeled, strict=True))
    )
    common = replace(common, contexts=contexts, fitted_to=sum(labeled))
    warnings = []
    if table.rows and not table.has_total("products"):
        thin = (
            f"stay at the sites. They need {PER_ROW * table.rows:,} images that have not left "
            "before, whichever site's are taken away."
        )
        if kind == "products":
            if not common.batches:
                log.info("The moments of good patches %s So each site's model is its own.", thin)
        elif plan.config.personalize:
            log.info("FedSC's matrices %s", thin)
        else:
            warnings.append(f"FedSC's matrices {thin} So the encoder has learnt nothing.")
    if "classes" in plan.crowd_kinds and not common.batches:
        warnings.append(
            f"No class has {least} labeled examples that have not left before, whichever site's "
            "are taken away. So no total is a crowd, and each site's model is its own."
        )
    return common, warnings


def _settled_contexts(
    table: CrowdTable, earlier: Common, labeled: Mapping[str, int]
) -> tuple[int, ...]:
    """Returns `Common.contexts`. Records that have left keep theirs, or stay without one."""
    if any(earlier.contexts):
        return earlier.contexts
    if not table.repeats.get("classes") and sum(labeled.values()) >= GROWTH * earlier.fitted_to:
        return ()
    groups = sorted({tuple(sorted(own)) for own in table.repeats.get("contexts", {}).values()})
    rows = [(site, row) for row, own in enumerate(groups, 1) for site in own]
    cover = sorted(site for site, _ in rows) == sorted(site for site in labeled if labeled[site])
    return tuple(dict(rows).get(site, 0) * cover for site in labeled)


def _names_of_crowds(asking: Asking, count: int) -> list[str]:
    """One site that has each class sends its name, in a sum, which only a true table unmasks."""
    names = [b""] * count
    for part in range(MOST_PARTS if count else 0):
        totals = asking.sum(naming.crowd_names, part=part)["crowd_names"]
        if len(totals) != count or not all(0 <= each < 1 << 8 * PART for each in totals):
            raise RunError("The names of the classes came out garbled.")
        pieces = [each.to_bytes(PART, "little") for each in totals]
        names = [name + piece for name, piece in zip(names, pieces, strict=True)]
        if not any(piece[-1] for piece in pieces):
            break
    return [name.rstrip(b"\0").decode(errors="replace") for name in names]


def _inherited(plan: RunPlan, common: Common, labeled: int) -> Common | None:
    """The parent's, unless the labels have grown enough to be worth another budget."""
    if plan.inherited is None or plan.config.privacy.epsilon:
        return None
    earlier = plan.inherited[0]
    is_alike = (earlier.columns, earlier.schema) == (common.columns, common.schema)
    if is_alike and labeled < GROWTH * earlier.fitted_to:
        return replace(earlier, is_inherited=True)
    return None


def _under_noise(plan: RunPlan, backend: Backend, common: Common, labeled: Sequence[int]) -> Common:
    """Counts the labels by a hash of their names, and spells the names that have enough."""
    assert plan.config.personalize
    common, labels = replace(common, fitted_to=sum(labeled)), sum(labeled)
    if common.classes or not TASKS[plan.inputs.task].names_classes:
        return common
    members = [site for site, count in enumerate(labeled) if count]
    level = SENSITIVITY * noise_for_a_portion(
        plan.config, "personalize", len(members), plan.is_secure
    )
    on_cpu = plan.config.runtime.model_copy(update={"device": "cpu"})
    method = plan.config.personalize.method
    backend.begin(StagePlan(method, nn.Sequential(), plan.inputs, 1, 1, on_cpu, called=NAMING), {})

    def portions_for(noise: float, most: int) -> int:
        return max(LEAST_PORTIONS, min(most, math.ceil((level / noise) ** 2)))

    def total(function: SiteFunction, **payload: object) -> Tensor:
        sizes = torch.tensor(labeled)
        answers = backend.sum(
            Call(NAMING, 0, function, payload), members, Summation(sizes, True, sizes)
        )
        if not answers.sites:
            raise RunError("A site has no privacy budget left for finding the classes.")
        [mean] = answers.fields.values()
        return labels * mean.cpu()

    to_count = portions_for(labels / RESOLUTION, MOST_TO_COUNT)
    counts = total(naming.buckets, portions=to_count)
    bar = -scipy.special.ndtri(FALSE_CLASSES / BUCKETS) * level / math.sqrt(to_count)
    order = counts.argsort(descending=True, stable=True)
    found = order[counts[order] > max(bar, 0.5)].tolist()

    def noise_to_spell(bucket: int) -> float:
        return float(counts[bucket]) / math.sqrt(2 * USUAL_LENGTH) / CLEAR

    names, to_spell = {bucket: unnamed(bucket) for bucket in found}, 0
    # A short name needs fewer labels than a usual one, so half as many are worth a try.
    able = [b for b in found if 2 * noise_to_spell(b) >= level / math.sqrt(MOST_TO_SPELL)]
    strata = {bucket_of(name): name for name in TASKS[plan.inputs.task].strata}
    names, able = names | strata, [bucket for bucket in able if bucket not in strata]
    if able := able[:MOST_SPELT]:
        to_spell = portions_for(noise_to_spell(able[-1]), MOST_TO_SPELL)
        votes = total(naming.spelling, buckets=able, portions=to_spell)
        names |= {b: name for b, own in zip(able, votes, strict=False) if (name := _spelt(own, b))}
    portions = to_count + to_spell
    assert portions < PORTIONS
    return replace(common, classes=tuple(in_order(names.values())), portions=portions)


def _spelt(votes: Tensor, bucket: int) -> str | None:
    """Reads the likeliest bytes. The name's hash tells where it ends, and whether it is right."""
    high, low = votes.argmax(2).T
    likeliest = bytes((16 * high + low).tolist())
    for length in range(1, LONGEST + 1):
        name = likeliest[:length].decode(errors="replace")
        if name.isprintable() and "\ufffd" not in name and bucket_of(name) == bucket:
            return name
    return None
