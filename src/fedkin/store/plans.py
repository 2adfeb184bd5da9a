"""plan.json: what a run decided. A resumed run goes by that, whatever the defaults are by then."""

from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from fedkin.core.state import Values
from fedkin.store import files

PLAN = "plan.json"
FREE = (
    *("device", "engine", "compile", "checkpoint_seconds", "digest_models"),
    *("evaluate.", "report.", "policy."),
    *("data.source", "data.sites", "data.public", "data.masks", "model.weights"),
)
"""What a resumed run may change. Data and weights are known by their digests, not their paths."""
LEFT_OPEN = {"data.interpolation": "bilinear"}
"""An upgraded plan lacks this where it may have been stated, or left to the published weights."""


@dataclass(frozen=True)
class StoredPlan:
    """A run's settings, with every default filled in, and what it settled about its inputs."""

    settings: Values
    """By dotted name, with the digests of any model or run that it starts from."""
    stated: Values
    """Those that the user gave, as they were given."""
    id: str
    """What checkpoints, and the keys of real sites, know these settings by."""
    data: str
    """A digest of the sites' data; between real sites, the run's id."""
    code: str | None = None
    """A digest of the user's own code."""
    noise: str = ""
    """What the folders in `privacy.secrets` know the run by."""
    agreement: Values | None = None
    hold_out: Values = field(default_factory=dict)
    """The `folds` and `by_record` of sites that no [split] describes."""
    is_at_a_site: bool = False

    # Only an upgraded plan has other values for the rest.
    decoder: str | None = None
    screens_files: bool = True
    """False where the sites agreed on their columns without a policy."""
    counts_groups: bool = True
    """False where the sites named every class, marked every empty cell, counted rows in place of
    groups, and each told its own moments."""
    adapts_model: bool = True
    """False where a user's module has a linear head, and trains in training mode throughout."""
    is_final: bool = False
    """Whether the run has ended, with results that cannot be computed again."""
    warnings: list[str] = field(default_factory=list)
    has_earlier_state: bool = False
    """Whether checkpoints, a journal or a site's state still have to be upgraded."""

    def differences(self, new: "StoredPlan") -> list[str]:
        """Says why a run that would make the ``new`` plan is not this one."""
        found, own = [], LEFT_OPEN | self.settings
        for name in self.settings | new.settings:
            was, now = own.get(name), new.settings.get(name)
            is_asked = name in self.stated or name in new.stated or name.endswith(".method")
            if (
                is_asked
                and was not in (now, new.stated.get(name, now))
                and not name.startswith(FREE)
            ):
                was, now = ("not set" if each is None else each for each in (was, now))
                found.append(f"{name}: was {was}, now {now}")
        if self.data != new.data:
            found.append(f"the sites' data: its digest was {self.data[:12]}, now {new.data[:12]}")
        if self.code not in (None, new.code):
            found.append("your own method or model: its code or its layers have been changed")
        return found

    def continued_by(self, new: "StoredPlan") -> "StoredPlan":
        """Adds what the resumed run has decided since, and keeps what it is known by."""
        return replace(
            self,
            settings=new.settings,
            stated=new.stated,
            code=new.code,
            agreement=self.agreement or new.agreement,
            hold_out=new.hold_out or self.hold_out,
        )

    def write(self, folder: Path) -> None:
        files.replace_file(folder / PLAN, files.json_bytes(asdict(self)))
