"""What real sites add around the server's program: the handshake, absences and late sites."""

import copy
import sys
from dataclasses import asdict, replace

from fedkin.agreement.server import Agreement, data_section
from fedkin.agreement.site import example_counts
from fedkin.core.calls import ENDING
from fedkin.core.state import Values
from fedkin.data.modalities.base import Modality
from fedkin.deploy.protocol.messages import as_tensor
from fedkin.deploy.server import secure_server
from fedkin.deploy.server.backend import RemoteBackend
from fedkin.deploy.server.dispatcher import Dispatcher
from fedkin.errors import Misfit
from fedkin.models.users.frozen import frozen_names
from fedkin.runs import inputs
from fedkin.runs.deciding import with_rule
from fedkin.runs.finishing import report_of, write_result
from fedkin.runs.parent import Parent
from fedkin.runs.plan import RunPlan
from fedkin.runs.recorder import Recorder
from fedkin.runs.result import Result, RunModels
from fedkin.server.backend import Asking
from fedkin.server.naming import find_common
from fedkin.server.program import ServerProgram
from fedkin.site import functions
from fedkin.store.models import ENCODER, SHARED, trained_as_bytes
from fedkin.store.reading import agreement_in
from fedkin.tasks import TASKS


def serve(
    recorder: Recorder,
    dispatcher: Dispatcher,
    parent: Parent | None,
) -> Result:
    """Runs the server's side of a run with real sites, and writes its folder."""
    if parent and recorder.folder:
        parent.pass_on_spending(recorder.folder.ledgers)
    with recorder.recording():
        server = _program(recorder, dispatcher, parent)
        server.run()
    server.sections["deployment"] = _attendance(server, dispatcher)
    if parent:
        server.sections = parent.sections() | server.sections
    encoders = server.encoders if server.shares_encoder else None
    report = report_of(recorder, server.sections, encoders, server.models)
    result = Result(report, RunModels(server.metadata, encoders, None, server.models))
    write_result(recorder, result, server.plan.federation)
    # A site that has yet to finish needs only the replies from outside the rounds.
    dispatcher.forget_rounds("*", before=sys.maxsize)
    return result


def _program(recorder: Recorder, dispatcher: Dispatcher, parent: Parent | None) -> ServerProgram:
    """Agrees on the inputs with the sites, and plans the run for those that answered."""
    config = recorder.config
    assert config.model and config.data
    agreement, why_not_secure = _agree(recorder, dispatcher, parent)
    recorder.record()
    inputs.announce(agreement.federation)
    if config.personalize and not config.stored and config.data.task == "classes":
        # Only in an exact run does the server know the sites' classes.
        inputs.require_two_classes(agreement.spec, range(len(agreement.spec.classes)))
    federation = inputs.with_public(config, agreement.federation)
    if parent:
        plan = parent.continued(RunPlan.unchecked(config, federation, parent.model(config)))
    else:
        plan = RunPlan.unchecked(config, federation, config.model)
    plan = plan.with_sums(why_not_secure)
    sizes = agreement.sizes("train")
    plan.check(sizes, TASKS[config.data.task].learning(sizes, agreement.sizes("labeled")))
    assert recorder.folder
    origin, code = parent.identity() if parent else {}, recorder.folder.plan.code
    made = plan.stored(dispatcher.run, origin, code=code)
    recorder.folder.decide(made, plan.config.as_table(), frozen_names(plan.encoder))
    backend = RemoteBackend(
        dispatcher, plan.federation.names, recorder.ledger, plan.config.privacy.rule
    )
    backend.tell(
        "agreement", {"augment": plan.federation.augment} | plan.federation.spec.briefing()
    )
    if plan.inputs.common:
        if plan.crowd_kinds:
            secure_server.pass_on_the_tag_key(dispatcher)
        common, warnings = find_common(plan, backend, agreement.sites, dispatcher.run)
        recorder.record()
        for warning in warnings:
            recorder.warn(warning)
        federation = plan.federation.with_common(common)
        classes = federation.spec.as_the_server_knows().classes
        plan = plan.with_inputs(replace(federation, classes=classes))
    data = data_section(plan.federation, agreement.sites, bool(config.data.group))
    return ServerProgram(plan, data, backend, recorder)


def _agree(
    recorder: Recorder, dispatcher: Dispatcher, parent: Parent | None
) -> tuple[Agreement, str | None]:
    """Returns the agreement, and any obstacle to secure sums. A quorum goes on without a misfit."""
    config = recorder.config
    reading, earlier = inputs.reading_for(config), parent.spec if parent else None
    if stored := agreement_in(config.stored, dispatcher.journal, reading):
        counts = {site: {"counts": own} for site, own in stored["sites"].items()}
        why_not_secure = secure_server.set_up(dispatcher, config, counts) if config.secure else None
        dispatcher.members = list(counts)
        return Agreement.from_stored(
            stored, earlier.options if earlier else reading
        ), why_not_secure
    handshake = Asking(RemoteBackend(dispatcher, dispatcher.members, recorder.ledger))
    counts = handshake.ask(example_counts)
    why_not_secure = secure_server.set_up(dispatcher, config, counts) if config.secure else None
    start = parent.result._run.metadata if parent and parent.pretrained_rounds else config.model

    is_resumed = bool(config.stored and not config.stored.counts_groups)

    def is_private(modality: Modality) -> bool:
        return not with_rule(config, modality, reading.task, start).is_exact

    while True:
        try:
            counted = copy.deepcopy(counts)
            agreed = Agreement.reach(
                handshake, reading, earlier, None, counted, is_private, is_resumed
            )
            return agreed, why_not_secure
        except Misfit as misfit:
            if misfit.site not in counts:
                raise
            if len(counts) <= dispatcher.quorum or dispatcher.needs_everyone:
                dispatcher.notify([misfit.site], f"The run has stopped. {misfit}")
                others = [site for site in counts if site != misfit.site]
                dispatcher.notify(others, "The run has stopped: another site's data does not fit.")
                raise
            recorder.warn(f"{misfit.site} is left out. {misfit}")
            dispatcher.dismiss(misfit.site, f"This site is left out of the run. {misfit}")
            del counts[misfit.site]
            handshake = Asking(RemoteBackend(dispatcher, list(counts), recorder.ledger))


def _attendance(server: ServerProgram, dispatcher: Dispatcher) -> Values:
    """The section "deployment" of the results, with a warning for each absence."""
    absent = [site for site in server.plan.federation.names if site not in server.finished]
    for site, count in dispatcher.missed.items():
        server.recorder.warn(f"{site} missed {count} of the run's exchanges.")
    if absent:
        server.recorder.warn(
            f"The run finished without {', '.join(absent)}. A site that is back gets its model "
            "when the same command runs again."
        )
    return {"role": "server", "missed": dict(dispatcher.missed), "unfinished": absent}


def join_late_sites(
    result: Result, recorder: Recorder, dispatcher: Dispatcher, late: list[str]
) -> None:
    """Sends a finished run to sites that took no part in it, and notes that in its results."""
    report, metadata = result.report, result._run.metadata
    if result._run.encoders is None and (metadata.on_features or result._run.shared is None):
        recorder.warn(f"{', '.join(late)} cannot join: each site has its own encoder.")
        return
    told = asdict(replace(metadata, sites=[]))  # a late site learns not even the others' names
    models = {ENCODER: result._run.encoders, SHARED: result._run.shared}
    payload: Values = {n: as_tensor(trained_as_bytes(m, told)) for n, m in models.items() if m}
    payload["agreement"] = metadata.spec.briefing()
    payload["report"] = {"personalize": {"contexts": report.get("personalize", {}).get("contexts")}}
    if "pretrain" in report:
        payload["report"]["pretrain"] = report["pretrain"] | {"left_out": {}}
    dispatcher.setup = {"job": dispatcher.setup["job"]}
    joined = Asking(RemoteBackend(dispatcher, late, None), ENDING).ask(functions.join, **payload)
    report["deployment"]["joined"] = [*report["deployment"].get("joined", ()), *joined]
    for site in late:
        if site not in joined:
            recorder.warn(f"{site} has not joined. Start it, and run the same command again.")
