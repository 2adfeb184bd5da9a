"""Published weights: finding them, what they are for, and how their images were prepared.

Three layouts are known: a ResNet as timm or torchvision has it, a `transformers` model, and the
encoder of a finished run.
"""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from fedkin.core.state import Values, from_bytes, under
from fedkin.errors import InputError
from fedkin.models import hub, huggingface

IMAGENET: Values = {
    "input_size": [3, 224, 224],
    "crop_pct": 0.875,
    "interpolation": "bilinear",
    "mean": [0.485, 0.456, 0.406],
    "std": [0.229, 0.224, 0.225],
}
BICUBIC = 3  # Pillow's number for it
CONVNEXT_STRETCHES_FROM = 384
UNSUPPORTED = ("do_flip_channel_order", "include_top", "rescale_offset")

HUB_NAME = re.compile(r"[\w-]+/[\w.-]+")
RUNS_ENCODER = "encoder.safetensors"
RESNET_MARK = "layer4.1.conv2.weight"
# timm's other ResNets may have the same tensors, and yet other strides, pooling or norms.
PLAIN_RESNET = re.compile(r"((tv|ssl|swsl|gluon)_)?resnet(18|50)(_v1b)?")


def from_timm(config: Mapping[str, Any]) -> Values:
    """Reads the `pretrained_cfg` of timm's config.json."""
    return {
        "size": config["input_size"][-1],
        "crop": min(1, config["crop_pct"]),
        "interpolation": "bicubic" if config["interpolation"] == "bicubic" else "bilinear",
        "mean": tuple(config["mean"]),
        "deviation": tuple(config["std"]),
    }


def from_transformers(processor: Mapping[str, Any], model: Mapping[str, Any]) -> Values:
    """Reads preprocessor_config.json. What it leaves out is the model's size, and ImageNet's."""
    for step in UNSUPPORTED:
        if processor.get(step):
            raise ValueError(f"it asks for {step}, which fedkin does not do")
    size, crop = _framing(processor, model.get("image_size", 224))
    channels = model.get("num_channels", 3)
    mean, deviation = [0.0], [1.0]
    if processor.get("do_normalize", True):
        mean = _as_list(processor.get("image_mean", IMAGENET["mean"]))[:channels]
        deviation = _as_list(processor.get("image_std", IMAGENET["std"]))[:channels]
    # fedkin's pixels run from 0 to 1, and a processor's from 0 to this.
    white = 255.0
    if processor.get("do_rescale", True):
        white = round(255 * processor.get("rescale_factor", 1 / 255), 9)

    def by_channel(values: list[float]) -> tuple[float, ...]:
        return tuple(value / white for value in values) * (channels // len(values))

    settings = {
        "size": size,
        "crop": crop,
        "interpolation": "bicubic" if processor.get("resample") == BICUBIC else "bilinear",
        "mean": by_channel(mean),
        "deviation": by_channel(deviation),
    }
    return settings | ({"channels": 1} if channels == 1 else {})


def _framing(processor: Mapping[str, Any], own_size: Any) -> tuple[int, float | None]:
    """Returns the side that the model gets, and the share of the shorter side that is kept."""
    size = processor.get("size") or own_size
    side = _side(size)
    if processor.get("crop_pct") and side < CONVNEXT_STRETCHES_FROM:
        return side, min(1, processor["crop_pct"])
    if processor.get("do_center_crop") and processor.get("crop_size"):
        kept = _side(processor["crop_size"])
        return kept, min(1, kept / side)
    keeps_proportions = isinstance(size, dict) and "shortest_edge" in size
    return side, 1.0 if keeps_proportions and not processor.get("crop_pct") else None


def _side(size: Any) -> int:
    if isinstance(size, dict):
        return int(size.get("shortest_edge") or size["height"])
    return int(_as_list(size)[0])


def _as_list(given: Any) -> list[Any]:
    return given if isinstance(given, list) else [given]


@dataclass(frozen=True)
class Published:
    """A safetensors file of weights, with whatever timm's config.json beside it says."""

    path: Path

    @staticmethod
    def find(name: str, for_users_module: bool = False) -> "Published":
        """Finds a safetensors file, a folder that holds one, or a Hugging Face name."""
        path = Path(name).expanduser()
        if is_hub_name(name) and not path.exists():
            path = hub.fetch(name)
        elif path.is_dir():
            is_run = (path / RUNS_ENCODER).exists() and not (path / hub.WEIGHTS).exists()
            path /= RUNS_ENCODER if is_run else hub.WEIGHTS
        if not path.is_file():
            raise InputError(f"model.weights: there is no file {path}.")
        found = Published(path)
        with found._opened() as file:
            if "layout" in (file.metadata() or {}):
                return RunsEncoder(path)
        if not for_users_module and not found._resnet_prefixes():
            config = found._beside(hub.CONFIG)
            if "model_type" in config:
                return TransformersModel(path)
        return found

    def architecture(self) -> Values | None:
        """Returns the settings of the built-in model that the weights are for, if there is one."""
        prefixes = self._resnet_prefixes()
        if not prefixes:
            return None
        shapes = under(prefixes[0], self._shapes())
        width, _, kernel, _ = shapes["conv1.weight"]
        name = "resnet50" if "layer1.0.conv3.weight" in shapes else "resnet18"
        return {"name": name, "width": width, "stem": "imagenet" if kernel == 7 else "small"}

    def preprocessing(self) -> Values:
        """Returns settings of [data] and [model]. A ResNet without a config.json has ImageNet's."""
        is_for_imagenet = (self.architecture() or {}).get("stem") == "imagenet"
        with self._reading(hub.CONFIG):
            known = IMAGENET if is_for_imagenet else {}
            known = known | self._beside(hub.CONFIG).get("pretrained_cfg", {})
            return from_timm(known) if known else {}

    def is_for_colour(self) -> bool:
        """Says whether a ResNet with these weights takes colour images, as published ones do."""
        return True

    def digest(self) -> str:
        with self.path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def tensors(self) -> dict[str, Tensor]:
        return safetensors.torch.load_file(self.path)

    def load_into(self, encoder: nn.Module, is_resnet: bool) -> None:
        """Fills the encoder from the file, or from one named part of it such as `backbone.`.

        Every tensor of that part must find its place, but for a ResNet's classifier.
        """
        stored, names = self.tensors(), huggingface.stable_names(encoder)
        needed = {names.get(name, name): t for name, t in encoder.state_dict().items()}
        counters = {name: t for name, t in needed.items() if name.endswith("num_batches_tracked")}
        prefixes = _prefixes(stored, needed.keys() - counters.keys())
        if is_resnet:
            self._refuse_other_resnets()
            prefixes = prefixes or self._resnet_prefixes()
        if len(prefixes) > 1 and "" not in prefixes:
            raise InputError(
                f"{self.path} holds several encoders, under {' and '.join(prefixes)} "
                "Save the one that you want to a file of its own."
            )
        stored = counters | under(prefixes[0] if prefixes else "", stored)
        if is_resnet:
            stored = {name: tensor for name, tensor in stored.items() if not name.startswith("fc.")}
        for name in sorted(stored.keys() | needed.keys()):
            has, needs = (
                list(each[name].shape) if name in each else "absent" for each in (stored, needed)
            )
            if has != needs:
                raise InputError(
                    f"The weights in {self.path} do not fit the model: '{name}' is {has} in the "
                    f"file, and {needs} in the model."
                )
        encoder.load_state_dict({own: stored[names.get(own, own)] for own in encoder.state_dict()})

    def _refuse_other_resnets(self) -> None:
        config = self._beside(hub.CONFIG)
        name = str(config.get("architecture", "resnet18"))
        if not PLAIN_RESNET.fullmatch(name) or config.get("model_args"):
            raise InputError(
                f"The config.json beside {self.path} describes '{name}', which is not the plain "
                'ResNet that fedkin builds. Build it yourself, with model.name = "module:callable".'
            )

    def _resnet_prefixes(self) -> list[str]:
        return _prefixes(self._shapes(), {"conv1.weight", RESNET_MARK})

    def _shapes(self) -> dict[str, list[int]]:
        with self._opened() as file:
            return {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118

    def _beside(self, name: str) -> Values:
        path = self.path.with_name(name)
        with self._reading(name):
            return dict(json.loads(path.read_bytes()).items()) if path.exists() else {}

    @contextmanager
    def _reading(self, name: str) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except (OSError, ValueError, LookupError, TypeError, AttributeError, ArithmeticError) as e:
            raise InputError(f"Cannot read {self.path.with_name(name)}: {e}.") from e

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        try:
            with safe_open(self.path, "pt") as file:
                yield file
        except (OSError, SafetensorError) as error:
            raise InputError(
                f"{self.path} is not a safetensors file ({error}). A pickled checkpoint can run "
                "code, so none is read: convert it with safetensors.torch.save_file."
            ) from error


class TransformersModel(Published):
    """Weights that `transformers` saved, beside their config.json and preprocessor_config.json."""

    def architecture(self) -> Values:
        with self._reading(hub.CONFIG):
            described = huggingface.architecture_in(self._beside(hub.CONFIG))
        return {"name": "transformers", "architecture": described}

    def preprocessing(self) -> Values:
        model = json.loads(self.architecture()["architecture"])
        with self._reading(hub.PROCESSOR):
            return from_transformers(self._beside(hub.PROCESSOR), model)


class RunsEncoder(Published):
    """The encoder.safetensors of a finished run, which describes itself."""

    def architecture(self) -> Values | None:
        model = self._metadata()["model"]
        # The digest was that of the weights from which that run started.
        return model and {k: v for k, v in model.items() if v is not None and k != "digest"}

    def preprocessing(self) -> Values:
        about = self._metadata()
        with self._opened() as file:
            settings: Values = {
                name: tuple(file.get_tensor(name).flatten().tolist())
                for name in ("mean", "deviation")
            }
        if len(about["shape"]) == 3:
            channels, _, size = about["shape"]
            settings |= {name: about["reading"][name] for name in ("crop", "interpolation")}
            settings |= {"size": size} | ({"channels": channels} if channels in (1, 3) else {})
        return settings

    def is_for_colour(self) -> bool:
        return self.preprocessing().get("channels") == 3

    def tensors(self) -> dict[str, Tensor]:
        values = from_bytes(self.path.read_bytes(), "cpu")
        if values["weights"].width > 1:
            raise InputError(f"{self.path} holds a model for each site, and not one encoder.")
        held = [*values["weights"].items(), *values.get("frozen", {}).items()]
        return {name: tensor[0] for name, tensor in held}

    def _metadata(self) -> Values:
        with self._opened() as file, self._reading(self.path.name):
            return json.loads(file.metadata()["layout"])["about"]["json"]


def is_hub_name(name: str) -> bool:
    return bool(HUB_NAME.fullmatch(name)) and not name.endswith(
        (".safetensors", ".pt", ".pth", ".bin")
    )


def _prefixes(stored: Values, needed: set[str]) -> list[str]:
    """Returns each prefix, such as "" or "backbone.", under which all the needed names stand."""
    one = min(needed, default="")
    found = (name.removesuffix(one) for name in stored if f".{name}".endswith(f".{one}"))
    return sorted(prefix for prefix in found if all(prefix + name in stored for name in needed))
