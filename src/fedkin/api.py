"""Running, joining and reopening runs from Python."""

import gc
import os
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from torch import nn

from fedkin.config import Config, Stage, read_config
from fedkin.config.checking import build
from fedkin.config.sections import Checks, Evaluate, Runtime
from fedkin.config.stage import Personalize
from fedkin.core import Method
from fedkin.core.devices import Precision
from fedkin.core.threads import on_free_cores
from fedkin.data import Augment, Federation
from fedkin.data.names import tidy
from fedkin.data.readers.frames import Examples, as_path, holds_text, is_path, label_headings
from fedkin.errors import InputError
from fedkin.inference.run import Run
from fedkin.local.joining import join_run
from fedkin.local.refitting import refit_site
from fedkin.methods import Local
from fedkin.models import Model
from fedkin.planning.init import init
from fedkin.privacy import Policy, Privacy
from fedkin.report.settings import Report
from fedkin.runs.deciding import decided
from fedkin.runs.opening import OwnModel, open_folder
from fedkin.runs.parent import Parent
from fedkin.runs.policies import by_site
from fedkin.runs.result import Pretrained, read_result
from fedkin.simulation.job import run_job
from fedkin.simulation.loading import child_federation, federation_for
from fedkin.store.folder import plan_to_resume

PathLike = str | os.PathLike[str]


def fit(
    sites: PathLike | Mapping[str, Examples],
    out: PathLike | None = None,
    *,
    progress: bool = True,
    **choices: Any,
) -> Run:
    """Does what ``fedkin init`` and then ``fedkin run`` do.

    Args:
        sites: A folder of sites. Or, by each site's name: a DataFrame of pandas or Polars, a path,
            or a pair of examples and their labels, where the examples may also be an array or a
            list of texts. Data in memory passes through a private temporary folder.
        out: The run folder. One that holds this run is resumed. Without it nothing is kept.
        choices: The arguments of `init`, such as ``label``, ``task``, ``group`` and ``overrides``.

    >>> import fedkin, sklearn.datasets
    >>> x, y = sklearn.datasets.load_iris(return_X_y=True)
    >>> run = fedkin.fit({"north": (x[::2], y[::2]), "south": (x[1::2], y[1::2])})
    >>> run.predict(x[:2], site="north").tolist()
    [0, 0]
    """
    if not (is_path(sites) or isinstance(sites, Mapping)):
        raise InputError(
            f"fit needs each site's data by its name, and got a {type(sites).__name__}. For one "
            'DataFrame of all sites, pass dict(list(frame.groupby("site"))).'
        )
    if choices.get("label") is None and (headings := label_headings(sites)):
        others = [name for name in headings if name != choices.get("event")]
        choices["label"] = others[0] if len(others) == 1 else others
    label = choices.get("label") if isinstance(choices.get("label"), str) else None
    with (
        as_path(sites, label, choices.get("text")) as root,
        tempfile.TemporaryDirectory() as scratch,
    ):
        result = run(init(root, Path(scratch, "fedkin.toml"), **choices), out, progress=progress)
        gc.collect()  # the sites hold their features in cycles, and a notebook fits many times
        label = result._run.metadata.spec.options.label or "label"
        return Run(result, any(holds_text(path, label) for path in root.iterdir()))


def run(
    config: PathLike,
    out: PathLike | None = None,
    *,
    overrides: Mapping[str, Any] | None = None,
    progress: bool = True,
    parent: PathLike | None = None,
) -> Run:
    """Runs the stages of a config, as ``fedkin run`` does.

    Args:
        config: A TOML file, or a recipe's name.
        out: The run folder. One that holds this run is resumed. Without it nothing is written.
        overrides: Settings by dotted name, such as ``{"personalize.rounds": 20}``.
        progress: Whether to show progress on standard error.
        parent: A finished run to build on, as ``--from`` names it. It does not change.

    >>> import fedkin
    >>> shorter = {"split.sites": 4, "pretrain.rounds": 1, "personalize.rounds": 2}
    >>> fedkin.run("demo", overrides=shorter).sites
    ['site-00', 'site-01', 'site-02', 'site-03']
    """
    settings, stored = read_config(config, overrides or {}), plan_to_resume(_path(out))
    if parent is None:
        settings = decided(settings, stored)
        assert settings.model
        return Run(
            run_job(settings, federation_for(settings), settings.model, _path(out), progress)
        )
    earlier = Parent.open(Path(parent).expanduser(), settings, _path(out))
    settings = earlier.child(settings, stored)
    remaining = earlier.remaining(settings)
    sites = child_federation(settings, earlier)
    model = earlier.model(settings)
    return Run(run_job(remaining, sites, model, _path(out), progress, parent=earlier))


def train(
    method: Method,
    sites: Federation,
    *,
    model: str | Model | nn.Module | Pretrained,
    rounds: int | None = None,
    out: PathLike | None = None,
    participation: float = 1.0,
    augment: Augment | None = None,
    alone: Local | None = None,
    train_encoder: bool | None = None,
    privacy: Privacy | None = None,
    policy: Policy | Mapping[str, Policy] | None = None,
    checks: Checks | None = None,
    evaluate: Evaluate | None = None,
    report: Report | None = None,
    seed: int = 0,
    device: str = "auto",
    precision: Precision = "auto",
    engine: Literal["batched", "serial", "wire"] = "batched",
    compile: bool = False,
    checkpoint_seconds: float = 30.0,
    progress: bool = True,
) -> Run:
    """Runs one stage: pretraining if the method needs no labels, and else personalization.

    Args:
        method: Such as ``FedSC()`` or ``CGPFL()``.
        sites: From `fedkin.split` or `fedkin.load_sites`.
        model: A model's name or settings; an earlier result's `with_head`; or your own module,
            which is copied. A module is an encoder, and gets the heads that the method needs,
            unless a supervised method finds that it has one output a class already.
        rounds: Rounds of training. Default: 100, or as many as a method from sums needs.
        out: The run folder. One that holds this run is resumed. Without it nothing is written.
        alone: The optimizer settings for the score ``alone``.
        policy: One for every site, or one for each site that has one, by name.

    The other arguments are the settings of the same names.

    >>> import fedkin
    >>> sites = fedkin.split(fedkin.load("digits"), sites=4, by=fedkin.Classes(3))
    >>> result = fedkin.train(fedkin.CGPFL(contexts=2), sites, model="linear", rounds=10)
    >>> result.report["personalize"]["accuracy"] > 90
    True
    """
    if not isinstance(method, Method):
        raise InputError(f"method must be an object such as fedkin.CGPFL(), not {method!r}.")
    if not isinstance(sites, Federation):
        raise InputError(
            f"sites must come from split() or load_sites(), and is a {type(sites).__name__}."
        )
    if isinstance(model, str):
        model = build(Model, {"name": model}, "model")
    if not isinstance(model, Model | nn.Module | Pretrained):
        raise InputError("model must be a name, a Model, an nn.Module, or a result's with_head().")

    stage: dict[str, Any] = {"method": method}
    stage |= {} if rounds is None else {"rounds": rounds}
    stage |= {} if participation == 1 else {"participation": participation}
    pretrain = personalize = None
    if method.objective.uses_labels:
        if isinstance(model, Pretrained) and train_encoder is None:
            train_encoder = model.train_encoder
        own = {"train_encoder": train_encoder, "local": alone or Local()}
        personalize = build(Personalize, stage | own, "")
    elif isinstance(model, Pretrained):
        raise InputError(f"with_head() is for a supervised method, and {method.name} pretrains.")
    else:
        pretrain = build(Stage, stage, "")
    runtime = {"seed": seed, "device": device, "precision": precision, "engine": engine}
    config = Config(
        runtime=build(
            Runtime, runtime | {"compile": compile, "checkpoint_seconds": checkpoint_seconds}, ""
        ),
        data=None,
        split=None,
        model=model if isinstance(model, Model) else None,
        augment=augment or Augment(),
        pretrain=pretrain,
        personalize=personalize,
        evaluate=evaluate or Evaluate(),
        privacy=privacy or Privacy(),
        policy=by_site(policy),
        report=report or Report(),
        checks=checks or Checks(),
    )
    config = decided(config, plan_to_resume(_path(out)))
    model = config.model or model
    # A copy has no stored digest, so a change that was made in place is noticed.
    return Run(run_job(config, replace(sites), model, _path(out), progress))


@on_free_cores()
def join(
    run: PathLike,
    data: Examples,
    *,
    site: str,
    model: OwnModel = None,
    masks: PathLike | None = None,
    progress: bool = True,
) -> Run:
    """Gives a late site its own model, as ``fedkin join`` does, and returns its result.

    The site picks the server's model that fits its labels best. It then trains by the run's
    method, while the server's side stays as it is.

    Args:
        data: The site's folder or table, or its examples as `fit` takes them.
        model: As for `predict`.
        masks: For a run with masks: the folder that mirrors ``data``. See `score`.

    >>> import fedkin, numpy
    >>> digits = fedkin.load("digits")
    >>> first = fedkin.Dataset.from_arrays(digits.inputs[:600], digits.labels[:600])
    >>> sites = fedkin.split(first, sites=3)
    >>> result = fedkin.train(fedkin.CGPFL(), sites, model="linear", rounds=5, out="run")
    >>> numpy.savez("late.npz", inputs=digits.inputs[-100:], labels=digits.labels[-100:])
    >>> fedkin.join("run", "late.npz", site="late").sites
    ['late']
    """
    result = open_folder(run, model)
    options = result._run.metadata.spec.options
    with as_path(data, options.label, options.text) as path:
        joined = join_run(Path(run).expanduser(), result, path, tidy(site), masks, progress)
        return Run(joined, holds_text(path, options.label or "label"))


@on_free_cores()
def refit(
    run: PathLike,
    data: PathLike,
    out: PathLike,
    *,
    site: str | None = None,
    model: OwnModel = None,
    progress: bool = True,
) -> Run:
    """Fits a real or late site's own model on its labels of today, as ``fedkin refit`` does.

    Nothing is sent, so the other sites gain nothing until the server starts a child run.

    Args:
        data: The site's folder or table.
        out: A new run folder, beside ``run``.

    The other arguments are those of `predict`.

    >>> import fedkin, numpy
    >>> digits = fedkin.load("digits")
    >>> first = fedkin.Dataset.from_arrays(digits.inputs[:600], digits.labels[:600])
    >>> sites = fedkin.split(first, sites=3)
    >>> result = fedkin.train(fedkin.FedAvg(), sites, model="linear", rounds=5, out="run")
    >>> numpy.savez("late.npz", inputs=digits.inputs[-50:], labels=digits.labels[-50:])
    >>> late = fedkin.join("run", "late.npz", site="late")
    >>> numpy.savez("late.npz", inputs=digits.inputs[-90:], labels=digits.labels[-90:])
    >>> fedkin.refit("run", "late.npz", "run-2", site="late").sites
    ['late']
    """
    folder, path, target = (Path(each).expanduser() for each in (run, data, out))
    return Run(refit_site(folder, path, site, target, model, progress))


def open_run(folder: PathLike, *, model: nn.Module | None = None) -> Run:
    """Opens the result of a finished run, without its data.

    Args:
        folder: The run folder.
        model: If the run used your own module, one of the same architecture.

    >>> import fedkin
    >>> sites = fedkin.split(fedkin.load("digits"), sites=3)
    >>> result = fedkin.train(fedkin.FedAvg(), sites, model="linear", rounds=10, out="run")
    >>> model = fedkin.open_run("run").model("site-00")
    >>> model(sites.inputs[:5]).shape
    torch.Size([5, 10])
    """
    return Run(read_result(Path(folder).expanduser(), model))


def _path(out: PathLike | None) -> Path | None:
    return None if out is None else Path(out).expanduser()
