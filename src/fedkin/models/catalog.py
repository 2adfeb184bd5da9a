"""From a model's settings to its encoder."""

import logging
import math
from typing import Annotated, Literal

import torch
from pydantic import Field, field_validator
from torch import nn

from fedkin.core.settings import Count, Positive, Settings
from fedkin.core.text_rows import are_texts
from fedkin.errors import InputError, suggest
from fedkin.models import fixup, huggingface, resnet, small
from fedkin.models.layers import Norm
from fedkin.models.pooling import Pooling
from fedkin.models.published import Published, RunsEncoder, SentenceModel, TransformersModel
from fedkin.models.random_conv import RandomConvolutions
from fedkin.models.sentences import SentenceEncoder
from fedkin.models.size import refuse_too_large
from fedkin.models.trained import Standardize
from fedkin.models.tuned import Tuned
from fedkin.models.users.adapting import build_named

WIDTHS = {
    "linear": 0,
    "mlp": 128,
    "cnn": 32,
    "small-conv": 32,
    "resnet18": 64,
    "resnet20": 128,
    "resnet50": 64,
}
TRANSFORMERS, RANDOM_CONV = "transformers", "random-conv"
TUNING = {"tune_views": 3, "tune_patches": 16}
RESNETS = ("resnet18", "resnet50")
NAMES = (*WIDTHS, RANDOM_CONV, TRANSFORMERS)
log = logging.getLogger("fedkin")


class Model(Settings):
    """The encoder. Each stage adds the heads that it needs."""

    name: str = "linear"
    """linear, mlp, cnn, small-conv, resnet18, resnet20, resnet50, random-conv, or module:callable.

    With `weights`, leave it out: they say what it is, which may also be "transformers".
    """
    norm: Norm | None = None
    """batch, group, layer or none. Default: batch (resnet18, resnet50), layer (small-conv)."""
    stem: resnet.Stem = "small"
    """resnet18 and resnet50: 3 x 3 as in the papers, or 7 x 7 with pooling as on ImageNet."""
    width: Count | None = None
    """Units or channels in the first layer. Default: 128 (mlp, resnet20), 64 (ResNets), else 32.
    For random-conv, its kernels: 256, or 512 above 16 channels."""
    bottleneck: Count | None = None
    """mlp: units in a second hidden layer. Default: no such layer."""
    grid: Count = 4
    """small-conv: its last convolution's output is averaged down to at most grid x grid."""
    features: Annotated[int, Field(ge=0)] = 256
    """small-conv: units in its dense layer; 0 leaves that layer out."""
    weights: Annotated[str, Field(min_length=1)] | None = None
    """A Hugging Face name such as facebook/dinov2-small, a folder, or a safetensors file."""
    revision: Annotated[str, Field(pattern=r"^\w[\w./-]*$")] | None = None
    """For a Hugging Face name: a commit, a tag or a branch. A run records the commit."""
    digest: Annotated[str, Field(pattern=r"^[0-9a-f]{12,64}$")] | None = None
    """The SHA-256 of that file, or its first 12 digits or more. Other weights are then refused."""
    pooling: Pooling | None = None
    """transformers, resnet18 and resnet50: "class" alone; "patches", with their mean and deviation;
    or "depths", also with the image's centre and three earlier layers. Default: "depths" for auto
    on classes with frozen published weights, else "patches" for transformers, else "class".
    For texts, "class" is the sentence vector, and "depths" adds the hashed words."""
    tune_blocks: Annotated[int, Field(ge=0)] | None = None
    """transformers: [pretrain] and [finetune] train only this many last blocks, from cached
    activations. The untuned features stay beside theirs. It makes the run exact."""
    tune_views: Count | None = None
    """The fixed augmented views of each image that those blocks learn from. Default: 3."""
    tune_patches: Count | None = None
    """The patches of a view that a training step reads, drawn afresh each time. Default: 16."""
    architecture: str | None = None
    """transformers: the text of its config.json. Default: the one beside the weights."""
    mean: tuple[float, ...] | None = None
    """Subtracted from each channel, on a scale of 0 to 1. Default: the weights' or the sites'."""
    deviation: tuple[Positive, ...] | None = None
    """What each channel is then divided by."""

    @field_validator("name")
    @classmethod
    def _known(cls, name: str) -> str:
        if ":" in name:
            return name
        if name.strip().lower() not in NAMES:
            raise ValueError(
                f"there is no model named '{name}'. {suggest(name, [*WIDTHS, RANDOM_CONV])}"
            )
        return name.strip().lower()

    @property
    def is_built_in(self) -> bool:
        return self.name in NAMES

    @property
    def is_published(self) -> bool:
        """Whether no site's data has shaped its weights. A real site is told only their digest."""
        return bool(self.has_weights or self.digest)

    @property
    def has_weights(self) -> bool:
        """Whether this machine has all its weights, without any training."""
        return bool(self.weights) or self.name == RANDOM_CONV

    @property
    def is_for_colour(self) -> bool:
        """Whether grey images must be given three equal channels."""
        if len(self.mean or ()) == 3:
            return True
        published = self.published() if self.name.startswith("resnet") else None
        return bool(published and published.is_for_colour())

    def completed(self) -> "Model":
        """Returns these settings with what published weights say of themselves filled in."""
        published, given = self.published(), self.model_dump(exclude_unset=True)
        if published is None:
            return self
        given = TUNING | given if self.tune_blocks else given
        scaling = {k: v for k, v in published.preprocessing().items() if k in Model.model_fields}
        architecture = published.architecture() if self.is_built_in else {}
        if architecture is None and "name" not in given:
            raise InputError(
                f"{self.weights} is neither a transformers model with its config.json, nor a "
                "ResNet-18 or ResNet-50 as timm or torchvision has them. For another encoder, set "
                'model.name = "module:callable".'
            )
        if isinstance(published, TransformersModel | SentenceModel):
            if given.get("name", TRANSFORMERS) != TRANSFORMERS:
                raise InputError(f"{self.weights} is not a '{self.name}'. Remove model.name.")
            given["digest"] = self.digest or published.digest()
        if isinstance(published, TransformersModel):
            given["pooling"] = self.pooling or "patches"
            if not (published.processor_file() or self.mean or self.deviation):
                log.warning(
                    "No preprocessor_config.json lies beside %s, so images get the usual mean and "
                    "deviation of its family: %s and %s. If it was trained with others, add that "
                    "file, or set model.mean and model.deviation.",
                    *(published.path, list(scaling["mean"]), list(scaling["deviation"])),
                )
        if published.commit:
            given["revision"] = published.commit
        return Model(**(architecture or {}) | scaling | given)

    def scaling(self, shape: tuple[int, ...]) -> Standardize | None:
        """None leaves it to the sites to agree on one."""
        if self.mean is None and self.deviation is None:
            return None
        mean, deviation = self.mean or (0.0,), self.deviation or (1.0,)
        if {len(mean), len(deviation)} - {1, shape[0]}:
            raise InputError(f"model.mean and model.deviation need 1 or {shape[0]} values each.")
        broadcast = (-1, *[1] * (len(shape) - 1))
        return Standardize(*(torch.tensor(each).view(broadcast) for each in (mean, deviation)))

    def build(self, shape: tuple[int, ...]) -> nn.Module:
        """A new encoder for inputs of this shape."""
        encoder = self._as_given(shape)
        return Tuned(encoder, self.tune_blocks, shape) if self.tune_blocks else encoder

    def _as_given(self, shape: tuple[int, ...]) -> nn.Module:
        model, published = self.completed(), self.published()
        pools = model.pooling not in (None, "class") and model.name not in RESNETS
        if model.name != TRANSFORMERS and (pools or model.architecture):
            raise InputError(
                "model.pooling and model.architecture are for a transformers model, such as "
                f"facebook/dinov2-small, and this is '{model.name}'. Remove them. (resnet18 and "
                "resnet50 also take model.pooling.)"
            )
        found = published.digest() if published and (self.digest or published.commit) else ""
        if published and self.digest and not found.startswith(self.digest):
            raise InputError(
                f"The weights in {published.path} have the digest {found[: len(self.digest)]}, and "
                f"model.digest is {self.digest}. Remove model.digest if you meant to change them."
            )
        if are_texts(shape) or huggingface.is_for_text(model.architecture):
            return model._for_texts(shape, published)
        if isinstance(published, TransformersModel):
            return huggingface.pretrained(*model._for_transformers(shape), published.tensors())
        if isinstance(published, RunsEncoder) and model.name == TRANSFORMERS:
            tensors = published.network_tensors()
            return huggingface.pretrained(*model._for_transformers(shape), tensors)
        encoder = model._untrained(shape)
        if published:
            published.load_into(encoder, is_resnet=model.name in RESNETS)
        return encoder

    def published(self) -> Published | None:
        if self.weights is None:
            return None
        return Published.find(self.weights, self.revision, for_users_module=not self.is_built_in)

    def _for_texts(self, shape: tuple[int, ...], published: Published | None) -> nn.Module:
        if not (self.architecture and huggingface.is_for_text(self.architecture)):
            raise InputError(
                "Texts need a published sentence encoder. Set model.weights, for example to "
                '"sentence-transformers/all-MiniLM-L6-v2", and remove any model.name.'
            )
        if not are_texts(shape):
            raise InputError(
                "The model in model.weights is not an image encoder, but reads texts. Name their "
                "column in data.text, or choose another model."
            )
        for_images = ("mean", "deviation", "norm", "width", "tune_blocks")
        odd = [name for name in for_images if getattr(self, name)]
        if odd := odd + ["pooling"] * (self.pooling == "patches"):
            raise InputError(f"A sentence encoder is used as published. Remove model.{odd[0]}.")
        pooling = self.pooling or "class"
        if isinstance(published, SentenceModel | RunsEncoder):
            return published.sentence_encoder(self.architecture, pooling)
        return huggingface.untrained(self.architecture, pooling, SentenceEncoder)

    def _for_transformers(self, shape: tuple[int, ...]) -> tuple[str, Pooling]:
        if self.architecture is None:
            raise InputError("Name the transformers model in model.weights, and not in model.name.")
        if len(shape) != 3:
            raise InputError("The model in model.weights needs images. Use 'linear' or 'mlp'.")
        if self.norm or self.width:
            raise InputError("A transformers model has its own norm and width. Remove those.")
        return self.architecture, self.pooling or "class"

    def _untrained(self, shape: tuple[int, ...]) -> nn.Module:
        if not self.is_built_in:
            return build_named(self.name, shape)
        if self.name == TRANSFORMERS:
            return huggingface.untrained(*self._for_transformers(shape))
        refuse_too_large(lambda: self._built_in(shape), "model.width, model.features or data.size")
        return self._built_in(shape)

    def _built_in(self, shape: tuple[int, ...]) -> nn.Module:
        if self.name in ("linear", "resnet20", RANDOM_CONV) and self.norm not in (None, "none"):
            raise InputError(f"The model '{self.name}' has no normalisation. Remove model.norm.")
        if self.name == RANDOM_CONV:
            if len(shape) != 2:
                raise InputError(f"The model '{self.name}' needs data.kind = \"signals\".")
            return RandomConvolutions(shape, self.width)
        width = self.width or WIDTHS[self.name]
        if self.name == "linear":
            return small.linear()
        if self.name == "mlp":
            return small.mlp(math.prod(shape), width, self.bottleneck or 0, self.norm or "none")
        if self.name == "small-conv" and len(shape) == 2:
            return small.small_conv_1d(shape, width, self.norm or "layer", self.grid, self.features)
        if len(shape) != 3:
            raise InputError(f"The model '{self.name}' needs images. Use 'linear' or 'mlp'.")
        if self.name == "cnn":
            return small.cnn(shape, width, self.norm or "none")
        if self.name == "small-conv":
            return small.small_conv(shape, width, self.norm or "layer", self.grid, self.features)
        if self.name == "resnet20":
            return fixup.resnet20(shape[0], width)
        depth: Literal[18, 50] = 18 if self.name == "resnet18" else 50
        norm, pooling = self.norm or "batch", self.pooling or "class"
        return resnet.resnet(depth, shape[0], width, norm, self.stem, pooling)


def count_features(encoder: nn.Module, shape: tuple[int, ...]) -> int:
    """The size of the encoder's output, found by trying it. Refuses one that does not fit."""
    like = next(encoder.parameters(), torch.zeros(()))
    try:
        with torch.no_grad():
            output = encoder.eval()(torch.zeros(2, *shape, dtype=like.dtype, device=like.device))
    except Exception as error:  # a user's module can fail in any way
        raise InputError(f"The model fails on inputs of shape {list(shape)}: {error}") from error
    if not isinstance(output, torch.Tensor) or output.ndim != 2 or len(output) != 2:
        found = list(output.shape) if isinstance(output, torch.Tensor) else type(output).__name__
        raise InputError(
            f"The model must return one vector an example, but for 2 examples it gave {found}."
        )
    return output.shape[1]
