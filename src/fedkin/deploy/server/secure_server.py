"""The server's part in setting up secure sums. It only passes keys and signatures on."""

from collections.abc import Mapping
from pathlib import Path

from pydantic import TypeAdapter

from fedkin.config import Config
from fedkin.core.calls import HANDSHAKE
from fedkin.core.settings import Settings
from fedkin.core.state import Values
from fedkin.deploy.protocol import peers
from fedkin.deploy.protocol.messages import Reply
from fedkin.deploy.server.dispatcher import WITHOUT_A_SITE, Broadcast, Dispatcher
from fedkin.deploy.site.secure_site import OFFER_KEY, PEERS, SEAL_TAG_KEY, TAG_KEY, groups_name
from fedkin.errors import InputError
from fedkin.runs import secure_sums
from fedkin.store import files
from fedkin.tasks import TASKS

LARGEST_REPLY = 1 << 16  # bytes
DECISION = "secure.json"


class Signed(Settings):
    signature: peers.Signature


class Sealed(Settings):
    sealed: dict[str, str]


def refuse_a_lower_quorum(journal: Path, quorum: int, sites: int) -> None:
    """A sum without a site, beside one with it, would give that site's values away."""
    path = journal / DECISION
    if quorum < sites and path.exists() and files.read_json(path)["obstacle"] is None:
        raise InputError(
            "This run has secure sums, so it cannot go on without a site. Wait for the site and "
            f"leave out --quorum. {WITHOUT_A_SITE}"
        )


def set_up(dispatcher: Dispatcher, config: Config, replies: Mapping[str, Values]) -> str | None:
    """Has the sites exchange keys, or else returns why the run goes without secure sums.

    ``replies`` hold the sites' counts of examples.
    """
    path = dispatcher.journal / DECISION
    if not path.exists():
        counts = [reply["counts"] for reply in replies.values()]
        sizes, labeled = ([own[part] for own in counts] for part in ("train", "labeled"))
        assert config.data
        labeled = TASKS[config.data.task].learning(sizes, labeled)
        reason = secure_sums.why_not_secure(config, sizes, labeled)
        if dispatcher.quorum < len(dispatcher.members):
            reason = "they need every site in every exchange, and --quorum is lower"
        secure_sums.refuse_if_required(config, reason)
        files.replace_file(path, files.json_bytes({"obstacle": reason}))
    if why_not_secure := files.read_json(path)["obstacle"]:
        return str(why_not_secure)
    dispatcher.needs_everyone = True
    keys = _from_every_site(dispatcher, OFFER_KEY, {}, peers.SignedKey)
    dispatcher.setup[PEERS] = lambda site: {"keys": keys}
    return None


def pass_on_the_tag_key(dispatcher: Dispatcher) -> None:
    """Gives the sites a key that the server cannot read: the first seals it for each other one."""
    sealed = _from_every_site(dispatcher, SEAL_TAG_KEY, {}, Sealed)[min(dispatcher.members)]
    dispatcher.setup[TAG_KEY] = lambda site: {"sealed": sealed["sealed"].get(site, "")}


def have_groups_signed(dispatcher: Dispatcher, stage: str, groups: list[list[str]]) -> None:
    """Gets every site's consent to sums over fewer than all, once for each stage and groups."""
    name = groups_name(stage, groups)
    if name in dispatcher.setup or max(map(len, groups)) == len(dispatcher.members):
        return
    place = dispatcher.snapshot()  # an exchange from the journal would take the run back to it
    signed = _from_every_site(dispatcher, name, {"stage": stage, "groups": groups}, Signed)
    dispatcher.restore(place)
    signatures = {site: own["signature"] for site, own in signed.items()}
    dispatcher.setup[name] = lambda site: {"by": signatures}


def _from_every_site(
    dispatcher: Dispatcher, function: str, payload: Values, form: type[Settings]
) -> dict[str, Values]:
    def check(site: str, reply: Reply) -> None:
        try:
            TypeAdapter(form).validate_python(reply.fields)
        except ValueError as error:
            raise ValueError("its key or signature is misshapen") from error

    question = Broadcast(HANDSHAKE, 0, function, lambda site: payload, check, LARGEST_REPLY)
    replies = dispatcher.ask(question, dispatcher.members)
    return {site: replies[site].fields for site in dispatcher.members}
