"""A simulated run: the server's program and all its sites, in one run folder."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path

from torch import nn

from fedkin.config import Config
from fedkin.core import Weights
from fedkin.core.state import Values, digest, pack
from fedkin.core.threads import on_free_cores
from fedkin.data import Federation
from fedkin.data.splits.inherited import StoredSplit
from fedkin.errors import InputError
from fedkin.local.backend import run_locally
from fedkin.models import Model
from fedkin.models.trained import digest_of
from fedkin.models.users.frozen import frozen_names
from fedkin.privacy.crowds import read_books, write_books
from fedkin.privacy.guarantee import EXACT_SCORES
from fedkin.runs import inputs
from fedkin.runs.code_digest import code_digest
from fedkin.runs.contribution import write_contributions
from fedkin.runs.deciding import with_rule
from fedkin.runs.finishing import report_of, write_result
from fedkin.runs.parent import Parent
from fedkin.runs.plan import RunPlan
from fedkin.runs.processes import joining
from fedkin.runs.recorder import Recorder
from fedkin.runs.result import Pretrained, Result, RunModels, read_result
from fedkin.simulation import loading
from fedkin.simulation.observer import SimulationObserver
from fedkin.store.folder import RunFolder, claim
from fedkin.store.splits import write_split


@on_free_cores()
def run_job(
    config: Config,
    federation: Federation,
    model: Model | nn.Module | Pretrained,
    out: Path | None,
    show_progress: bool,
    known: Values | None = None,
    parent: Parent | None = None,
) -> Result:
    """Runs or resumes decided settings. Bad input is refused before ``out`` is touched.

    The runs of a comparison share ``known``, so that each baseline is trained once.
    """
    with joining(config.runtime.find_device()) as processes:
        earlier = model._metadata if isinstance(model, Pretrained) else None
        spec, start = federation.spec, model._metadata if isinstance(model, Pretrained) else model
        config = with_rule(config, spec.modality, spec.options.task, start)
        federation = loading.for_run(federation, config, earlier)
        if known is None:
            inputs.announce(federation)
        if processes.size > 1 and config.privacy.secrets:
            raise InputError("privacy.secrets needs one process. Run without torchrun.")
        loading.refuse_misleading_data(config, federation)
        plan = RunPlan.of(config, federation, model)
        if parent:
            plan = parent.continued(plan)
        accounts = plan.privacy.simulated_accounts(plan.config, plan.federation, out)
        with _folder(out if processes.is_first else None, plan, parent) as folder:
            if out and config.stored and config.stored.is_final:
                return read_result(out, plan.encoder if plan.metadata.is_users_model else None)
            if folder:
                folder.decide(folder.plan, plan.config.as_table(), frozen_names(plan.encoder))
            recorder = Recorder(plan.config, folder, show_progress and processes.is_first, known)
            for warning in plan.privacy.warnings:
                recorder.warn(warning)
            if parent and folder:
                parent.pass_on_spending(folder.ledgers)
            books = read_books(parent.folder) if parent else {}
            server, sites = run_locally(plan, recorder, accounts, SimulationObserver, books)
            if parent:
                server.sections = parent.sections() | server.sections
            if plan.config.is_fully_private and "privacy" in server.sections:  # unless nothing left
                server.sections["privacy"] |= {"outside": EXACT_SCORES}
            if folder and (books or plan.crowd_kinds):
                batches = {site: book.batches() for site, book in books.items()}
                if plan.crowd_kinds:
                    batches |= {site: own.batches() for site, own in sites.crowds.items()}
                write_books(folder.path, batches)
            if folder and config.data:
                write_split(folder.path, StoredSplit.of(plan.federation.load_info.files))
                if plan.has_own_inputs and plan.config.is_fully_private:  # a child may inherit it
                    write_contributions(folder.path, sites.contributions)
            models = sites.models if plan.config.personalize else None
            report = report_of(recorder, server.sections | sites.sections, sites.encoders, models)
            own = RunModels(server.metadata, sites.encoders, models, server.models, sites.held_out)
            result = Result(report, replace(own, corrections=sites.corrections))
            write_result(recorder, result, plan.federation)
            result._run.folder = out
        return result


def _folder(
    out: Path | None, plan: RunPlan, parent: Parent | None
) -> AbstractContextManager[RunFolder | None]:
    if out is None:
        return nullcontext()
    config, federation = plan.config, plan.federation
    origin = parent.identity() if parent else {}
    # Settings describe a new built-in model whole. Any other is known by its starting weights.
    if plan.encoders:
        origin["the pretrained encoder"] = digest_of(plan.encoders)[:12]
    elif plan.metadata.is_users_model or (config.model and config.model.weights):
        origin["the model's first weights"] = digest(*pack({"": Weights.of(plan.encoder)}))[:12]
    is_given_as_object = plan.metadata.is_users_model and config.model is None
    code = code_digest(config, plan.encoder if is_given_as_object else None)
    stored = plan.stored(federation.digest(), origin, code=code)
    return claim(out, stored, config.as_table(), federation.names)
