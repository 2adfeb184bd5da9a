"""How a run ends at a real site: with its own results, or by joining a finished run."""

from dataclasses import replace

from torch import Tensor

from fedkin.core.state import Values
from fedkin.data.inputs import InputSpec
from fedkin.deploy.messages import as_bytes
from fedkin.deploy.site_side import RealSite
from fedkin.errors import Refusal
from fedkin.local.federating import Terms, federate
from fedkin.local.joining import LateSite, for_one_site
from fedkin.runs import score_warnings
from fedkin.runs.finishing import report_of, write_result
from fedkin.runs.inputs import announce, reading_for
from fedkin.runs.recorder import Recorder
from fedkin.runs.result import Result, result_from
from fedkin.runs.score_sums import all_sums
from fedkin.runs.scores import UNPROBED, scores_section, with_summary
from fedkin.server.agreement import data_section
from fedkin.store.models import ENCODER, SHARED, StoredModels

SITE_ROLE = {"deployment": {"role": "site"}}
OF_A_PARENT = ("parent", "privacy")


def own_result(site: RealSite) -> Result:
    """The site's own models, and the results of the run as far as they concern it."""
    run, setup = site.run, site.store
    sections: Values = SITE_ROLE | {"data": data_section(site.federation)}
    if site.parent:
        earlier = site.parent["sections"]
        sections |= {name: earlier[name] for name in OF_A_PARENT if name in earlier}
    if site.config.pretrain:
        sections["pretrain"] = setup["pretrained"]["section"] | UNPROBED
        has_released = site.config.noise and setup["pretrained"]["accepted"]
        if has_released and (spent := run.runtime("pretrain").privacy_spent()):
            sections["privacy"] = {"sites": spent}
    if site.config.covers_all and site.config.personalize:
        sections["privacy"] = {"sites": run.runtime("personalize").privacy_spent()}
    if not site.config.personalize:
        report = report_of(site.recorder, sections, run.encoders, None)
        return Result(report, run.plan.about, run.encoders, None, None)

    told, runtime = setup["personalized"], run.runtime("personalize")
    scores = with_summary(_own_scores(site), told["summary"], told["section"]["left_out"])
    sections["personalize"] = told["section"] | scores
    handout = runtime.as_trained(told["handout"].map(lambda tensor: tensor.to(runtime.device)))
    report = report_of(site.recorder, sections, run.encoders, run.models)
    about = replace(run.plan.metadata_for(runtime.stage), temperature=run.temperature)
    return Result(report, about, run.encoders, run.models, handout, run.held_out)


def _own_scores(site: RealSite) -> Values:
    """The scores of a federation of this site alone, with any warnings about them."""
    run = site.run
    [own], [rows] = run.predictions, site.federation.sites
    sums = all_sums(own)
    scores = scores_section(own.metrics, sums, {site.name: sums}, {site.name: len(rows.labeled)})
    for warning in score_warnings.about_a_run(own.metrics, scores, sums, run.plan.inputs):
        site.recorder.warn(warning)
    return scores | {"temperature": run.temperature}


def joined_result(site: RealSite, served: Values) -> Result:
    """What `fedkin join` gives, from the finished run that the server sent. Nothing leaves."""
    config, folder = site.config, site.folder
    sent = {name: raw for name in (ENCODER, SHARED) if isinstance(raw := served.get(name), Tensor)}
    if not sent:
        raise Refusal("the request holds no model")
    stored = {n: StoredModels.read(folder.path / n, as_bytes(raw)) for n, raw in sent.items()}
    spec = InputSpec.from_briefing(served["agreement"], reading_for(config))
    for each in stored.values():  # a site reads by the settings that it has accepted
        each.about["reading"] = spec.options.stored()
    run = result_from(served["report"], stored, config.model)
    assert config.split
    terms = Terms(config.policy, earlier=spec)
    federation = federate(site.records, config.split, spec.options, config.runtime.seed, terms)
    announce(federation)
    if config.personalize:
        late = LateSite(run, for_one_site(config), federation)
        recorder = Recorder(late.plan.config, folder, show_progress=False, keeps_ledger=False)
        return late.train(recorder, **SITE_ROLE)
    sections = SITE_ROLE | {"data": data_section(federation), "pretrain": run.report["pretrain"]}
    report = report_of(site.recorder, sections, run._encoders, None)
    result = Result(report, replace(run._about, sites=federation.names), run._encoders, None, None)
    write_result(site.recorder, result, federation)
    return result
