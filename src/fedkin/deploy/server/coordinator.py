"""Starting or resuming a run with real sites: its folder, its name and its members."""

import secrets
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from fedkin.config import Config
from fedkin.core.calls import ENDING
from fedkin.core.state import Values
from fedkin.core.threads import on_free_cores
from fedkin.data.names import in_order, name_key
from fedkin.deploy.protocol import job_config
from fedkin.deploy.server import secure_server
from fedkin.deploy.server.dispatcher import Dispatcher, Transport
from fedkin.deploy.server.serving import join_late_sites, serve
from fedkin.errors import InputError, RunError
from fedkin.runs import privacy_budget, secure_sums
from fedkin.runs.code_digest import code_digest
from fedkin.runs.deciding import decided
from fedkin.runs.parent import Parent
from fedkin.runs.policies import policies_for
from fedkin.runs.privacy_plan import protection_for
from fedkin.runs.recorder import Recorder
from fedkin.runs.result import Result, read_result
from fedkin.server.checks import Disagreement
from fedkin.store import files
from fedkin.store.folder import claim, has_work, plan_to_resume
from fedkin.store.models import ENCODER, SHARED
from fedkin.store.plans import StoredPlan
from fedkin.store.reading import read_results

AFTER_A_STOP = (
    "With that setting this run goes on, and costs no more privacy. A corrected file needs a new "
    "run, with another --out at the server and at each site that does not keep serving. A site's "
    "account then counts both. Records that have been in a crowd total can be shared again only "
    "with privacy.epsilon."
)


@dataclass
class Coordinator:
    """Runs or resumes ``config`` in ``out``. Sites registered after its start join at its end."""

    config: Config
    out: Path
    registered: Callable[[], list[str]]
    deadline: float
    quorum: int | None = None
    """Default: all of the run's sites."""
    show_progress: bool = True
    parent: Path | None = None
    """The server's folder of a finished run that this one builds on."""
    dispatcher: Dispatcher | None = None

    def __post_init__(self) -> None:
        """Refuses what can be refused before any site is asked."""
        self._parent = None
        if self.parent:
            self._parent = Parent.open(self.parent.expanduser(), self.config, self.out)
            self._parent_run = _run_id(self._parent.folder)
        config = self._decided(plan_to_resume(self.out))
        if config.stored and not has_work(self.out) and not self._goes_on(config):
            config = self._decided(None)  # nothing is lost, so corrected settings start afresh
        for stage in config.stages.values():
            if stage.method.pools_data:
                raise InputError(f"{stage.method.name} pools the data, so it is only simulated.")
        privacy_budget.require_covered(config)
        if config.noise and config.is_exact:
            protection_for(config)
        if not self.registered():
            raise InputError("No site is registered. Add one with `fedkin server add-site`.")
        policies_for(config, [*self.registered(), *self._record().get("sites", ())])
        secure_sums.refuse_if_required(config, secure_sums.obstacle_in_settings(config))
        self._offer = job_config.offer(config)
        # A round is slow beside a checkpoint, and a learning curve would cost more exchanges.
        self.config = replace(
            config,
            runtime=config.runtime.model_copy(update={"checkpoint_seconds": 0}),
            evaluate=config.evaluate.model_copy(update={"every": 0}),
        )

    @on_free_cores()
    def run(self, transport: Transport) -> Result:
        config, (token, members) = self.config, self._membership()
        quorum = len(members) if self.quorum is None else self.quorum
        if not 1 <= quorum <= len(members):
            raise InputError(f"--quorum must be from 1 to {len(members)}, the run's sites.")
        secure_server.refuse_a_lower_quorum(self.out / "journal" / token, quorum, len(members))
        with claim(self.out, self._plan(config, token), config.as_table(), members) as folder:
            record = {"run": token, "settings": folder.plan.id, "sites": members}
            journal = self.out / "journal" / token
            for other in set(journal.parent.glob("*")) - {journal}:
                shutil.rmtree(other)
            files.replace_file(self.out / "server.json", files.json_bytes(record))
            dispatcher = Dispatcher(transport, journal, token, members, self.deadline, quorum)
            dispatcher.setup["job"], self.dispatcher = self._job, dispatcher
            recorder = Recorder(config, folder, self.show_progress)
            try:
                result = self._finished() or serve(recorder, dispatcher, self._parent)
            except (InputError, RunError) as error:
                # The next start asks afresh, since a site may have corrected its files. A run
                # that was resumed has begun, however early this start stopped.
                if not (config.stored or dispatcher.has_begun or has_work(self.out)):
                    files.replace_file(self.out / "server.json", files.json_bytes({}))
                if isinstance(error, Disagreement):
                    raise self._told_of(error, dispatcher) from None
                raise
            self._end(result, recorder, dispatcher)
            return result

    def _told_of(self, stop: Disagreement, dispatcher: Dispatcher) -> Disagreement:
        """Tells the sites why the run has stopped, and returns that with what to do next."""
        text = f"{stop}\n{AFTER_A_STOP}" if self._record().get("run") else str(stop)
        dispatcher.notify(stop.sites, f"The run has stopped. {text}")
        others = [site for site in dispatcher.members if site not in stop.sites]
        dispatcher.notify(others, "The run has stopped: another site's data does not fit.")
        return Disagreement(stop.sites, text)

    def _finished(self) -> Result | None:
        """The run's result, if every one of its sites has its model."""
        if not (self.out / "results.json").exists():
            return None
        report = read_results(self.out)
        if report["deployment"]["unfinished"]:
            return None
        if not any((self.out / name).exists() for name in (ENCODER, SHARED)):
            raise InputError(
                f"The run in {self.out} has ended, and each site kept its own encoder."
            )
        assert self.config.model
        return read_result(self.out, self.config.model.model_copy(update={"weights": None}))

    def _end(self, result: Result, recorder: Recorder, dispatcher: Dispatcher) -> None:
        """Serves any late sites, and leaves no journal unless a site has yet to finish."""
        report = result.report
        served = {*result.sites, *dispatcher.dismissed, *report["deployment"].get("joined", ())}
        if late := [site for site in self.registered() if site not in served]:
            for path in dispatcher.journal.glob(f"{ENDING}-*-join-*"):
                path.unlink()
            join_late_sites(result, recorder, dispatcher, late)
            report["warnings"] = list(dict.fromkeys([*report["warnings"], *recorder.warnings]))
            files.replace_file(self.out / "results.json", files.json_bytes(report))
        if not report["deployment"]["unfinished"]:
            dispatcher.forget_all()

    def _decided(self, stored: StoredPlan | None) -> Config:
        if self._parent is None:
            return decided(self.config, stored)
        return self._parent.remaining(self._parent.child(self.config, stored))

    def _plan(self, config: Config, run: str) -> StoredPlan:
        """The plan as far as it can be made before the sites are asked."""
        assert config.model
        origin, code = self._parent.identity() if self._parent else {}, code_digest(config)
        return replace(config, model=config.model.completed()).plan(run, origin, code=code)

    def _goes_on(self, config: Config) -> bool:
        """Whether these are the settings and the sites of the run that has begun."""
        assert config.stored
        is_same = not config.stored.differences(self._plan(config, config.stored.data))
        return is_same and self._record().get("sites") == self._sites()

    def _record(self) -> Values:
        """What server.json holds of the run."""
        with suppress(OSError):
            return files.read_json(self.out / "server.json")
        return {}

    def _sites(self) -> list[str]:
        keys = {name_key(site): site for site in self.registered()}
        return [keys[key] for key in in_order(keys)]

    def _job(self, site: str) -> Values:
        job = job_config.job_for(self.config, self._offer, site)
        job["name"] = self.out.name
        if self._parent:
            job["parent"] = {"run": self._parent_run, "sections": self._parent.sections(site)}
            job["parent"]["adapter"] = self._parent.result._run.metadata.adapter
        return job

    def _membership(self) -> tuple[str, list[str]]:
        """The run's id and its sites. Neither changes after the first checkpoint."""
        record, sites = self._record(), self._sites()
        is_same = (
            record.get("settings") == self._plan(self.config, "").id and record["sites"] == sites
        )
        if "run" in record and (self.config.stored or is_same):
            return record["run"], record["sites"]
        return secrets.token_hex(16), sites


def _run_id(folder: Path) -> str:
    """The id by which the sites know a finished run."""
    try:
        return str(files.read_json(folder / "server.json")["run"])
    except (OSError, ValueError, KeyError) as error:
        raise InputError(f"{folder} is not a run that this server made with real sites.") from error
