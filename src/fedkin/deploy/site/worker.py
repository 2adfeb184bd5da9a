"""A real site: bytes in, bytes out. The ledger and the state are on disk before a reply leaves."""

import gc
import inspect
import logging
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from fedkin.agreement.screening import Withheld
from fedkin.agreement.site import HANDSHAKE
from fedkin.config.schema import MAP, STAGES
from fedkin.core import Method, Weights
from fedkin.core.calls import CHECKING, DRAFTING, ENDING, NAMING, SCORING, Call
from fedkin.core.releases import SiteFunction
from fedkin.core.state import Values, pack, unpack
from fedkin.core.text import printable
from fedkin.core.threads import on_free_cores
from fedkin.deploy.protocol.job_config import SiteConfig
from fedkin.deploy.protocol.messages import (
    NOTICE,
    Header,
    NeedsOperator,
    Reply,
    ReplyStatus,
    Request,
)
from fedkin.deploy.site import drafting, real_site
from fedkin.deploy.site.approval import Approvals
from fedkin.deploy.site.progress import Progress
from fedkin.deploy.site.real_site import RealSite
from fedkin.deploy.site.run_folders import RunFolders
from fedkin.deploy.site.secure_site import OFFER_KEY, SEAL_TAG_KEY, SIGN_GROUPS
from fedkin.deploy.site.state_store import SiteStateStore
from fedkin.errors import InputError, NotFinite, OutOfRange, Refusal, RunError
from fedkin.models.trained import fitting
from fedkin.runs.finishing import write_result
from fedkin.runs.folds import fold_of
from fedkin.runs.result import Result
from fedkin.site import functions
from fedkin.site.checks.functions import CHECKS
from fedkin.site.naming import NAMING_FUNCTIONS
from fedkin.site.runtime import JsonRuntime, SiteRuntime
from fedkin.store.folder import stored_run

IN_EVERY_STAGE = {
    each.__name__: each
    for each in (functions.count, functions.measure, functions.measure_for_a_sum)
}
IN_SCORING = {each.__name__: each for each in (functions.temperature_losses, functions.score_sums)}
AT_THE_END = {each.__name__: each for each in (functions.finish, functions.finish_in_silence)}
log = logging.getLogger("fedkin")


class Wait(NamedTuple):
    """A request that waits for the operator, and all that the operator had given by then."""

    request: str
    own: SiteConfig
    approvals: set[Path]


class Worker:
    """Answers a server's requests at one real site.

    All that a run needs is on disk, so the worker lets go of one whenever it ends or stops. What
    comes next is then answered from the site's settings and data as they are by that time.

    Args:
        own: The site's settings, or what reads them afresh.
        out: The site's run folder, or what names one for each run.
        private: The folder that holds its state and secrets.
    """

    def __init__(
        self, own: SiteConfig | Callable[[], SiteConfig], out: Path | RunFolders, private: Path
    ) -> None:
        self._settings = own if callable(own) else lambda: own
        self._out = out
        self.private = private
        self._approvals = Approvals(private)
        self.is_done = False
        """Whether the site's one run has ended. A standing site is never done."""
        self.result: Result | None = None
        self.dismissal: str | None = None
        """Why the server left this site out, if it did."""
        self._site: RealSite | None = None
        self._progress = Progress()
        self._wait: tuple[Wait, bytes] | None = None

    @on_free_cores()
    def answer(self, raw: bytes) -> bytes:
        """The reply to a request. A failure's cause may name files, so it is told only here."""
        digest = None
        try:
            request = Request.from_bytes(raw)
            digest = request.digest()
            if request.header.function == NOTICE:
                return self._noted(request, digest)
            return self._reply_or_wait(request, digest)
        except (Refusal, Withheld) as refusal:
            log.warning("Refused the server, because %s.", printable(str(refusal).rstrip(".")))
            answer = ReplyStatus(request=digest, outcome="refused", reason=str(refusal)[:2000])
        except OutOfRange as error:
            log.warning("%s", error)
            reason = "a value is too large for a secure sum. Its own log says which"
            answer = ReplyStatus(request=digest, outcome="failed", reason=reason)
        except NotFinite as error:
            log.warning("%s", error)
            reason = "its training gave NaN or infinity. A lower lr usually cures this"
            answer = ReplyStatus(request=digest, outcome="failed", reason=reason)
        except (InputError, RunError) as error:
            log.warning("%s", error)
            reason = "its data or its disk does not allow this. Its own log says why"
            answer = ReplyStatus(
                request=digest,
                outcome="refused" if isinstance(error, InputError) else "failed",
                reason=reason,
            )
        except Exception:
            log.warning("A request failed.\n%s", traceback.format_exc())
            answer = ReplyStatus(
                request=digest, outcome="failed", reason="it failed. Its own log says why"
            )
        self._let_go()
        return Reply(answer).to_bytes()

    def _noted(self, request: Request, digest: str) -> bytes:
        text = f"The server says: {printable(str(request.payload['text'])[:2000])}"
        if request.payload["is_final"] and isinstance(self._out, Path):
            self.dismissal, self.is_done = text, True
        else:
            log.warning("%s", text)
        self._let_go()
        return Reply(ReplyStatus(request=digest)).to_bytes()

    def _reply_or_wait(self, request: Request, digest: str) -> bytes:
        """A standing site has the server ask again, until its operator has changed something."""
        if self._wait:
            if self._wait[0] == (now := Wait(digest, self._settings(), self._approvals.given())):
                return self._wait[1]
            if self._site and not self._site.goes_on_under(now.own):
                self._site = None
            self._wait = None
        approvals = self._approvals.given()  # first, so that none comes in between
        try:
            raw = self._reply(request, digest)
        except NeedsOperator as need:
            log.warning("%s", need.here)
            if not (own := self._site.own if self._site else self._settings()).is_standing:
                raise
            status = ReplyStatus(request=digest, outcome="refused", awaits=need.awaits)
            self._wait = Wait(digest, own, approvals), Reply(status).to_bytes()
            return self._wait[1]
        folder = self._site.folder.path if self._site and request.header.stage == ENDING else None
        if folder and (folder / "results.json").exists():
            self._finish(folder)
        return raw

    def _finish(self, folder: Path) -> None:
        if isinstance(self._out, Path):
            self.is_done = True
            return
        self._out.note_finished(folder)
        if self.result:
            log.info("\n%s\n\nThe run has ended. Its folder is %s.", self.result, folder)
        self.result = None
        self._let_go()

    def _let_go(self) -> None:
        has_held, self._site = self._site is not None, None
        if has_held and isinstance(self._out, RunFolders):
            gc.collect()  # a run's objects refer to each other, and an idle site would keep them

    def _reply(self, request: Request, digest: str) -> bytes:
        if request.header.stage == DRAFTING:
            self._let_go()  # what a draft mends is for the next run to read
            return drafting.answer(self._settings(), request, self.private).to_bytes()
        header, site = request.header, self._site_for(request)
        site.count_run()
        is_ending = header.stage == ENDING
        if not (is_ending and header.function == functions.join.__name__):
            site.require_consent()
        stored = site.store.reply(header.stage, digest)
        if stored and (not is_ending or (site.folder.path / "results.json").exists()):
            site.sums.note_answered(request, digest)
            return stored
        self._progress.begin(header.stage)
        if header.function in (OFFER_KEY, SEAL_TAG_KEY) or header.function.startswith(SIGN_GROUPS):
            return Reply(ReplyStatus(request=digest), _signed(site, request)).to_bytes()

        state: Values = {}
        if header.stage == SCORING:
            if header.function not in IN_SCORING:
                raise Refusal(f"it has no function '{header.function}'")
            call = Call(SCORING, 0, IN_SCORING[header.function], {}, digest, request.terms)
            reply = _admitted(site, site.scoring(), request, call)
        elif header.stage == CHECKING:
            if header.function not in CHECKS:
                raise Refusal(f"it has no function '{header.function}'")
            call = Call(
                CHECKING, 1, CHECKS[header.function], request.payload, digest, request.terms
            )
            reply = _admitted(site, site.checking(), request, call)
        elif header.stage == NAMING:
            if header.function not in NAMING_FUNCTIONS:
                raise Refusal(f"it has no function '{header.function}'")
            function = NAMING_FUNCTIONS[header.function]
            call = Call(NAMING, 0, function, request.payload, digest, request.terms)
            size = len(site.files.rows.labeled) if "portions" in request.payload else 1
            if request.terms and len(request.terms.groups) > 1:
                raise Refusal("classes are found in one sum of all sites")
            reply = _admitted(site, site.naming(), request, call, size)
        elif _trains(header.stage):
            runtime = site.training(header.stage, header.accepted)
            call = _training_call(runtime, request, digest)
            reply = _admitted(site, runtime, request, call, len(runtime.loader.data.train[0]))
            state = runtime.private.table
        else:
            function, subject = self._end(site, request) if is_ending else _describe(site, header)
            payload = {} if is_ending else request.payload
            call = Call(header.stage, 0, function, payload, digest, request.terms)
            reply = _admitted(site, site.describing(subject), request, call)
        raw = site.sums.masked(call, reply).to_bytes()
        site.recorder.record()
        site.store.commit(header.stage, digest, header.accepted, raw, state)
        site.sums.note_answered(request, digest)
        self._note_round(site, header, reply)
        if is_ending and self.result:
            site.settle_budget()
            site.store.keep_spending(site.folder.ledgers.protected(site.name))
            # After the last release is in the ledger, so that the report has it.
            if header.function != functions.join.__name__:  # a late site has written its own
                write_result(site.recorder, self.result, site.federation)
        return raw

    def _note_round(self, site: RealSite, header: Header, reply: Reply) -> None:
        loss = None
        if "loss" in reply.fields and reply.fields["loss"].numel() == 1:
            loss = float(reply.fields["loss"])
            line = {"stage": header.stage, "round": header.round, "loss": loss}
            site.folder.metrics.append(line, durably=False)
        if header.round and _trains(header.stage):
            rounds = site.run.runtime(header.stage).stage.rounds
            self._progress.answered(header.stage, header.round, rounds, loss)

    def _end(self, site: RealSite, request: Request) -> tuple[SiteFunction, object]:
        """Makes the site's result, and returns the function that answers with what it is given."""
        name = request.header.function
        if name == functions.join.__name__:
            if "agreement" in site.store and (site.folder.path / "results.json").exists():
                raise Refusal("it has finished this run, and keeps the model that it has")
            self.result = real_site.joined_result(site, request.payload)
            return functions.join, None
        site.end_pretraining()
        if name not in AT_THE_END:
            raise Refusal(f"it has no function '{name}'")
        if site.config.personalize:
            site.scoring()
        self.result = real_site.own_result(site)
        return AT_THE_END[name], site.run.shared_scores[0]

    def _site_for(self, request: Request) -> RealSite:
        """The site in the request's run, with any new setup messages stored."""
        store = SiteStateStore(self.private / request.header.run)
        if self._site is None or self._site.store.folder != store.folder:
            self._let_go()
            job = request.setup.get("job")
            if isinstance(self._out, RunFolders):
                out = self._out.of(store, job and job.get("name"))
            else:
                self._refuse_a_second_run(request.header.run, out := self._out)
            is_new, self.result = "job" not in store, None
            self._site, self._progress = RealSite(job, self._settings(), store, out), Progress()
            log.info("%s, in %s.", "A run begins" if is_new else "The run goes on", out)
        store.receive(request.setup)
        return self._site

    def _refuse_a_second_run(self, run: str, out: Path) -> None:
        """An operator who has started the site for one run has not agreed to a second."""
        if (earlier := stored_run(out)) in (None, run):
            return
        has_spent = any((self.private / str(earlier)).glob("privacy/**/release-*"))
        if has_spent or (out / "results.json").exists():
            raise Refusal(
                "its folder holds another run. Its operator can allow a new one with another "
                "--out, or all with --keep-serving"
            )


def _admitted(
    site: RealSite, runtime: SiteRuntime | JsonRuntime, request: Request, call: Call, size: int = 1
) -> Reply:
    """The reply to a call, after the gate. A site declines if its budget is spent."""
    protections = runtime.gate.protections(call)
    site.sums.admit(request, call, protections, size)
    if runtime.gate.protects(call):
        site.reserve_budget()
    if set(protections.values()) - {"public"}:
        site.use_up_approval()
    parts = list(runtime.answer(call, [0]))
    if not parts:
        return Reply(ReplyStatus(request=call.digest, outcome="declined"))
    status = ReplyStatus(request=call.digest, mechanisms=runtime.gate.spent(call, runtime.names[0]))
    return Reply(status, dict(parts[0][1]))


def _signed(site: RealSite, request: Request) -> Values:
    """The site's key, or its consent to some groups. Neither tells anything of its data."""
    if request.header.function == OFFER_KEY:
        return site.sums.offer_key()
    if request.header.function == SEAL_TAG_KEY:
        return site.sums.seal_tag_key()
    stage, groups = request.payload["stage"], request.payload["groups"]
    return site.sums.sign_groups(stage, groups, site.can_train(stage))


def _describe(site: RealSite, header: Header) -> tuple[SiteFunction, object]:
    """A function of the handshake, and what it is given."""
    if header.function not in HANDSHAKE:
        raise Refusal(f"it has no function '{header.function}'")
    return HANDSHAKE[header.function], site.files


def _training_call(runtime: SiteRuntime, request: Request, digest: str) -> Call:
    """The call that a request asks for. It refuses a payload of the wrong form."""
    header, payload = request.header, {}
    function = _function(runtime.stage.method, header.function)
    if not runtime.workloads[0][0] and function is not functions.count:
        raise Refusal("it has too few examples to train")
    assert runtime.gate.shapes
    for name, value in unpack(*pack(request.payload), runtime.device).items():
        if isinstance(value, Weights):
            fitting(value, runtime.gate.shapes.model)
        elif isinstance(value, Tensor):
            if value.shape[:1] != (1,):
                raise Refusal(f"the request's '{name[:80]}' is misshapen")
            value = value[0]  # the runtime adds the site axis again
        payload[name] = value
    return Call(header.stage, header.round, function, payload, digest, request.terms)


def _function(method: Method, name: str) -> SiteFunction:
    """A function that every stage has, or one that the run's method declares. No other runs."""
    if name in IN_EVERY_STAGE:
        return IN_EVERY_STAGE[name]
    if not hasattr(inspect.getattr_static(type(method), name, None), "declaration"):
        raise Refusal(f"the method has no site function '{name}'")
    return getattr(method, name)


def _trains(stage: str) -> bool:
    return stage in (*STAGES, MAP) or fold_of(stage) is not None
