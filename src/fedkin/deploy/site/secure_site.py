"""A real site's part in secure sums: its keys, the requests that it refuses, and its masks."""

import hashlib
import hmac
import logging
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import cached_property

from pydantic import TypeAdapter

from fedkin.config import Config
from fedkin.config.schema import EVERY_SITE, MAP
from fedkin.core.calls import ENDING, HANDSHAKE, LEAST_IN_A_SUM, SCORING, Call
from fedkin.core.state import Values, digest, laid_out
from fedkin.core.text import some
from fedkin.deploy.protocol import certificates, masked_replies, peers
from fedkin.deploy.protocol.job_config import SiteConfig
from fedkin.deploy.protocol.messages import NeedsOperator, Reply, Request, payload_digest
from fedkin.deploy.site.pinning import offer_of
from fedkin.deploy.site.state_store import SiteStateStore
from fedkin.errors import Damaged, Refusal
from fedkin.privacy import masks
from fedkin.privacy.encoding import encode
from fedkin.runs.folds import ending_message, stage_name
from fedkin.store import files

OFFER_KEY = "offer_key"
SIGN_GROUPS = "sign_groups_"
PEERS = "peers"
SEAL_TAG_KEY, TAG_KEY = "seal_tag_key", "tag_key"
NOT_INSISTING = "the line `secure = false` under [policy] in site.toml"
log = logging.getLogger("fedkin")


def groups_name(stage: str, groups: list[list[str]]) -> str:
    """Names the exchange in which the sites sign these groups, and the message with the result."""
    return SIGN_GROUPS + digest({}, [stage, _in_order(groups)])[:32]


class SecureSite:
    """This is what one site holds to in one run, whatever the server asks.

    Args:
        offer: The digest of the server's offer, which must be the same at all sites.
    """

    def __init__(
        self,
        name: str,
        config: Config,
        own: SiteConfig,
        store: SiteStateStore,
        offer: str,
        warn: Callable[[str], None],
    ) -> None:
        self._name = name
        self._own = own
        self.pinned = own.peers
        self._store = store
        self._warn = warn
        self._is_required = config.secure is True or config.policy[EVERY_SITE].secure
        self._insists = own.policy.secure is not False
        self._run = [store.folder.name, offer]
        self._setup_digests: dict[str, str] = {}

    @property
    def is_on(self) -> bool:
        """Whether the run has secure sums. The server cannot take that back."""
        return PEERS in self._store

    def offer_key(self) -> Values:
        """Returns the site's key for this run's masks, signed by its identity."""
        key = masks.public_key(self._key).hex()
        identity = certificates.as_text(self._identity.public_key())
        signature = peers.sign(self._identity, ["key", *self._run, self._name, key])
        return {"identity": identity, "key": key, "signature": signature}

    def seal_tag_key(self) -> Values:
        """Returns the key of the run's tags, sealed for each peer, if this site is the first."""
        peers = self.roster.keys() - {self._name} if self._name == min(self.roster) else ()
        return {"sealed": {peer: self._masks.sealed(self.tag_key, peer).hex() for peer in peers}}

    @cached_property
    def tag_key(self) -> bytes:
        """What all sites, but not the server, make the tags of classes and records with."""
        if (first := min(self.roster)) == self._name:
            return hmac.digest(self._key, b"tags", "sha256")
        sealed = str(self._store[TAG_KEY]["sealed"])
        if not re.fullmatch("[0-9a-f]{64}", sealed):
            raise Refusal("it could not read the key of the run's tags")
        return self._masks.sealed(bytes.fromhex(sealed), first)

    def sign_groups(self, stage: str, groups: list[list[str]], can_train: bool) -> Values:
        """Agrees that a stage's sums are over these groups. Every site must, before any is.

        So the server cannot leave out a site that has data, or show the sites different contexts.
        """
        members = [site for group in groups for site in group]
        if len(set(members)) < len(members) or not set(members) <= self.roster.keys():
            raise Refusal("the groups of a sum must be distinct sites of the run")
        if any(0 < len(group) < LEAST_IN_A_SUM for group in groups):
            raise Refusal(f"a sum needs at least {LEAST_IN_A_SUM} sites")
        if can_train != (self._name in members):
            raise Refusal("a sum must be over all the sites that can train, and no others")
        if len(_in_order(groups)) > 1 and not self._keeps(
            f"{stage} contexts", groups_name(stage, groups)
        ):
            raise Refusal(
                "its contexts are fixed, since other ones would show a site by subtraction"
            )
        return {"signature": peers.sign(self._identity, self._about_groups(stage, groups))}

    def admit(
        self, request: Request, call: Call, protections: Mapping[str, str], size: int = 1
    ) -> None:
        """Refuses a new request whose reply could show the server this site's own values."""
        bare = [name for name, way in protections.items() if way not in ("public", "noise")]
        if bare and self._insists and not self.is_on:
            raise Refusal(
                f"its '{bare[0]}' has no noise, and so may leave only in a run with secure sums. "
                "Those need three sites or more, and all of them in every exchange. Its operator "
                f"can allow it all the same with {NOT_INSISTING}, which shows the server what "
                "this site alone sends"
            )
        if self.is_on and call.releases and self._name not in self.roster:
            raise Refusal("it is not among the run's sites")
        if call.terms is None:
            if call.hidden_fields and (self.is_on or self._is_required):
                raise Refusal(f"its '{call.hidden_fields[0]}' may leave only in a secure sum")
        else:
            self._check_terms(request, call, size)
        earlier = self._kept.get(_exchange(request)) if call.terms or call.releases else None
        # The same sum, computed again, might differ in a bit, and would have the same masks.
        if earlier and (call.terms or earlier != call.digest):
            raise Refusal("it has answered this exchange already, and answers each one once")

    def note_answered(self, request: Request, digest: str) -> None:
        """Remembers an exchange for good, once its reply is stored and before it leaves."""
        if self.is_on and (request.terms or request.header.stage not in (HANDSHAKE, ENDING)):
            self._keeps(_exchange(request), digest)

    def masked(self, call: Call, reply: Reply) -> Reply:
        """Returns what leaves in place of a reply that has passed the gate."""
        if call.terms is None or reply.answer.outcome != "replied":
            return reply
        stack = {n: [v] if call.releases[n].shape is None else v for n, v in reply.fields.items()}
        encoded = masked_replies.with_check(encode(call, [self._name], stack))
        types = masked_replies.types_of(reply.fields)
        layout = [[name, list(digits.shape)] for name, digits in encoded.items()]
        # A request's digest covers its place, terms and payloads, and the request before it.
        bound = [*self._run, self.roster, self._setup_of(call.stage), call.digest, layout, types]
        binding = digest({}, bound).encode()
        self._masks.add_to(encoded.values(), call.terms.group_of(self._name), binding)
        return Reply(reply.answer, masked_replies.packed(call, encoded, types))

    def _check_terms(self, request: Request, call: Call, size: int) -> None:
        terms = call.terms
        assert terms
        if self._name not in terms.sites or len(terms.payloads) != len(terms.groups):
            raise Refusal("it is no member of this sum")
        if terms.sizes[self._name] != size:
            raise Refusal("the sum would weigh it by another size than its own")
        own = terms.groups.index(terms.group_of(self._name))
        if terms.payloads[own] != payload_digest(request.payload):
            raise Refusal("it was sent something other than the other sites of its sum")
        if _in_order(terms.groups) == [sorted(self.roster)]:
            return
        name = groups_name(call.stage, terms.groups)
        statement = self._about_groups(call.stage, terms.groups)
        signatures = self._store[name]["by"] if name in self._store else {}
        for site, identity in self.roster.items():
            if not peers.has_signed(identity, signatures.get(site, ""), statement):
                raise Refusal(f"{site} has not agreed to a sum over only some of the sites")

    def _about_groups(self, stage: str, groups: list[list[str]]) -> list[object]:
        return ["groups", *self._run, self.roster, stage, _in_order(groups)]

    def _setup_of(self, stage: str) -> list[str]:
        """Returns digests of the setup messages behind a stage's replies, which all sites share."""
        parts: dict[str, tuple[str, ...]] = {
            "agreement": (),
            "encoder": (),
            "pretrained": ("handout",),
        }
        tuning = (name for name in map(ending_message, ("finetune", MAP)) if name in self._store)
        parts |= dict.fromkeys(tuning, ("handout",))
        parts |= {name: () for name in ("crowds", "common") if name in self._store}
        stages = [stage]
        if stage == SCORING:
            stages = ["personalize", *map(stage_name, range(self._store[SCORING]["folds"]))]
            parts |= {SCORING: (), "calibrated": ()} | {
                ending_message(s): ("given",) for s in stages
            }
            for each in stages:
                self._require_a_common_model(each)
        for each in stages:
            parts |= {each: ("first", "train_encoder"), f"{each}_scaling": ()}
        for name, keys in parts.items():
            if name in self._store and name not in self._setup_digests:
                shared = {k: v for k, v in self._store[name].items() if not keys or k in keys}
                self._setup_digests[name] = digest(*laid_out(shared))
        return [f"{name} {self._setup_digests.get(name, '')}" for name in parts]

    def _require_a_common_model(self, stage: str) -> None:
        """Refuses a final model that is not that of the site's whole context.

        Otherwise the scores could be made to differ at this site alone, and so show its own. The
        message lists each site's model, and masks cancel only if all were sent the same list.
        """
        message = self._store[ending_message(stage)]
        given = message.get("given", {})
        models, idle = given.get("models", {}), set(given.get("idle", ()))
        is_listed = models.keys() == self.roster.keys()
        if not is_listed or models[self._name] != payload_digest({"model": message["handout"]}):
            raise Refusal("its final model is not the one that its peers were told of")
        having = defaultdict(list)
        for site in models.keys() - idle:
            having[models[site]].append(site)
        are_contexts = groups_name(stage, list(having.values())) == self._kept.get(
            f"{stage} contexts"
        )
        idle_models = {models.get(site) for site in idle}
        if len(set(models.values())) > 1 and not (are_contexts and len(idle_models) <= 1):
            raise Refusal("the sites were sent different final models")

    @cached_property
    def _peers(self) -> dict[str, peers.SignedKey]:
        """Every site's key, once the signatures and any pinned list have been checked."""
        if not self.is_on:
            raise Refusal("the server has not sent the keys of its peers")
        try:
            sent = self._store[PEERS]["keys"]
            keys = TypeAdapter(dict[str, peers.SignedKey]).validate_python(sent)
        except (KeyError, ValueError) as error:
            raise Refusal("it could not read the keys of its peers") from error
        own, offered = keys.get(self._name), self.offer_key()
        if own and own.model_dump() != offered:
            raise Refusal("the list of its peers has another key under its name")
        if len({each.identity for each in keys.values()}) < max(len(keys), LEAST_IN_A_SUM):
            raise Refusal(f"secure sums need {LEAST_IN_A_SUM} sites, each with its own identity")
        for site, each in keys.items():
            statement = ["key", *self._run, site, each.key]
            if not peers.has_signed(each.identity, each.signature, statement):
                raise Refusal(f"{site} has not signed its key for this run and these settings")
        self._compare_with_pinned({site: each.identity for site, each in keys.items()})
        return keys

    def _compare_with_pinned(self, roster: peers.Roster) -> None:
        pinned = self.pinned
        if pinned is None and self._insists:
            raise self._offering(
                roster,
                "it has pinned no list of its peers, and a server that invented peers could unmask "
                "it. Its operator pins one with `fedkin site pin`, or takes that risk with "
                f"{NOT_INSISTING}",
            )
        if pinned is None:
            self._warn(
                f"This site has pinned no list of its peers, so it takes the server's: "
                f"{some(sorted(roster), 20)} (fingerprint {peers.fingerprint(roster)}). A server "
                "that invents peers could unmask it. Compare the fingerprint with the other "
                "sites, and see `fedkin site pin`."
            )
        elif differing := sorted(s for s in {*pinned, *roster} if pinned.get(s) != roster.get(s)):
            reason = f"the run's sites differ from the list it pinned, at {some(differing)}"
            raise self._offering(roster, reason)
        else:
            log.info("Secure sums, with the pinned peers: %s.", peers.fingerprint(roster))

    def _offering(self, roster: peers.Roster, reason: str) -> NeedsOperator:
        """Keeps a run's list for the operator, who may pin it once the other sites confirm it."""
        peers.write_roster(self._store.folder.parent / peers.OFFERED, roster)
        offer = offer_of(roster, self.pinned, self._own.folder)
        return NeedsOperator("peers", reason, f"This site has not pinned the run's sites.\n{offer}")

    @cached_property
    def roster(self) -> peers.Roster:
        return {site: each.identity for site, each in self._peers.items()}

    @cached_property
    def _masks(self) -> masks.Masks:
        keys = {site: bytes.fromhex(each.key) for site, each in self._peers.items()}
        return masks.Masks(self._name, self._key, keys)

    @cached_property
    def _identity(self) -> certificates.PrivateKey:
        path = self._own.folder / "site.key"
        return certificates.read_private_key(path) if path.exists() else certificates.new_key(path)

    @cached_property
    def _key(self) -> bytes:
        path = self._store.folder / "masks.key"
        if not path.exists():
            files.replace_privately(path, masks.new_key())
        key = path.read_bytes()
        if not self._keeps("masks.key", hashlib.sha256(b"checksum" + key).hexdigest()):
            raise Damaged(path)
        return key

    @cached_property
    def _kept(self) -> dict[str, str]:
        """What the site has answered and agreed to. Unlike its state, this never rolls back."""
        path = self._store.folder / "answered.json"
        return files.read_json(path)["answered"] if path.exists() else {}

    def _keeps(self, name: str, value: str) -> bool:
        """Stores the first value under a name, and tells whether this is the one."""
        if name not in self._kept:
            content = files.json_bytes({"answered": self._kept | {name: value}})
            files.replace_file(self._store.folder / "answered.json", content)
            self._kept[name] = value
        return self._kept[name] == value


def _exchange(request: Request) -> str:
    """Names what may be answered once: a sum, or a stage's use of a function with open fields."""
    header = request.header
    if request.terms:
        return f"{header.stage} {header.round} {header.function} {header.number}"
    return f"{header.stage} {header.function}"


def _in_order(groups: list[list[str]]) -> list[list[str]]:
    return sorted(sorted(group) for group in groups if group)
