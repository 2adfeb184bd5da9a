"""What a run starts from, with every check that can be made before training."""

from dataclasses import dataclass, replace

from torch import nn

from fedkin.config import Config
from fedkin.core import Weights
from fedkin.data import Federation
from fedkin.engine.census import least_examples
from fedkin.errors import InputError
from fedkin.models import Model
from fedkin.models.trained import Standardize, Trained
from fedkin.stages import networks, tensorboard
from fedkin.stages.protection import Protections
from fedkin.stages.result import About, Pretrained


@dataclass(frozen=True)
class Start:
    config: Config
    """With the defaults that depend on the data, or on published weights, filled in."""
    federation: Federation
    about: About
    encoder: nn.Module
    standardize: Standardize | None
    """None leaves the scaling to the sites."""
    encoders: Trained | None
    """An encoder that this run takes as it is, or fine-tunes with labels."""
    network: nn.Sequential | None
    """What pretraining starts from."""
    protections: Protections

    @classmethod
    def of(
        cls, config: Config, federation: Federation, model: Model | nn.Module | Pretrained
    ) -> "Start":
        runtime, stage, encoders = config.runtime, config.personalize, None
        device, standardize = runtime.find_device(), None
        if isinstance(model, Pretrained):
            federation, encoders, about = model.for_federation(federation, device, runtime.dtype)
            encoder = encoders.network()
        else:
            if isinstance(model, Model):
                model = model.completed()
                federation = in_form_for(model, federation)
                config, standardize = replace(config, model=model), model.scaling(federation.shape)
            if federation.intake.columns:  # a table's columns are scaled already
                standardize = standardize or Standardize.nothing()
            about = About.of(federation, config.model)
            encoder = networks.new_encoder(model, federation.shape, runtime.seed)
            is_published = bool(config.model and config.model.weights)
            if stage and not config.pretrain and (is_published or stage.train_encoder is False):
                given = Trained(encoder, Weights.of(encoder), standardize or Standardize.nothing())
                encoders = given.to(device, runtime.dtype)

        network = None
        if config.pretrain:
            config = replace(
                config, augment=config.augment.suited_to(federation.shape, federation.augment)
            )
            network = _pretraining_network(config, federation, encoder)
        if stage:
            if not federation.classes:
                raise InputError(
                    "No site has a label, so there is nothing to personalize. Labels come from "
                    "sub-folders, from labels.csv, or from the column that data.label names."
                )
            is_frozen = bool(config.pretrain or encoders) and not stage.train_encoder
            labeled = [len(site.labeled) for site in federation.sites]
            for method in (stage.method, stage.alone()):
                least_examples(method, nn.Identity() if is_frozen else encoder, labeled)
        if config.report.tensorboard:
            tensorboard.writer_class()
        protections = Protections.plan(config, federation, network)
        return cls(config, federation, about, encoder, standardize, encoders, network, protections)


def in_form_for(model: Model, federation: Federation) -> Federation:
    """A published encoder takes colour images."""
    is_for_colour = len(model.mean or ()) == 3 or (
        model.weights and model.name.startswith("resnet")
    )
    return federation.in_colour() if is_for_colour else federation


def _pretraining_network(
    config: Config, federation: Federation, encoder: nn.Module
) -> nn.Sequential:
    assert config.pretrain
    if not Weights.of(encoder).params:
        raise InputError(
            'The model has no weights to pretrain. Try model.name = "small-conv" or "mlp".'
        )
    method, classes = config.pretrain.method, len(federation.classes)
    network = networks.with_heads(encoder, method, federation.shape, classes, config.runtime.seed)
    least_examples(method, network, [len(site.train) for site in federation.sites])
    return network
