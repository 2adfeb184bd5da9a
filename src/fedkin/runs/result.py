"""What a run hands back: its scores, its encoder, and a model for each site."""

from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fedkin.core import Inputs
from fedkin.core.state import Values
from fedkin.core.sum_method import travelling_part
from fedkin.data import Federation
from fedkin.errors import InputError, suggest
from fedkin.metrics.temperature import Temperature
from fedkin.models import Model
from fedkin.models.adapted import Adapted
from fedkin.models.patches import OnPatches
from fedkin.models.trained import Trained, digest_of
from fedkin.runs import networks, own_code, summary
from fedkin.runs.metadata import ModelMetadata
from fedkin.runs.stage_plan import features_of, inputs_of
from fedkin.scoring.correction import (
    Correction,
    WithCovariates,
    read_corrections,
    write_corrections,
)
from fedkin.scoring.sums import HeldOut, read_held_out, write_held_out
from fedkin.store import files
from fedkin.store.models import ENCODER, MODELS, SHARED, StoredModels, trained_as_bytes
from fedkin.store.reading import read_results


@dataclass(frozen=True)
class Pretrained:
    """A trained encoder, as the ``model`` of a supervised `fedkin.train`."""

    _encoders: Trained
    _metadata: ModelMetadata
    train_encoder: bool

    def for_federation(
        self, federation: Federation, device: torch.device, dtype: torch.dtype
    ) -> tuple[Federation, Trained, ModelMetadata]:
        if self._metadata.spec.size and self._metadata.shape[0] == 3:
            federation = federation.in_colour()
        if list(federation.shape) != self._metadata.shape:
            raise InputError(
                f"The encoder was trained on inputs of shape {self._metadata.shape}, and these "
                f"sites' are {list(federation.shape)}."
            )
        if not self._encoders.is_shared and federation.names != self._metadata.sites:
            raise InputError("Each site trained its own encoder, so the sites must be the same.")
        metadata = ModelMetadata.of(federation, None)
        earlier = self._metadata
        metadata = replace(
            metadata,
            model=earlier.model,
            adapter=earlier.adapter,
            is_published=earlier.is_published,
        )
        if (metadata.columns, metadata.ranges) != (self._metadata.columns, self._metadata.ranges):
            raise InputError("The encoder was trained on other columns, or on other rows' scaling.")
        return federation, self._encoders.to(device, dtype), metadata


@dataclass
class RunModels:
    """What a finished run holds beside its report. The rest of fedkin works with this."""

    metadata: ModelMetadata
    encoders: Trained | None
    own: Trained | None
    """Each site's model. A server has none."""
    shared: Trained | None
    """What the server handed out."""
    held_out: Mapping[str, HeldOut] = field(default_factory=dict)
    """Each site's outputs on labeled examples that their model never saw."""
    source: Model | nn.Module | None = None
    """What a reopened run's encoder was built from."""
    folder: Path | None = None
    """Where it is stored, if it is."""
    corrections: Mapping[str, Correction] = field(default_factory=dict)
    """For each site that uses covariates."""

    def pretrained(self) -> Trained:
        if self.encoders is None:
            raise InputError("This run did not pretrain, so it has no shared encoder.")
        return self.encoders

    def personalized(self) -> Trained:
        if self.own is None and self.shared:
            raise InputError("This is the server's folder. A site's model stays at that site.")
        if self.own is None:
            raise InputError(
                "This run did not personalize, so it has only an encoder, which predicts nothing. "
                "Label some examples, such as those that `fedkin suggest` lists, and run the "
                "config into a new folder with --set personalize.method=auto."
            )
        return self.own

    def untrained(self, seed: int) -> nn.Module:
        assert self.source is not None
        return networks.new_encoder(self.source, tuple(self.metadata.shape), seed)

    def position(self, site: str) -> int:
        sites = self.metadata.sites
        if site not in sites:
            raise InputError(f"There is no site named '{site}'. {suggest(str(site), sites[:100])}")
        return sites.index(site)

    def write(self, folder: Path) -> None:
        public = self.metadata.of_inputs(self.metadata.spec.as_the_server_knows())
        for name, trained, metadata in (
            (ENCODER, self.encoders, public if self.shared else self.metadata),
            (MODELS, self.own, self.metadata),
            (SHARED, self.shared, public),
        ):
            if trained:
                files.replace_file(folder / name, trained_as_bytes(trained, asdict(metadata)))
        if self.held_out:
            write_held_out(folder, self.held_out)
        if self.own and self.metadata.spec.options.covariates:
            write_corrections(folder, self.corrections)


class Result:
    """A finished run. Printing it shows its scores."""

    def __init__(self, report: Values, models: RunModels) -> None:
        self.report = report
        """The contents of results.json."""
        self._run = models

    @property
    def sites(self) -> list[str]:
        return list(self._run.metadata.sites)

    @property
    def classes(self) -> list[str]:
        """The names of a model's outputs, in order. For anomaly, those of its two answers."""
        return list(self._run.metadata.spec.answers)

    def scores(self) -> list[dict[str, Any]]:
        """A table: one row a site, or after pretraining alone, one row a probe."""
        if "personalize" in self.report:
            return [
                {"site": name} | row for name, row in self.report["personalize"]["sites"].items()
            ]
        return summary.probe_rows(self.report["pretrain"])

    def encoder(self, site: str | None = None) -> nn.Module:
        """The pretrained encoder. ``site`` is needed only if each site trained its own."""
        encoders = self._run.pretrained()
        if site is None and not encoders.is_shared:
            raise InputError("Each site trained its own encoder. Name the site.")
        return encoders.module(0 if site is None else self._run.position(site)).cpu()

    def model(self, site: str) -> nn.Module:
        """A site's classifier, on the CPU, in eval mode.

        It takes raw inputs (images as uint8, or as floats from 0 to 1) and returns logits. With
        covariates it takes those too, as in ``model(images, {"age": [61, 47]})``.
        """
        model, correction = self._without_covariates(site), self._run.corrections.get(site)
        if correction is None:
            return model
        return WithCovariates(model, correction, self._run.metadata.spec.options).eval()

    def _without_covariates(self, site: str) -> nn.Module:
        own = self._run.personalized().module(self._run.position(site)).cpu()
        if self._run.metadata.temperature != 1:
            own.add_module("temperature", Temperature(self._run.metadata.temperature).eval())
        if not self._run.metadata.on_features:
            return own
        if self._run.metadata.grid:
            assert isinstance(own, nn.Sequential)
            return OnPatches(self.encoder(site), own).eval()
        return nn.Sequential(OrderedDict(encoder=self.encoder(site), head=own)).eval()

    def with_head(self, *, train_encoder: bool = False) -> Pretrained:
        """The encoder under a new linear head, to personalize. By default it stays frozen."""
        return Pretrained(self._run.pretrained(), self._run.metadata, train_encoder)

    def __str__(self) -> str:
        return summary.text(self.report)


def read_result(folder: Path, model: nn.Module | Model | None) -> Result:
    try:
        report = read_results(folder)
    except InputError:
        raise
    except (OSError, ValueError) as error:
        raise InputError(f"{folder} does not hold a finished run: {error}.") from error
    is_server = report.get("deployment", {}).get("role") == "server"
    needed = {
        ENCODER: ("pretrain" in report and not is_server) or (folder / ENCODER).exists(),
        MODELS: "personalize" in report and not is_server,
        SHARED: "personalize" in report,
    }
    stored = {name: StoredModels.read(folder / name) for name in needed if needed[name]}
    if not stored:
        raise InputError(f"{folder} is the server's folder, and each site kept its own encoder.")
    result = result_from(report, stored, model, read_held_out(folder))
    if not all(each.has_digest for each in stored.values()):
        found = digest_of(
            result._run.encoders, result._run.shared if is_server else result._run.own
        )
        if found != report.get("weights_digest", found):
            raise InputError(
                f"A model file in {folder} is damaged: the weights are not those that "
                "results.json records. Copy the folder again."
            )
    result._run.folder = folder
    if "covariates" in report:
        result._run.corrections = read_corrections(folder)
    return result


def with_adapter(encoder: nn.Module, adapter: Values, inputs: Inputs) -> Adapted:
    """Returns the architecture of an encoder that has a `ModelMetadata.adapter`."""
    of_base = features_of(inputs, encoder)
    method = own_code.rebuilt(adapter, of_base)
    network = networks.on_features(method, of_base.features, inputs.classes, seed=0)
    return Adapted(encoder, network.get_submodule("encoder"))


def result_from(
    report: Values,
    stored: Mapping[str, StoredModels],
    model: nn.Module | Model | None,
    held_out: Mapping[str, HeldOut] | None = None,
) -> Result:
    """Builds the networks of a finished run's files, by name. ``model`` is the user's own."""
    last = stored.get(MODELS) or list(stored.values())[-1]
    weights_digest = str(report.get("weights_digest"))
    metadata = ModelMetadata(**last.metadata)
    shape, classes = tuple(metadata.shape), len(metadata.classes)
    source: Model | nn.Module | None = None
    if metadata.model is not None:
        source = Model(**metadata.model | {"weights": None})
    if not (isinstance(source, Model) and source.is_built_in):
        source = model if model is not None else own_code.recall(weights_digest)
    if source is None:
        raise InputError(
            f"{last.path.parent} was trained with your own module, and a run folder holds no code. "
            "Name it with --model module:callable, or in Python pass one like it as model=."
        )

    inputs = replace(inputs_of(metadata.spec, metadata.is_published), folds=metadata.folds)
    encoder = networks.new_encoder(source, shape, seed=0)
    if metadata.adapter:
        encoder = with_adapter(encoder, metadata.adapter, inputs)
    trained = {}
    if SHARED in stored:
        base, own = encoder, None
        if metadata.on_features:
            base, inputs = nn.Identity(), metadata.features(inputs, encoder)
        if metadata.method:
            own_code.load_method(weights_digest)
            own = own_code.rebuilt(metadata.method, inputs)
        for name in stored.keys() - {ENCODER}:
            network = networks.classifier(
                base, inputs.shape, classes, 0, not metadata.has_head, own, metadata.link
            )
            trained[name] = stored[name].into(
                travelling_part(network) if name == SHARED else network
            )
    encoders = stored[ENCODER].into(encoder) if ENCODER in stored else None
    own_models, shared = trained.get(MODELS), trained.get(SHARED)
    return Result(report, RunModels(metadata, encoders, own_models, shared, held_out or {}, source))
