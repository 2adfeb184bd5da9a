"""What is stored beside a run's weights."""

from dataclasses import dataclass, field, replace

from torch import nn

from fedkin.core.devices import Precision
from fedkin.core.releases import Common, Inputs
from fedkin.core.state import Values
from fedkin.data import Federation
from fedkin.data.inputs import InputSpec
from fedkin.data.readers.tables.columns import Columns
from fedkin.models import Model
from fedkin.models.users.links import Link
from fedkin.runs.stage_plan import features_of
from fedkin.store.reading import options_from


@dataclass(frozen=True)
class ModelMetadata:
    """Model metadata is what is needed, beside the weights, to use a run's models."""

    sites: list[str]
    classes: list[str]
    shape: list[int]
    model: Values | None
    """The settings of a built-in model. A user's own code is never loaded from a run folder."""
    reading: Values
    """How the sites' files were read."""
    columns: list[Values] | None
    """For tables."""
    on_features: bool = False
    """Whether the sites' models are heads that read the encoder's features."""
    has_head: bool = True
    method: Values | None = None
    """The method whose own network the models have. None for a linear head."""
    link: Link | None = None
    """How a user's classifier ends, if not in a logit for each class."""
    split_by_record: bool = False
    """Whether examples were held out by record, as under [privacy]."""
    adapter: Values | None = None
    """The method whose module follows a frozen encoder, if pretraining was on its features."""
    ranges: list[Values] | None = None
    """For vectors with wild values or large offsets."""
    temperature: float = 1.0
    """What a site's model divides its logits by, so that its probabilities are calibrated."""

    is_published: bool = False
    """Whether the encoder started from published weights."""
    folds: int = 5
    """The folds of the second stage, for each of which its network may hold a model."""
    common: Values | None = None
    """What the server knew of the examples, if nothing exact left the sites."""
    precision: Precision = "float32"
    """That in which a frozen encoder was to embed, as it then does for new examples. Here "auto"
    is the quickest that a machine has."""
    grid: list[int] = field(default_factory=list)
    """The shape of an image's patches, if the sites' models read them."""

    @classmethod
    def of(cls, federation: Federation, model: Model | None) -> "ModelMetadata":
        load_info, is_built_in = federation.load_info, model and model.is_built_in
        return cls(
            federation.names,
            list(federation.classes),
            list(federation.shape),
            model.model_dump(mode="json", exclude={"weights"}) if model and is_built_in else None,
            load_info.reading.stored(),
            load_info.columns.columns if load_info.columns else None,
            split_by_record=load_info.by_record,
            ranges=load_info.ranges,
            is_published=bool(model and model.is_published),
            common=load_info.common.as_json() if load_info.common else None,
        )

    @property
    def spec(self) -> InputSpec:
        """How the run prepared its inputs."""
        options = options_from(self.reading)
        columns = Columns(self.columns) if self.columns else None
        common = Common.from_json(self.common) if self.common else None
        classes, shape = tuple(self.classes), tuple(self.shape)
        spec = InputSpec(classes, shape, options, columns, self.ranges, common)
        return replace(spec, options=spec.modality.reading(options))

    def of_inputs(self, spec: InputSpec) -> "ModelMetadata":
        """Returns the same for a model that reads such inputs."""
        return replace(
            self,
            classes=list(spec.classes),
            shape=list(spec.shape),
            columns=spec.columns.columns if spec.columns else None,
            ranges=spec.ranges,
            common=spec.common.as_json() if spec.common else None,
        )

    def features(self, inputs: Inputs, encoder: nn.Module) -> Inputs:
        """The form of what the sites' heads read, given that of the examples."""
        return replace(features_of(inputs, encoder), grid=tuple(self.grid))

    @property
    def is_users_model(self) -> bool:
        return self.model is None
