"""Real sites, as the server's program calls them. The server checks every reply."""

import json
import math
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, Literal

import torch
from pydantic import Field, NonNegativeInt, PositiveInt, StrictInt, TypeAdapter
from torch import Tensor

from fedkin.agreement.site import ExampleCounts
from fedkin.core import PerSite, Weights
from fedkin.core.calls import Call, copy_for, delivered, json_for
from fedkin.core.ledger import Ledger, size_of
from fedkin.core.releases import TOTALS, Rule
from fedkin.core.settings import NonNegative, Settings
from fedkin.core.state import Values, pack, unpack
from fedkin.data.readers.tables.kinds import Kind
from fedkin.deploy.protocol.masked_replies import form_of, unmasked
from fedkin.deploy.protocol.messages import Reply, payload_digest
from fedkin.deploy.server.dispatcher import Broadcast, Dispatcher
from fedkin.deploy.server.secure_server import have_groups_signed
from fedkin.models.trained import Standardize, forms, trainable_weights
from fedkin.privacy.crowds import Census
from fedkin.privacy.gate import Shapes, check_reply
from fedkin.privacy.settings import LARGEST_CROWD
from fedkin.runs.folds import ending_message
from fedkin.runs.processes import stacked
from fedkin.runs.stage_plan import StagePlan
from fedkin.server.backend import Answers, NobodyAnswered
from fedkin.server.summation import Summation, require_open, secure_totals, with_terms
from fedkin.site.checks.functions import Objection

Side = Annotated[int, Field(ge=1, le=1 << 20)]

LARGEST_JSON = 16 << 20  # bytes
LARGEST_HEADER = 1 << 20
# What a ledger says of a privacy mechanism, and results.json does not.
LEDGER_ONLY = ("name", "draws", "split", "sensitivity", "multiplier", "sharers")


class ColumnKind(Settings):
    """What one site takes a column for."""

    name: str
    kind: Kind
    filled: NonNegativeInt = 0
    """About how many training rows have a value. It is 0 if they are too few to tell."""
    withheld: bool = False
    """Whether the site refuses to use the column, since it identifies records."""


class NoiseEntry(Settings):
    """What a site says of any release with noise."""

    name: Literal["gaussian"]
    noise: Literal["secret"]
    draws: Literal["record", "position"] = "position"
    split: Literal["record", "given"] = "given"
    unit: Literal["record", "group"]
    epsilon: NonNegative
    delta: NonNegative
    releases: PositiveInt


class Spent(NoiseEntry):
    """A site's own account of what its correlation matrices have cost."""

    paper_epsilon: NonNegative
    sigma: NonNegative
    mu: NonNegative
    records: PositiveInt


class SpentInAll(NoiseEntry):
    """A site's own account of the cost of all its releases, or of its sketch beside a crowd."""

    scope: Literal["all", "sketch"]
    sensitivity: NonNegative
    multiplier: NonNegative
    colluders: NonNegativeInt
    sharers: PositiveInt
    spent_before: NonNegative


FORMS: dict[str, object] = {
    "counts": ExampleCounts,
    "classes": dict[str, PositiveInt],
    "form": Annotated[str, Field(max_length=40)]
    | Annotated[list[Side], Field(max_length=8)]
    | None,
    "columns": dict[str, ColumnKind],
    "categories": dict[str, list[str]],
    "min_count": PositiveInt,
    "wild_features": list[NonNegativeInt],
    "is_dense": bool,
    "column_names": list[str],
    "crowd_size": Annotated[int, Field(ge=2, le=LARGEST_CROWD)],
    "crowd_census": Census,
    "objections": list[Objection],
    "is_opposed": bool,
    "scores": list[float] | None,
    "side": Annotated[int, Field(ge=0, le=1 << 20)],
    "task": Literal["classes", "labels", "number", "survival", "anomaly"] | None,
    "label": Annotated[str, Field(max_length=1000)] | None,
}


class RemoteBackend:
    """The `Backend` of real sites, which sends each call through a dispatcher."""

    def __init__(
        self, dispatcher: Dispatcher, names: list[str], ledger: Ledger | None, rule: Rule = "exact"
    ) -> None:
        self._rule = rule
        self._dispatcher = dispatcher
        self._names = names
        self._ledger = ledger
        self._stages: dict[str, tuple[StagePlan, Shapes]] = {}
        self._spent: dict[str, Values] = {}

    def names(self, stage: str) -> list[str]:
        return self._names

    def begin(self, stage: StagePlan, message: Values) -> None:
        self._stages[stage.name] = stage, Shapes(trainable_weights(stage.network), stage.inputs)
        self.tell(stage.name, message)

    def tell(self, name: str, message: Values) -> None:
        ended = next((stage for stage in self._stages if ending_message(stage) == name), None)
        if ended:
            self._dispatcher.forget_rounds(ended, before=self._stages[ended][0].rounds)
        accepted = dict(self._dispatcher.accepted[ended]) if ended else {}

        if ended:
            message = dict(message)
            idle = message.pop("idle")
            if self.is_secure:
                message["given"] = {"models": self._digests(message["handout"]), "idle": idle}

        def for_site(site: str) -> Values:
            position = self._names.index(site)
            own = {
                key: copy_for([position], value)
                if isinstance(value, PerSite)
                else json_for(site, value)
                for key, value in message.items()
            }
            # A site ends a stage from the last of its states whose reply the server used.
            return own | {"accepted": accepted.get(site)} if ended else own

        self._dispatcher.setup[name] = for_site

    def scale(self, stage: str, standardize: Standardize) -> None:
        self.tell(f"{stage}_scaling", dict(standardize.named_buffers()))

    @property
    def is_secure(self) -> bool:
        return self._dispatcher.needs_everyone

    def ask(self, call: Call, members: list[int]) -> Answers:
        if self.is_secure:
            require_open(call)
        replies = self._replies(call, members)
        parts = (
            ([self._names.index(site)], unpack(*pack(reply.fields), self._device(call)))
            for site, reply in replies.items()
            if reply.answer.outcome == "replied"
        )
        # A resumed run's journal may hold the replies of sites that stood in for the members.
        order = sorted({*members, *map(self._names.index, replies)})
        return Answers.of(*stacked(parts, order))

    def sum(self, call: Call, members: list[int], summation: Summation) -> Answers:
        if not self.is_secure:
            return self.ask(call, members).summed(call, summation)
        call = with_terms(call, members, summation, self._names)
        assert call.terms
        groups = call.terms.groups
        payloads = [payload_digest(self._payload(call, each[0])) if each else "" for each in groups]
        call = replace(call, terms=call.terms.model_copy(update={"payloads": payloads}))
        have_groups_signed(self._dispatcher, call.stage, groups)

        replies = self._replies(call, members)
        masked = {site: r.fields for site, r in replies.items() if r.answer.outcome == "replied"}
        sent = {name: sum(len(own[name]) for own in masked.values()) for name in call.releases}
        if len(masked) < len(members):  # one has spent its budget, so there is no sum
            return Answers([], {}, sent)
        sums = [
            unmasked(call, [masked[site] for site in each]) if each else None for each in groups
        ]
        shapes = self._stages.get(call.stage, (None, None))[1]
        like = form_of(call, next(iter(masked.values())), shapes, self._device(call))
        return Answers(members, secure_totals(call, summation, sums, like), sent)

    def privacy_spent(self, stage: str) -> dict[str, Values]:
        return self._spent

    def snapshot(self, stage: str) -> Values:
        return self._dispatcher.snapshot() | {"spent": self._spent}

    def restore(self, stage: str, snapshot: Values) -> None:
        self._dispatcher.restore(snapshot)
        self._spent |= snapshot["spent"]

    def _digests(self, handout: Weights | PerSite) -> dict[str, str]:
        """Returns a digest of each site's model, by which sites check that none is singled out."""
        if isinstance(handout, Weights):
            return dict.fromkeys(self._names, payload_digest({"model": handout}))
        models = (copy_for([at], handout) for at in range(len(self._names)))
        return {s: payload_digest({"model": m}) for s, m in zip(self._names, models, strict=True)}

    def _replies(self, call: Call, members: list[int]) -> dict[str, Reply]:
        stage, shapes = self._stages.get(call.stage, (None, None))
        if self._ledger:
            self._ledger.open(call)
        broadcast = Broadcast(
            call.stage,
            call.round,
            call.function.__name__,
            partial(self._payload, call),
            partial(self._check, call),
            _largest_reply(call, shapes) if shapes else LARGEST_JSON,
            call.terms,
        )
        replies = self._dispatcher.ask(broadcast, [self._names[site] for site in members])
        if stage and not replies:
            raise NobodyAnswered(
                f"In {call.stage}, round {call.round}, no site that can train is in reach."
            )
        return replies

    def _payload(self, call: Call, site: str) -> Values:
        if call.stage not in self._stages:
            return call.payload
        return delivered(call.payload, [self._names.index(site)])

    def _device(self, call: Call) -> torch.device | str:
        stage, _ = self._stages.get(call.stage, (None, None))
        return stage.runtime.find_device() if stage else "cpu"

    def _check(self, call: Call, site: str, reply: Reply) -> None:
        """Records a reply. Raises RunError or ValueError for one that must not be used."""
        stage, shapes = self._stages.get(call.stage, (None, None))
        fields = reply.fields
        if call.terms:
            fields = form_of(call, reply.fields, shapes, "cpu")
        elif stage and shapes:
            _require_types(reply.fields, shapes.model, stage.runtime.dtype)
        else:
            for name in reply.fields.keys() & call.releases:
                form = list[StrictInt] if call.releases[name] is TOTALS else FORMS[name]
                _require_form(form, reply.fields[name], name)
        mechanisms = reply.answer.mechanisms
        for mechanism in mechanisms.values():
            _require_form(Spent | SpentInAll, mechanism, "mechanism")
        if call.terms is None:
            check_reply(call, [site], fields, shapes)
        if self._ledger:
            self._ledger.record(
                call, [site], fields, mechanisms, self._rule, are_blanks=bool(call.terms)
            )
        for mechanism in mechanisms.values():
            self._spent[site] = {k: v for k, v in mechanism.items() if k not in LEDGER_ONLY}


def _largest_reply(call: Call, shapes: Shapes) -> int:
    size = LARGEST_HEADER
    for name, release in call.releases.items():
        count = sum(map(math.prod, shapes.of(call, name).values()))
        if call.terms:
            size += count * release.encoding.bits // 8
        else:
            size += size_of(shapes.model) if release.kind == "model" else 8 * count
    return size


def _require_types(fields: Values, model: Weights, dtype: torch.dtype) -> None:
    allowed = dtype, torch.float64, torch.long, torch.bool
    for name, value in fields.items():
        if isinstance(value, Weights) and forms(value) != forms(model):
            raise ValueError(f"its '{name}' is misshapen: it is not a model of this run")
        if isinstance(value, Tensor) and value.dtype not in allowed:
            raise ValueError(f"its '{name}' is misshapen: it has the type {value.dtype}")


def _require_form(form: Any, value: Any, name: str) -> None:
    adapter = TypeAdapter(form)
    with suppress(TypeError, ValueError):
        json.dumps(value, allow_nan=False)
        checked = adapter.validate_python(value)
        if adapter.dump_python(checked, mode="json", exclude_unset=True) == value:
            return
    raise ValueError(f"its '{name}' is misshapen")
