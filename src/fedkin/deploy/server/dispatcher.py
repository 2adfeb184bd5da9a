"""Asking real sites: a deadline, a quorum, and a journal of the replies that were used.

The server's part follows from its checkpoint and the replies alone. So a restarted server takes
the replies of an unfinished round from the journal, and sends again only the request that was open.
"""

import logging
import shutil
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from fedkin.core.calls import CHECKING, DRAFTING, ENDING, HANDSHAKE, NAMING, SCORING, SumTerms
from fedkin.core.state import Values
from fedkin.core.text import printable
from fedkin.deploy.protocol.messages import (
    NOTICE,
    Awaited,
    Header,
    Reply,
    Request,
    as_bytes,
    as_tensor,
)
from fedkin.errors import InputError, RunError
from fedkin.store import files
from fedkin.store.values import read_values, write_values

PATIENCE_BEFORE_A_NOTE = 20  # seconds
PATIENCE_FOR_A_NOTICE, LARGEST_RECEIPT = 5, 1 << 16
LOWER_QUORUM = ", also with a lower --quorum."
WITHOUT_A_SITE = (
    "If one is gone for good, `fedkin server revoke` it or take it out of --sites. Have the others "
    "pin the new list of peers, and start a new run, with another --out at the server and at each "
    "site that does not keep serving."
)
LONGEST_PAUSE = 5  # seconds, before a site that waits for its operator is asked again
AWAITING: dict[Awaited, str] = {
    "approval": "waits for its operator to approve the run",
    "peers": "waits for its operator to pin this run's list of sites",
}
log = logging.getLogger("fedkin")


@dataclass(frozen=True)
class Broadcast:
    """One call as the dispatcher sends it, with the check that each reply must pass."""

    stage: str
    round: int
    function: str
    payload: Callable[[str], Values]
    """Gives one site's payload."""
    check: Callable[[str, Reply], None]
    """Raises RunError or ValueError for a reply that must not be used."""
    largest_reply: int
    terms: SumTerms | None = None


@dataclass
class PendingBroadcast:
    """A broadcast that some sites have yet to answer."""

    question: Broadcast
    waiting: set[str]
    sent: dict[str, str] = field(default_factory=dict)
    """The digest of each site's request."""
    replies: dict[str, Reply] = field(default_factory=dict)
    faults: dict[str, Exception] = field(default_factory=dict)
    awaits: dict[str, Awaited] = field(default_factory=dict)
    """What each site that has put the request off last said it needs of its operator."""
    put_off: dict[str, float] = field(default_factory=dict)
    """When each of those said so, until it is asked again."""
    asked: dict[str, float] = field(default_factory=dict)
    """When each site was last sent the request."""

    def take(self, site: str, raw: bytes | None, now: float) -> None:
        """Takes one site's reply. A late one to an earlier request is dropped."""
        if site not in self.waiting or site not in self.sent:
            return
        limit = self.question.largest_reply
        try:
            reply = None if raw is None else Reply.from_bytes(raw)
            if reply and reply.answer.request not in (self.sent[site], None):
                return
            if reply is None or len(raw or b"") > limit:
                raise ValueError(f"its reply is larger than the {limit:,} bytes that it may be")
            if awaits := reply.answer.awaits:
                if self.awaits.get(site) != awaits:
                    log.info("%s %s. The run then goes on.", printable(site), AWAITING[awaits])
                self.awaits[site], self.put_off[site] = awaits, now
                return
            self._check(site, reply)
            self.replies[site] = reply
        except (RunError, ValueError) as error:
            self.faults[site] = error
        self.waiting.remove(site)

    def _check(self, site: str, reply: Reply) -> None:
        answer = reply.answer
        if answer.outcome == "refused":
            raise InputError(f"it refused, because {answer.reason}")
        if answer.outcome == "failed" or answer.request is None:
            raise RunError(answer.reason)
        if answer.outcome == "replied":
            self.question.check(site, reply)


class Transport(Protocol):
    """Carries bytes to sites, whose names it has verified, and back."""

    def send(self, site: str, request: bytes, largest_reply: int) -> None:
        """Replaces any earlier request to that site, and is repeated if the site restarts."""

    def receive(self) -> list[tuple[str, bytes | None]]:
        """What has come, after a short wait. None stands for a reply that was far too large."""

    def was_idle(self, site: str, since: float) -> bool:
        """Whether the site has asked for work since then, and so is back."""

    def is_registered(self, site: str) -> bool: ...

    def now(self) -> float: ...


class Dispatcher:
    """Sends each broadcast to the sites, and collects the replies that come in time.

    Args:
        deadline: The seconds that an exchange waits.
        quorum: How many of the ``members`` must stay in reach.
    """

    def __init__(
        self,
        post: Transport,
        journal: Path,
        run: str,
        members: list[str],
        deadline: float,
        quorum: int,
    ) -> None:
        self.post, self.journal, self.run = post, journal, run
        self.members, self.deadline, self.quorum = members, deadline, quorum
        self.setup: dict[str, Callable[[str], Values]] = {}
        """Each setup message, as a function of the site that gets it."""
        self.accepted: dict[str, dict[str, str]] = defaultdict(dict)
        """By stage and site: the last request whose reply was used."""
        self.missed: Counter[str] = Counter()
        self.dismissed: list[str] = []
        self.position: Values = {}
        self.has_begun = False
        """Whether a round of training has been asked for."""
        self.needs_everyone = False
        """Whether the run has secure sums, and so can never go on without a site."""
        self._told: dict[str, set[str]] = defaultdict(set)
        self._away: dict[str, float] = {}
        """When each absent site was last missed. No exchange waits for one, unless it must."""
        self._overdue: set[str] = set()
        """The sites whose operators have let a deadline pass. No exchange waits for them again."""
        self._numbers: Counter[tuple[str, int, str]] = Counter()

    def ask(self, question: Broadcast, sites: Sequence[str]) -> dict[str, Reply]:
        """The replies of those sites that gave one in time."""
        place = question.stage, question.round, question.function
        self._numbers[place] += 1
        self.has_begun |= question.round > 0 and question.stage != CHECKING
        number = self._numbers[place]
        path = self.journal / "{}-{:06}-{}-{}.safetensors".format(*place, number)
        entry = read_values(path) if path.exists() else None
        replies = self._replayed(question, entry) if entry else {}
        # The scores and the ending are also for a site that was away, when the server runs again.
        is_ending = question.stage == "ending" or question.function == "score_sums"
        if entry and not is_ending:
            self.restore(entry)
            return replies

        asked = [site for site in sites if site not in replies]
        quorum = 0 if is_ending and (entry or question.function == "join") else self.quorum
        fresh = self._collect(question, number, asked, quorum)
        self.missed.update(site for site in asked if site not in fresh and not is_ending)
        for site, reply in fresh.items():
            self.accepted[question.stage][site] = reply.answer.request or ""
        self._record(path, question, replies := replies | fresh)
        return replies

    def notify(self, sites: Sequence[str], text: str, is_final: bool = False) -> None:
        """Has the sites log a sentence. It waits only briefly, and the journal has no part."""
        header = Header(
            run=self.run, stage="handshake", round=0, function=NOTICE, number=0, accepted=None
        )
        request = Request(header, {"text": text[:2000], "is_final": is_final}).to_bytes()
        waiting, started = set(sites), self.post.now()
        for site in sites:
            self.post.send(site, request, LARGEST_RECEIPT)
        while waiting and self.post.now() < started + PATIENCE_FOR_A_NOTICE:
            waiting -= {site for site, _ in self.post.receive()}

    def dismiss(self, site: str, reason: str) -> None:
        """Leaves a site out of the run, and tells it why."""
        self.members = [member for member in self.members if member != site]
        self.dismissed.append(site)
        self.notify([site], reason, is_final=True)

    def snapshot(self) -> Values:
        return {"accepted": dict(self.accepted), "missed": dict(self.missed)}

    def restore(self, snapshot: Values) -> None:
        self.accepted = defaultdict(dict, snapshot["accepted"])
        self.missed = Counter(snapshot["missed"])

    def forget_rounds(self, stage: str, before: int) -> None:
        for path in self.journal.glob(f"{stage}-*"):
            if 0 < int(path.name.split("-")[1]) < before:
                path.unlink()

    def forget_all(self) -> None:
        """Deletes the journal. Records can be read from it, so it must not outlast the run."""
        with files.writing(self.journal), suppress(FileNotFoundError):
            shutil.rmtree(self.journal.parent)

    def _collect(
        self, question: Broadcast, number: int, sites: list[str], quorum: int
    ) -> dict[str, Reply]:
        post, started, has_noted, pause = self.post, self.post.now(), False, 0.0
        exchange = PendingBroadcast(question, waiting=set(sites))
        while waiting := exchange.waiting:
            self._take_attendance(exchange)
            again = {s for s, at in exchange.put_off.items() if post.now() > at + pause}
            for site in sorted(waiting - (exchange.sent.keys() - again) - self._away.keys()):
                if exchange.put_off.pop(site, None) is not None and "job" in self.setup:
                    self._told[site] = set(self.setup)  # it has kept them, and some are large
                exchange.sent[site] = self._send(question, number, site)
                exchange.asked[site] = post.now()
            pause = min((post.now() - started) / 10, LONGEST_PAUSE)
            absent = self._away.keys() | (self._overdue & exchange.put_off.keys())
            is_enough = waiting <= absent and self._in_reach(exchange) >= quorum
            is_late = post.now() > started + self.deadline
            is_late &= not self._needs_an_operator(exchange, quorum)
            if is_enough or is_late or self._is_hopeless(exchange, quorum):
                break
            for site, raw in post.receive():
                exchange.take(site, raw, post.now())
            silent = sorted(waiting - exchange.awaits.keys())
            if silent and not has_noted and post.now() > started + PATIENCE_BEFORE_A_NOTE:
                log.info("Waiting for %s.", ", ".join(silent))
                has_noted = True
        for site in exchange.replies:
            self._told[site] = set(self.setup)
        self._settle(exchange, quorum)
        return exchange.replies

    def _take_attendance(self, exchange: PendingBroadcast) -> None:
        post, question = self.post, exchange.question
        self._away = {s: since for s, since in self._away.items() if not post.was_idle(s, since)}
        for site in [site for site in exchange.waiting if not post.is_registered(site)]:
            exchange.waiting.remove(site)
            self._away.setdefault(site, post.now())
        work, now = _work_of(question), post.now()
        # A site that has not put the request off again at once is at work on it.
        waiting = {
            site: AWAITING[exchange.awaits[site]]
            if site in exchange.put_off
            or (site in exchange.awaits and now < exchange.asked[site] + LONGEST_PAUSE)
            else work
            for site in sorted(exchange.waiting)
        }
        self.position = {"stage": question.stage, "round": question.round, "waiting": waiting}

    def _needs_an_operator(self, exchange: PendingBroadcast, quorum: int) -> bool:
        """Whether the quorum hangs on sites that wait for people, who take longer than a deadline.

        Such a site has the whole deadline again each time that it is asked.
        """
        alive = [
            site
            for site in exchange.waiting & exchange.awaits.keys()
            if site in exchange.put_off or self.post.now() <= exchange.asked[site] + self.deadline
        ]
        return self._in_reach(exchange) < quorum <= self._in_reach(exchange) + len(alive)

    def _send(self, question: Broadcast, number: int, site: str) -> str:
        accepted = {} if question.stage == "ending" else self.accepted[question.stage]
        header = Header(
            run=self.run,
            stage=question.stage,
            round=question.round,
            function=question.function,
            number=number,
            accepted=accepted.get(site),
        )
        news = {n: own(site) for n, own in self.setup.items() if n not in self._told[site]}
        request = Request(header, question.payload(site), news, question.terms)
        self.post.send(site, request.to_bytes(), question.largest_reply)
        return request.digest()

    def _in_reach(self, exchange: PendingBroadcast) -> int:
        return len({*self.members} - exchange.waiting - exchange.faults.keys() - self._away.keys())

    def _is_hopeless(self, exchange: PendingBroadcast, quorum: int) -> bool:
        return len({*self.members} - exchange.faults.keys()) < quorum

    def _settle(self, exchange: PendingBroadcast, quorum: int) -> None:
        """Names the sites that an exchange goes on without, or stops the run."""
        question, faults = exchange.question, exchange.faults
        reasons = {site: str(error).rstrip(".") for site, error in faults.items()}
        is_hopeless, earlier = self._is_hopeless(exchange, quorum), set(self._away)
        for site in () if is_hopeless else sorted(exchange.waiting - earlier):
            reasons[site] = f"no reply within {self.deadline:g} seconds"
            if site in exchange.awaits:
                reasons[site] += f". It last said that it {AWAITING[exchange.awaits[site]]}"
                self._overdue.add(site)
            self._away[site] = self.post.now()
        where = question.stage + (f", round {question.round}" if question.round else "")
        if self._in_reach(exchange) >= quorum:
            for site, reason in reasons.items():
                log.warning("In %s, going on without %s.", where, printable(f"{site}: {reason}"))
            return
        reasons |= dict.fromkeys(sorted(earlier), "away, or revoked")
        is_refused = any(isinstance(error, InputError) for error in faults.values())
        raise (InputError if is_refused else RunError)(
            f"In {where}, the quorum of {quorum} sites was not met.\n"
            + "".join(f"  {printable(f'{site}: {reason}')}.\n" for site, reason in reasons.items())
            + "The same command "
            + ("tries again" if question.stage == DRAFTING else "resumes the run")
            + (
                f". Secure sums need every site. {WITHOUT_A_SITE}"
                if self.needs_everyone
                else LOWER_QUORUM
            )
        )

    def _replayed(self, question: Broadcast, entry: Values) -> dict[str, Reply]:
        stored = (entry[f"reply/{at}"] for at in range(len(entry["sites"])))
        replies = dict(
            zip(entry["sites"], map(Reply.from_bytes, map(as_bytes, stored)), strict=True)
        )
        for site, reply in replies.items():
            if reply.answer.outcome == "replied":
                question.check(site, reply)
        return replies

    def _record(self, path: Path, question: Broadcast, replies: dict[str, Reply]) -> None:
        stored = {f"reply/{at}": as_tensor(r.to_bytes()) for at, r in enumerate(replies.values())}
        with files.writing(self.journal):
            self.journal.mkdir(parents=True, exist_ok=True)
            write_values(path, {"sites": list(replies)} | self.snapshot() | stored)
            # The older of the two checkpoints needs the round before this one.
            self.forget_rounds(question.stage, before=question.round - 1)


def _work_of(question: Broadcast) -> str:
    """What a site does to answer. It follows from the request, so the site need tell nothing."""
    outside_rounds = {
        DRAFTING: "is describing its data",
        HANDSHAKE: "is reading its data",
        CHECKING: "is comparing itself with the others",
        SCORING: "is scoring",
        ENDING: "is writing its model and report",
    }
    if question.stage in outside_rounds:
        return outside_rounds[question.stage]
    is_first = question.stage == NAMING or not question.round
    return "is preparing or embedding its examples" if is_first else "is training"
