"""Joins the two stages, and writes what they made."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path

from torch import nn

from fedkin.config import Config
from fedkin.core import Weights
from fedkin.core.state import Values, digest, pack
from fedkin.data import Federation
from fedkin.engine.census import least_examples
from fedkin.errors import InputError
from fedkin.models import Model
from fedkin.models.catalog import count_features
from fedkin.models.trained import Trained
from fedkin.stages import networks
from fedkin.stages.personalize import Task, embedded, personalize
from fedkin.stages.pretrain import pretrain
from fedkin.stages.result import About, Pretrained, Result
from fedkin.stages.runner import Runner
from fedkin.store import files
from fedkin.store.folder import RunFolder, claim


def run_job(
    config: Config,
    federation: Federation,
    model: Model | nn.Module | Pretrained,
    out: Path | None,
    show_progress: bool,
    known: Values | None = None,
) -> Result:
    """Runs or resumes the configured stages. Bad input is refused before ``out`` is touched.

    The runs of a comparison share ``known``, so that each baseline is trained once.
    """
    seed, shape, classes = config.runtime.seed, federation.shape, len(federation.classes)
    device = config.runtime.find_device()
    if config.pretrain:
        config = replace(config, augment=config.augment.suited_to(shape, federation.augment))
    encoders = None
    if isinstance(model, Pretrained):
        encoders, about = model.for_federation(federation, device, config.runtime.dtype)
        encoder = encoders.network()
    else:
        about = About.of(federation, config.model)
        encoder = networks.new_encoder(model, shape, seed)
    if config.pretrain:
        network = networks.with_heads(encoder, config.pretrain.method, shape, classes, seed)
        if not Weights.of(encoder).params:
            raise InputError(
                'The model has no weights to pretrain. Try model.name = "small-conv" or "mlp".'
            )
        least_examples(config.pretrain.method, network, [len(s.train) for s in federation.sites])
    if stage := config.personalize:
        is_frozen = bool(config.pretrain or encoders) and not stage.train_encoder
        labeled = [len(site.labeled) for site in federation.sites]
        for method in (stage.method, stage.alone()):
            least_examples(method, nn.Identity() if is_frozen else encoder, labeled)

    with _folder(out, config, federation, encoder, encoders, about) as folder:
        runner = Runner(config, folder, show_progress, {} if known is None else known)
        sections, models = {}, None
        if config.pretrain:
            encoders, sections["pretrain"] = pretrain(runner, config.pretrain, federation, network)
        if stage:
            task = _task(runner, federation, encoder, encoders, about, stage.train_encoder)
            models, sections["personalize"] = personalize(runner, stage, task)
            about = replace(about, on_features=task.on_features, has_head=len(task.network) > 1)
        resumed = sum(runner.resumed.get(name, 0) for name in sections)
        report = {
            "format": files.FORMAT,
            "resumed_from_round": resumed or None,
            "weights_digest": _digest(encoders, models),
            **sections,
            "warnings": runner.warnings,
        }
        result = Result(report, about, encoders, models)
        if folder:
            result._write(folder.path)
    return result


def _task(
    runner: Runner,
    federation: Federation,
    encoder: nn.Module,
    encoders: Trained | None,
    about: About,
    train_encoder: bool,
) -> Task:
    seed, shape, classes = runner.config.runtime.seed, federation.shape, len(federation.classes)
    if encoders is None:
        return Task(
            federation, networks.classifier(encoder, shape, classes, seed, about.is_users_model)
        )
    if train_encoder and encoders.is_shared:
        network = networks.classifier(encoders.network(), shape, classes, seed, is_own=False)
        return Task(federation, network, encoders.standardize)
    if train_encoder:
        runner.warn(
            "train_encoder is set aside: it needs one shared encoder, and each site has its own."
        )
    features = count_features(encoder, shape)
    head = networks.classifier(nn.Identity(), (features,), classes, seed, is_own=False)
    return Task(embedded(federation, encoders, features), head, on_features=True)


def _folder(
    out: Path | None,
    config: Config,
    federation: Federation,
    encoder: nn.Module,
    encoders: Trained | None,
    about: About,
) -> AbstractContextManager[RunFolder | None]:
    if out is None:
        return nullcontext()
    identity = config.identity()
    # Settings describe a built-in model whole. Any other is known by its starting weights.
    if encoders:
        identity["the pretrained encoder"] = _digest(encoders)[:12]
    elif about.is_users_model:
        identity["the model's first weights"] = digest(*pack({"": Weights.of(encoder)}))[:12]
    return claim(out, config.as_table(), identity, federation.digest())


def _digest(*trained: Trained | None) -> str:
    values: Values = {
        f"{number}/{name}": value
        for number, models in enumerate(trained)
        if models
        for name, value in models.values().items()
    }
    return digest(pack(values)[0])
