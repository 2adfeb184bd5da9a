"""What crosses the network: one safetensors file each way, with JSON in its metadata."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

import torch
from pydantic import Field, NonNegativeInt
from torch import Tensor

from fedkin.core import Weights
from fedkin.core.calls import SumTerms
from fedkin.core.settings import Settings
from fedkin.core.state import Values, digest, from_bytes, pack, to_bytes, under
from fedkin.core.version import VERSION
from fedkin.errors import Refusal

NOTICE = "notice"
"""Stands for the function in a request that only tells the operator something."""
Digest = Annotated[str, Field(pattern=r"^[0-9a-f]{32}$")]
StageName = Annotated[
    str,
    Field(
        pattern=r"^(handshake|naming|pretrain|finetune|map|checking|personalize|fold[1-9][0-9]?"
        r"|scoring|ending|drafting)$"
    ),
]
Awaited = Literal["approval", "peers"]


class NeedsOperator(Refusal):
    """A refusal that the site's operator can lift, by approving the run or pinning its peers.

    Args:
        here: What that operator is told. Unlike ``reason``, it never leaves the site.
    """

    def __init__(self, awaits: Awaited, reason: str, here: str) -> None:
        super().__init__(reason)
        self.awaits, self.here = awaits, here


class Header(Settings):
    """Where in a run a request stands."""

    run: Digest
    stage: StageName
    round: NonNegativeInt
    function: Annotated[str, Field(pattern=r"^\w{1,80}$")]
    number: NonNegativeInt
    """Counts the round's requests for this function."""
    accepted: Digest | None
    """The stage's last request whose reply from this site the server used."""


@dataclass(frozen=True)
class Request:
    """One call, as one site gets it."""

    header: Header
    payload: Values
    setup: dict[str, Values] = field(default_factory=dict)
    """Messages that hold for the whole run, such as its settings. Each is sent until a reply
    shows that the site has it, so a site that was away catches up."""
    terms: SumTerms | None = None

    def digest(self) -> str:
        """Equal for a repeat, with or without setup messages, and at all sites of a secure sum."""
        if self.terms:  # they hold a digest of each payload
            return digest({}, [self.header.model_dump(), self.terms.model_dump()])[:32]
        tensors, layout = pack(self.payload)
        return digest(tensors, [self.header.model_dump(), layout])[:32]

    def to_bytes(self) -> bytes:
        parts = {"payload": self.payload, **self.setup}
        values = {f"{part}/{n}": value for part, own in parts.items() for n, value in own.items()}
        envelope = {"header": self.header.model_dump(), "setup": list(self.setup)}
        envelope |= {"terms": self.terms.model_dump()} if self.terms else {}
        return to_bytes({"version": VERSION} | envelope | values)

    @classmethod
    def from_bytes(cls, raw: bytes) -> "Request":
        try:
            values = from_bytes(raw, "cpu")
            if (other := str(values["version"])[:40]) != VERSION:
                raise Refusal(f"it runs fedkin {VERSION}, and the server runs {other}")
            header, names = Header(**values["header"]), values["setup"]
            terms = SumTerms(**values["terms"]) if "terms" in values else None
            if not all(name.isidentifier() for name in names):
                raise ValueError("a setup message's name is also that of a file")
        except Refusal:
            raise
        except Exception as error:  # bytes from the network can be wrong in any way
            raise Refusal("it could not read the request") from error
        if not all(map(is_finite, values.values())):
            raise Refusal("the request holds NaN or infinity")
        setup = {name: under(f"{name}/", values) for name in names}
        return cls(header, under("payload/", values), setup, terms)


class ReplyStatus(Settings):
    """Which request a reply is to, and whether the site carried it out."""

    request: Digest | None
    """None if the site could not read it."""
    outcome: Literal["replied", "declined", "refused", "failed"] = "replied"
    """A site declines when its privacy budget is spent."""
    awaits: Awaited | None = None
    """What a standing site's operator has yet to give. The server then asks again."""
    reason: Annotated[str, Field(max_length=2000)] = ""
    mechanisms: dict[str, dict[str, float | int | str]] = Field(default_factory=dict)


@dataclass(frozen=True)
class Reply:
    """One site's answer to one request."""

    answer: ReplyStatus
    fields: Values = field(default_factory=dict)

    def to_bytes(self) -> bytes:
        fields = {f"fields/{name}": value for name, value in self.fields.items()}
        return to_bytes({"answer": self.answer.model_dump()} | fields)

    @classmethod
    def from_bytes(cls, raw: bytes) -> "Reply":
        """Reads a reply. Raises ValueError for bytes that are not one."""
        try:
            values = from_bytes(raw, "cpu")
            return cls(ReplyStatus(**values["answer"]), under("fields/", values))
        except Exception as error:
            raise ValueError("its reply could not be read") from error


def payload_digest(payload: Values) -> str:
    return digest(*pack(payload))


def is_finite(value: object) -> bool:
    if isinstance(value, Weights):  # a buffer may be an attention mask of -inf
        has_nan = any(buffer.isnan().any() for buffer in value.buffers.values())
        return not has_nan and all(map(is_finite, value.params.values()))
    return not isinstance(value, Tensor) or bool(value.isfinite().all())


def as_tensor(raw: bytes) -> Tensor:
    """A message's bytes as a tensor, to keep inside a safetensors file."""
    return torch.frombuffer(bytearray(raw), dtype=torch.uint8)


def as_bytes(tensor: Tensor) -> bytes:
    return tensor.cpu().numpy().tobytes()
