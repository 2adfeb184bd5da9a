"""A published transformer cut in two: a trunk that stays frozen, and last blocks that are tuned."""

import copy
import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor, nn

from fedkin.errors import InputError
from fedkin.models.huggingface import HuggingFaceEncoder
from fedkin.models.pooling import Depth, PoolingEncoder, Source, Tokens, last_depth
from fedkin.models.trained import Trained

TUNABLE = (
    "clip_vision_model",
    "dinov2",
    "dinov2_with_registers",
    "ijepa",
    "siglip_vision_model",
    "vit",
    "vit_mae",
    "vit_msn",
)
"""The families whose blocks read nothing but tokens, and so can run on any of an image's."""
LARGEST_HALF = torch.finfo(torch.float16).max


class Trunk(nn.Module):
    """Gives an image's activations: the tokens that enter the last blocks, in half precision."""

    def __init__(self, published: HuggingFaceEncoder, tuned_blocks: int) -> None:
        super().__init__()
        self.network, self.options = copy.deepcopy(published.network), published.options
        self.architecture = published.architecture
        del _blocks_of(self.network)[-tuned_blocks:]

    def forward(self, images: Tensor) -> Tensor:
        with _activations_after(_blocks_of(self.network)[-1]) as found:
            self.network(pixel_values=images, **self.options)
        return found[0]

    def extra_repr(self) -> str:
        return f"architecture={self.architecture}"


class LastBlocks(nn.Module):
    """A copy of the last blocks, which is the encoder that a method tunes. It reads activations."""

    def __init__(self, published: HuggingFaceEncoder, count: int, shape: tuple[int, ...]) -> None:
        super().__init__()
        network, blocks = published.network, _blocks_of(published.network)
        *_, norm = (layer for layer in network.children() if isinstance(layer, nn.LayerNorm))
        self.blocks, self.norm = blocks[-count:], norm
        own = {id(tensor): name for name, tensor in network.named_parameters()}
        self.saved_names = {
            name: published.saved_names.get(own[id(tensor)], own[id(tensor)])
            for name, tensor in self.named_parameters()
        }
        """The published name of each tensor."""
        self.blocks, self.norm = copy.deepcopy(self.blocks), copy.deepcopy(norm)

        with torch.no_grad(), _activations_after(blocks[0]) as found:
            published.eval()(torch.zeros(1, *shape))
        self.shape = tuple(found[0].shape[1:])
        """That of one image's activations."""
        self.pooling, self.size, side = published.pooling, shape[1:], network.config.patch_size
        self.leading = self.shape[0] - (shape[1] // side) * (shape[2] // side)
        """The class and register tokens, which stand before the patches."""
        takes_mask = "attention_mask" in inspect.signature(blocks[0].forward).parameters
        self.options = {"attention_mask": None} if takes_mask else {}
        features = self.shape[1] * (3 if self.leading else 2)
        self.standardize = nn.BatchNorm1d(features, affine=False, momentum=1.0)
        """For training only. Published features have a large mean in common, and the blocks would
        otherwise spend their few steps on removing it, and much else with it."""

    def forward(self, tokens: Tensor) -> Tensor:
        """Takes any of the patches, in any order. So its pooling has no centre."""
        parts = last_depth("patches", None, self.outputs(tokens), self.leading, self.size)
        return self.standardize(torch.cat(parts, 1))

    def depth(self, tokens: Tensor) -> Depth:
        """Takes all of an image's tokens, and pools them as the published encoder does."""
        return last_depth(self.pooling, None, self.outputs(tokens), self.leading, self.size)

    def outputs(self, tokens: Tensor) -> Tensor:
        tokens = tokens.to(self.norm.weight.dtype)
        for block in self.blocks:
            tokens = block(tokens, **self.options)
        return self.norm(tokens)


class Tuned(PoolingEncoder):
    """A published encoder with a second, tuned copy of its last blocks.

    The copy's features are the first depth. All the published ones follow as they were, so that
    a head can weigh the two.
    """

    taught: Tensor
    """The share of the labels that the blocks have learnt from. See `site.activations.taught`."""

    def __init__(self, published: nn.Module, count: int, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.published = _tunable(published, count)
        self.pooling = self.published.pooling
        self.tuned = LastBlocks(self.published, count, shape)
        self.register_buffer("taught", torch.zeros(()))

    def tokens(self, images: Tensor, every_layer: bool = True) -> Tokens:
        return self.published.tokens(images)

    def sources(self, tokens: Tokens) -> list[Source]:
        last_frozen = tokens.layers[-len(self.tuned.blocks) - 1]
        tuned = self.tuned.outputs(_as_cached(last_frozen.tokens))
        return [Source(None, tuned, self.tuned.leading), *self.published.sources(tokens)]

    def trunk(self) -> Trunk:
        return Trunk(self.published, len(self.tuned.blocks))


def with_blocks(encoders: Trained, blocks: Trained, taught: float) -> Trained:
    """Returns a `Tuned` encoder with new last blocks, which learnt from that share of labels."""
    weights = copy.copy(encoders.weights)
    weights.params = weights.params | {f"tuned.{n}": t for n, t in blocks.weights.params.items()}
    weights.buffers = weights.buffers | {"taught": weights.buffers["taught"].clamp(min=taught)}
    return replace(encoders, weights=weights)


def taught_share(encoders: Trained) -> float:
    """Returns `Tuned.taught`, or 0 for another encoder."""
    layers = encoders.architecture.named_modules()
    path = next((f"{path}.".lstrip(".") for path, m in layers if isinstance(m, Tuned)), None)
    return 0.0 if path is None else float(encoders.weights.buffers[f"{path}taught"][0])


def _tunable(encoder: nn.Module, count: int) -> HuggingFaceEncoder:
    if not (
        isinstance(encoder, HuggingFaceEncoder) and encoder.network.config.model_type in TUNABLE
    ):
        families = ", ".join(name.removesuffix("_vision_model") for name in TUNABLE)
        raise InputError(
            f"model.tune_blocks needs a published transformer of one of the families {families}, "
            'such as model.weights = "facebook/dinov2-small". To train all of another encoder, '
            "remove it, and name a pretrain.method such as fedsc."
        )
    if count >= (blocks := len(_blocks_of(encoder.network))):
        raise InputError(
            f"model.tune_blocks is {count}, and the encoder has {blocks}, of which at least one "
            "must stay frozen. Lower it, or remove it to train the whole encoder."
        )
    return encoder


def _blocks_of(network: nn.Module) -> nn.ModuleList:
    return next(layer for layer in network.modules() if isinstance(layer, nn.ModuleList))


def _as_cached(tokens: Tensor) -> Tensor:
    return tokens.clamp(-LARGEST_HALF, LARGEST_HALF).half()


@contextmanager
def _activations_after(block: nn.Module) -> Iterator[list[Tensor]]:
    """Yields a list that gets the block's output, rounded as the cache holds it."""
    found: list[Tensor] = []

    def note(block: nn.Module, inputs: object, tokens: Tensor) -> None:
        found.append(_as_cached(tokens))

    with block.register_forward_hook(note):
        yield found
