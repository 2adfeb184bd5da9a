"""Encoders from the `transformers` library, which takes seconds to import and so is late.

An architecture is the text of a config.json. It may come from a run folder or from a server, so it
is treated as data: see `_configured`.
"""

import dataclasses
import inspect
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from fedkin.errors import InputError
from fedkin.models.pooling import Layer, Pooling, PoolingEncoder, Tokens, as_tokens

# These build their network with another package, which can fetch code or open files.
NOT_SELF_CONTAINED = frozenset({"timm_backbone", "timm_wrapper", "dinat"})
IMAGE_HALVES = {"clip": "clip_vision_model", "siglip": "siglip_vision_model"}
IMAGE_HALF = "vision_model."
"""Every version reads such a half under this prefix, and only the later ones without it."""
# Settings of a classifier, or of how the files were made. They say nothing of the encoder.
UNUSED = ("id2label", "label2id", "architectures", "transformers_version", "_name_or_path")
# Self-supervised BEiT has no such layer. transformers then leaves it a plain normalisation.
OPTIONAL = ("pooler.layernorm.weight", "pooler.layernorm.bias")
PATCH = 14
"""The side of DINOv2's patches, in pixels."""
RECIPE = "sentence_recipe"
"""The entry that a sentence encoder's architecture has beside its config."""


class TransformersEncoder(PoolingEncoder):
    """A `transformers` network, which is stored under its published tensor names."""

    def __init__(self, network: Any, architecture: str, pooling: Pooling) -> None:
        super().__init__()
        self.network, self.architecture, self.pooling = network, architecture, pooling
        self.saved_names = _saved_names(network)

    def extra_repr(self) -> str:
        return f"pooling={self.pooling}, architecture={self.architecture}"


Encoder = TypeVar("Encoder", bound=TransformersEncoder)


class HuggingFaceEncoder(TransformersEncoder):
    """A `transformers` network whose tokens, or feature maps, are pooled to one vector an image."""

    def __init__(self, network: Any, architecture: str, pooling: Pooling) -> None:
        if hasattr(getattr(network, "pooler", None), "dense"):
            network.pooler = None  # ViT's is a pretraining head, and most files leave it out
        super().__init__(network, architecture, pooling)
        self.options: dict[str, bool] = {}
        if "interpolate_pos_encoding" in inspect.signature(network.forward).parameters:
            self.options["interpolate_pos_encoding"] = True  # for sizes other than its own

    def tokens(self, images: Tensor, every_layer: bool = True) -> Tokens:
        options: dict[str, Any] = dict(self.options)
        if every_layer:
            options["output_hidden_states"] = True
        if every_layer and self.network.config.model_type == "vit_mae":  # or it shuffles patches
            order = torch.arange(self._patches(images), dtype=torch.float32, device=images.device)
            options["noise"] = order.expand(images.shape[0], -1)
        output = self.network(pixel_values=images, **options)
        # The first hidden state is the first layer's input, and the last lacks the final norm.
        inner = output.hidden_states[1:-1] if every_layer else ()
        if every_layer and self.network.config.model_type == "hiera":  # whose own are not by row
            inner = [grid.flatten(1, 2) for grid in output.reshaped_hidden_states[1:-1]]
        outputs = [*inner, output.last_hidden_state]
        pooled = getattr(output, "pooler_output", None)
        summary = None if pooled is None else pooled.flatten(1)
        return Tokens([self._layer(each, images) for each in outputs], images.shape[2:], summary)

    def _layer(self, output: Tensor, images: Tensor) -> Layer:
        if output.ndim == 4 or not isinstance(getattr(self.network.config, "patch_size", ""), int):
            return Layer(as_tokens(output))
        return Layer(output, max(0, output.shape[1] - self._patches(images)))

    def _patches(self, images: Tensor) -> int:
        side: int = self.network.config.patch_size
        return (images.shape[2] // side) * (images.shape[3] // side)


def stable_names(module: nn.Module) -> dict[str, str]:
    """Maps the names of a module's tensors to those in published files, where the two differ.

    transformers renames its layers from one version to the next, and goes on reading the published
    names. So those are the ones to store, and to send to a site.
    """
    names: dict[str, str] = {}
    for path, layer in module.named_modules():
        if isinstance(layer, TransformersEncoder):
            prefix = f"{path}.network.".lstrip(".")
            names |= {prefix + own: prefix + saved for own, saved in layer.saved_names.items()}
        elif saved_names := getattr(layer, "saved_names", None):  # a copy of some of its layers
            names |= {f"{path}.{own}": f"{path}.{saved}" for own, saved in saved_names.items()}
    return names


def as_built(module: nn.Module, stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Renames stored tensors, [models, ...], to those of a module: the inverse of `stable_names`.

    The published names themselves can change with the library's version, as CLIP's did. Its own
    loading knows the earlier ones.
    """
    own_names = {stable: own for own, stable in stable_names(module).items()}
    tensors = {own_names.get(name, name): tensor for name, tensor in stored.items()}
    for path, layer in module.named_modules():
        if not isinstance(layer, TransformersEncoder):
            continue
        prefix, needed = f"{path}.network.".lstrip("."), layer.network.state_dict().keys()
        found = {n.removeprefix(prefix): t for n, t in stored.items() if n.startswith(prefix)}
        if not found or found.keys() == {layer.saved_names.get(name, name) for name in needed}:
            continue
        dtype = next(t.dtype for t in found.values() if t.is_floating_point())
        loaded = []
        for at in range(max(map(len, found.values()))):
            one = {n: t[at % len(t)] for n, t in found.items()}  # a frozen tensor stands once
            model = pretrained(layer.architecture, layer.pooling, one, type(layer))
            loaded.append(model.network.to(dtype).state_dict())
        tensors = {name: t for name, t in tensors.items() if not name.startswith(prefix)}
        tensors |= {prefix + name: torch.stack([own[name] for own in loaded]) for name in needed}
    return tensors


def architecture_in(config: Mapping[str, Any]) -> str:
    """Returns the part of a config.json that describes the image encoder."""
    if half := IMAGE_HALVES.get(config["model_type"]):
        config = {**config.get("vision_config", {}), "model_type": half}
    return json.dumps({key: config[key] for key in sorted(config) if key not in UNUSED})


def text_architecture_in(config: Mapping[str, Any], recipe: Mapping[str, Any]) -> str:
    """Does the same for a sentence encoder. Its class brings older settings up to date."""
    if "AutoModel" in config.get("auto_map", {}):
        raise InputError(
            "This encoder comes with code of its own, and fedkin runs none. If transformers' own "
            f"'{str(config['model_type'])[:100]}' is the same network, remove auto_map from its "
            "config.json."
        )
    with building():
        _, kind = _text_classes(config["model_type"])
        current = json.loads(kind.from_dict(dict(config)).to_json_string(use_diff=False))
    kept = {*_fields_of(kind), "model_type"}
    return json.dumps(
        {key: current[key] for key in sorted(kept & current.keys())} | {RECIPE: recipe}
    )


def is_for_text(architecture: str | None) -> bool:
    return f'"{RECIPE}"' in (architecture or "")


def takes_any_size(architecture: str | None) -> bool:
    """Whether it is DINOv2, which was trained to give small crops the features of their image."""
    config = json.loads(architecture or "{}")
    return config.get("model_type", "").startswith("dinov2") and config.get("patch_size") == PATCH


def untrained(
    architecture: str,
    pooling: Pooling,
    wrapper: type[Encoder] = HuggingFaceEncoder,  # type: ignore[assignment]
) -> Encoder:
    with building():
        kind, config = _configured(architecture)
        return wrapper(kind(config), architecture, pooling)


def pretrained(
    architecture: str,
    pooling: Pooling,
    tensors: dict[str, Tensor],
    wrapper: type[Encoder] = HuggingFaceEncoder,  # type: ignore[assignment]
) -> Encoder:
    """Returns the encoder with published tensors. Those of a classifier are set aside."""
    with building():
        kind, config = _configured(architecture)
        is_half = config.model_type in IMAGE_HALVES.values()
        if is_half and not any(name.startswith(IMAGE_HALF) for name in tensors):
            tensors = {IMAGE_HALF + name: tensor for name, tensor in tensors.items()}
        network, loading = kind.from_pretrained(
            None,
            config=config,
            state_dict=tensors,
            dtype=torch.float32,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )
        encoder = wrapper(network, architecture, pooling)
    unfilled = {*loading["missing_keys"]} - {*OPTIONAL}
    unfilled |= {name for name, *_ in loading["mismatched_keys"]}
    # Counters and tables of indices are not learnt, and the library fills them in.
    learnt = (name for name, t in network.state_dict().items() if t.is_floating_point())
    if lacking := [name for name in learnt if name in unfilled]:
        raise InputError(
            f"The weights do not fit the model in their config.json: '{lacking[0]}' is absent, or "
            "has another shape."
        )
    return encoder


def saved_processor(folder: Path) -> dict[str, Any]:
    """Returns the settings of the image processor in a folder, from whichever file holds them."""
    from transformers import ImageProcessingMixin

    return ImageProcessingMixin.get_image_processor_dict(folder, local_files_only=True)[0]


def _saved_names(network: Any) -> dict[str, str]:
    """Returns the name under which transformers would save each tensor that it has renamed."""
    with building():  # it is not public, so a later version may move it
        from transformers.core_model_loading import revert_weight_conversion

    network._weight_conversions = None  # those of its class, and not of the file that it came from
    tensors = network.state_dict()
    own = {id(tensor): name for name, tensor in tensors.items()}
    saved = revert_weight_conversion(network, tensors)
    return {own[id(t)]: name for name, t in saved.items() if own.get(id(t), name) != name}


def _configured(architecture: str) -> tuple[Any, Any]:
    """Returns the network's class and its config, neither of which can load anything else.

    The class is one of the library's own encoders. The config keeps only that class's own fields,
    and so no `auto_map`, `attn_implementation` or `quantization_config`, which name code.
    """
    from transformers import CONFIG_MAPPING, MODEL_MAPPING
    from transformers.models.auto import modeling_auto

    given = json.loads(architecture)
    name = given["model_type"]
    if RECIPE in given:
        network, kind = _text_classes(name)
        config = kind(**{key: given[key] for key in _fields_of(kind) & given.keys()})
        config.use_cache = False
        return network, config
    for_images = {
        *modeling_auto.MODEL_FOR_IMAGE_MAPPING_NAMES,
        *modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
        *IMAGE_HALVES.values(),
    }
    if name not in for_images - NOT_SELF_CONTAINED or CONFIG_MAPPING[name].sub_configs:
        raise InputError(
            f"'{str(name)[:100]}' is not an image encoder that transformers builds by itself, and "
            'fedkin runs no code that comes with a model. Use model.name = "module:callable".'
        )
    kind = CONFIG_MAPPING[name]
    own = _fields_of(kind)
    settings = {key: value for key, value in given.items() if key in own}
    if "mask_ratio" in own:
        settings["mask_ratio"] = 0.0  # a masked autoencoder would drop patches at random
    return MODEL_MAPPING[kind], kind(**settings)


def _text_classes(name: str) -> tuple[Any, Any]:
    """Returns the classes of a network that turns tokens into vectors, and of its config."""
    from transformers import CONFIG_MAPPING, MODEL_FOR_TEXT_ENCODING_MAPPING, MODEL_MAPPING
    from transformers.models.auto import modeling_auto

    for_text = {
        *modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
        *modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    }
    if name in modeling_auto.MODEL_FOR_TEXT_ENCODING_MAPPING_NAMES:  # T5 without its decoder
        mapping = MODEL_FOR_TEXT_ENCODING_MAPPING
    elif name in for_text - {*modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES}:
        mapping = MODEL_MAPPING
    else:
        mapping = None
    if mapping is None or CONFIG_MAPPING[name].sub_configs:
        raise InputError(
            f"'{str(name)[:100]}' is not an encoder of text that transformers builds by itself, "
            "and fedkin runs no code that comes with a model."
        )
    return mapping[CONFIG_MAPPING[name]], CONFIG_MAPPING[name]


def _fields_of(config: Any) -> set[str]:
    """The settings that a class of config adds to those of every model, and is_causal."""
    from transformers import PreTrainedConfig

    own, general = (
        {f.name for f in dataclasses.fields(each)} for each in (config, PreTrainedConfig)
    )
    return own - general | {"is_causal"}


@contextmanager
def building() -> Iterator[None]:
    """Keeps the library's progress bars and loading reports out of the terminal."""
    from transformers.utils import logging

    level, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # a config can hold anything
        raise InputError(
            f"transformers cannot build this encoder: {type(error).__name__}: {error}"
        ) from error
    finally:
        logging.set_verbosity(level)
        if had_bars:
            logging.enable_progress_bar()
