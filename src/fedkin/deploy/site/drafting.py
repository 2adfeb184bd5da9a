"""A real site's side of `server draft`: its outline for the server, and its mends for itself."""

import json
import logging
from collections.abc import Mapping
from pathlib import Path

from fedkin.config.checking import build
from fedkin.core.calls import DRAFTING, Call
from fedkin.core.ledger import Ledger
from fedkin.core.state import digest
from fedkin.core.text import printable
from fedkin.data.readers.options import ReadOptions
from fedkin.deploy.folders import site_command
from fedkin.deploy.protocol.job_config import SiteConfig
from fedkin.deploy.protocol.messages import NeedsOperator, Reply, ReplyStatus, Request
from fedkin.deploy.site import mends
from fedkin.deploy.site.approval import DIGITS, Approvals
from fedkin.errors import InputError, Refusal
from fedkin.planning.guessing import HERE
from fedkin.planning.outlines import Outline, headings, outline, review
from fedkin.planning.reviewing import reviewed
from fedkin.privacy.gate import Gate
from fedkin.privacy.statement import KINDS, described
from fedkin.site.runtime import JsonRuntime
from fedkin.store import files
from fedkin.store.ledgers import Ledgers

DRAFTS = "drafts"
"""In the site's folder: the ledger of all drafts, which `fedkin audit` reads."""
FUNCTIONS = {each.__name__: each for each in (outline, headings, review)}
FINGERPRINT = digest({}, [DRAFTING, *FUNCTIONS])[:DIGITS]
"""One approval serves for every draft, since no option changes what leaves."""
log = logging.getLogger("fedkin")


def answer(own: SiteConfig, request: Request, private: Path) -> Reply:
    """The reply to a request of a draft. It is in the site's ledger before it is returned."""
    if (function := FUNCTIONS.get(request.header.function)) is None:
        raise Refusal(f"it has no function '{request.header.function}'")
    if own.policy.approve and FINGERPRINT not in Approvals(private):
        raise NeedsOperator(
            "approval",
            "its operator has not approved drafts. Its log shows what one sends, and "
            f"`fedkin site approve {FINGERPRINT}` approves them",
            f"The server asks to draft a config.{_preview(own)}\nTo allow drafts:\n"
            f"  {site_command(own.folder, 'approve', FINGERPRINT)}",
        )
    status = ReplyStatus(request=request.digest())
    if function is review:
        _review(own, request.payload.get("data"))
        return Reply(status)

    call = Call(DRAFTING, 0, function, {}, status.request)  # whatever payload the server has sent
    for kind in sorted({each.kind for each in call.releases.values()} & set(own.policy.forbid)):
        cure = ". Declare them with --set data.schema=FILE" * (kind == "names")
        raise Refusal(f"its policy forbids sending {KINDS[kind]}{cure}")
    log.info("Reading the data, for the server's draft of a config.")
    ledger, site = Ledger(), Outline.of(own.data, own.reading, own.policy)
    runtime = JsonRuntime([HERE], [site], Gate({HERE: own.policy}, ledger, rule="crowd"))
    [(_, fields)] = runtime.answer(call, [0])
    with files.writing(folder := own.folder / DRAFTS):
        folder.mkdir(parents=True, exist_ok=True)
    Ledgers.create(folder, [HERE], is_new=False).append(ledger.entries())
    log.info("Sent for the server's draft, and entered in %s%s", folder, _shown(fields))
    return Reply(status, dict(fields))


def _review(own: SiteConfig, drafted: object) -> None:
    """The server learns nothing of how this went, since its settings could ask about any value."""
    if not isinstance(drafted, dict) or drafted.keys() & {"masks", "schema"}:
        raise Refusal("it cannot use the draft's settings")
    try:
        offered = build(ReadOptions, drafted, "data").model_dump(exclude_unset=True)
    except InputError as error:
        raise Refusal(f"it cannot use the settings: {error}".rstrip(".")) from error
    found, doubts = reviewed(
        own.data, own.reading, mends.with_own(offered, own.reading), own.policy
    )
    path = mends.write(own.folder, offered, found, doubts)
    for doubt in doubts:
        log.warning("%s", "\n".join(map(printable, doubt.splitlines())))
    if lines := mends.lines_of(found):
        log.warning(
            "Runs will read this site's data with these guesses. To keep or change one, put it "
            "under [data] in site.toml.%s",
            "".join(f"\n  {printable(line)}" for line in lines),
        )
    log.info("%s %s.", "That is also in" if lines or doubts else "Nothing needs mending: see", path)


def _preview(own: SiteConfig) -> str:
    """Whether the files can be read is no more the server's to know, before approval."""
    try:
        site = Outline.of(own.data, own.reading, own.policy)
    except Exception as error:
        return f" This site cannot answer yet: {error}"
    return f" This site would send at most{_shown({**outline(site), **headings(site)})}"


def _shown(fields: Mapping[str, object]) -> str:
    return ":" + "".join(
        f"\n  {described(name, 'statistic')}: {printable(json.dumps(value, ensure_ascii=False))}"
        for name, value in fields.items()
    )
