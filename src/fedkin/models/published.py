"""Published weights: finding them, and reading how their images were prepared."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
from safetensors import SafetensorError, safe_open
from torch import nn

from fedkin.errors import InputError, needing_extra

HUB_NAME = re.compile(r"[\w-]+/[\w.-]+")
PREFIX = re.compile(r"^((module|model|backbone|encoder)\.)+")
IMAGENET: dict[str, Any] = {
    "input_size": [3, 224, 224],
    "crop_pct": 0.875,
    "interpolation": "bilinear",
    "mean": [0.485, 0.456, 0.406],
    "std": [0.229, 0.224, 0.225],
}


@dataclass(frozen=True)
class Published:
    path: Path

    @classmethod
    def find(cls, name: str) -> "Published":
        """A safetensors file, a folder that holds model.safetensors, or a Hugging Face name."""
        path = Path(name).expanduser()
        if is_hub_name(name) and not path.exists():
            return cls(_download(name))
        path = path / "model.safetensors" if path.is_dir() else path
        if not path.is_file():
            raise InputError(f"model.weights: there is no file {path}.")
        return cls(path)

    def architecture(self) -> dict[str, Any] | None:
        """The settings of the ResNet that the weights are for, if they are for one of ours."""
        shapes = {PREFIX.sub("", name): shape for name, shape in self._shapes().items()}
        if "conv1.weight" not in shapes or "layer4.1.conv2.weight" not in shapes:
            return None
        width, _, kernel, _ = shapes["conv1.weight"]
        name = "resnet50" if "layer1.0.conv3.weight" in shapes else "resnet18"
        return {"name": name, "width": width, "stem": "imagenet" if kernel == 7 else "small"}

    def preprocessing(self) -> dict[str, Any]:
        """Settings of [data] and [model], from timm's config.json or else as for ImageNet."""
        beside, known = self.path.with_name("config.json"), dict[str, Any]()
        if (self.architecture() or {}).get("stem") == "imagenet":
            known = IMAGENET
        try:
            if beside.exists():
                known = known | json.loads(beside.read_bytes()).get("pretrained_cfg", {})
            if not known:
                return {}
            return {
                "size": known["input_size"][-1],
                "crop": min(1, known["crop_pct"]),
                "interpolation": "bicubic" if known["interpolation"] == "bicubic" else "bilinear",
                "mean": tuple(known["mean"]),
                "deviation": tuple(known["std"]),
            }
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(f"Cannot read the preprocessing in {beside}: {error}.") from error

    def load_into(self, encoder: nn.Module, is_resnet: bool) -> None:
        """Every tensor must find its place, but for a ResNet's classifier."""
        self._shapes()
        stored, needed = safetensors.torch.load_file(self.path), encoder.state_dict()
        if is_resnet:
            stored = {PREFIX.sub("", name): tensor for name, tensor in stored.items()}
            stored = {name: tensor for name, tensor in stored.items() if not name.startswith("fc.")}
        stored = {n: t for n, t in needed.items() if n.endswith("num_batches_tracked")} | stored
        for name in sorted(stored.keys() | needed.keys()):
            has, needs = (
                list(each[name].shape) if name in each else "absent" for each in (stored, needed)
            )
            if has != needs:
                raise InputError(
                    f"The weights in {self.path} do not fit the model: '{name}' is {has} in the "
                    f"file, and {needs} in the model."
                )
        encoder.load_state_dict(stored)

    def _shapes(self) -> dict[str, list[int]]:
        try:
            with safe_open(self.path, "pt") as file:
                return {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
        except (OSError, SafetensorError) as error:
            raise InputError(
                f"{self.path} is not a safetensors file ({error}). A pickled checkpoint can run "
                "code, so none is read: convert it with safetensors.torch.save_file."
            ) from error


def is_hub_name(name: str) -> bool:
    return bool(HUB_NAME.fullmatch(name)) and not name.endswith(
        (".safetensors", ".pt", ".pth", ".bin")
    )


def _download(name: str) -> Path:
    with needing_extra("hub", "A Hugging Face name in model.weights"):
        from huggingface_hub import hf_hub_download, try_to_load_from_cache

    # A copy in the cache wins, so that a run resumes offline and with the same weights.
    found = [try_to_load_from_cache(name, file) for file in ("config.json", "model.safetensors")]
    if all(isinstance(each, str) for each in found):
        return Path(str(found[1]))
    try:
        hf_hub_download(name, "config.json")
        return Path(hf_hub_download(name, "model.safetensors"))
    except Exception as error:  # the hub, its client and the network each have their own
        raise InputError(
            f"model.weights: '{name}' is not a file, and cannot be fetched from Hugging Face "
            f"({type(error).__name__}). Check the name, or download model.safetensors and "
            "config.json to a folder and name that."
        ) from error
