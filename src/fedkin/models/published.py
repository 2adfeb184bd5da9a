"""Published weights: finding them, what they are for, and how their images were prepared.

Four layouts are known: a ResNet as timm or torchvision has it, a `transformers` model of images,
a sentence encoder, and the encoder of a finished run.
"""

import hashlib
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from fedkin.core.state import Values, digest, from_bytes, under
from fedkin.core.text_rows import are_texts
from fedkin.errors import InputError
from fedkin.models import hub, huggingface, sentence_files
from fedkin.models.pooling import Pooling
from fedkin.models.preprocessing import IMAGENET, from_timm, from_transformers
from fedkin.models.sentences import SentenceEncoder

HUB_NAME = re.compile(r"[\w-]+/[\w.-]+")
RUNS_ENCODER = "encoder.safetensors"
RESNET_MARK = "layer4.1.conv2.weight"
# timm's other ResNets may have the same tensors, and yet other strides, pooling or norms.
PLAIN_RESNET = re.compile(r"((tv|ssl|swsl|gluon)_)?resnet(18|50)(_v1b)?")


@dataclass(frozen=True)
class Published:
    """A safetensors file of weights, with whatever timm's config.json beside it says."""

    path: Path
    commit: str | None = None
    """That of weights from Hugging Face."""

    @staticmethod
    def find(name: str, revision: str | None = None, for_users_module: bool = False) -> "Published":
        """Finds a safetensors file, a folder that holds one, or a Hugging Face name."""
        path, commit = Path(name).expanduser(), None
        if is_hub_name(name) and not path.exists():
            path = hub.fetch(name, revision)
            commit = path.parent.name
        elif path.is_dir():
            is_run = (path / RUNS_ENCODER).exists() and not (path / hub.WEIGHTS).exists()
            path /= RUNS_ENCODER if is_run else hub.WEIGHTS
        if not path.is_file():
            raise InputError(f"model.weights: there is no file {path}.")
        found = Published(path, commit)
        with found._opened() as file:
            if "layout" in (file.metadata() or {}):
                return RunsEncoder(path, commit)
        if not for_users_module and not found._resnet_prefixes():
            config = found._beside(hub.CONFIG)
            if "model_type" in config:
                is_for_text = sentence_files.is_for_text(config)
                return (SentenceModel if is_for_text else TransformersModel)(path, commit)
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
        """Returns the file's SHA-256. The hub's cache names it by that, which shows any damage."""
        with self.path.open("rb") as file:
            found = hashlib.file_digest(file, "sha256").hexdigest()
        blob = self.path.resolve()
        if self.commit and len(blob.name) == len(found) and blob.name != found:
            raise InputError(f"{blob} is damaged. Delete it, and it is fetched again.")
        return found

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
    """Weights that `transformers` saved, beside their config.json and their processor's."""

    def architecture(self) -> Values:
        with self._reading(hub.CONFIG):
            described = huggingface.architecture_in(self._beside(hub.CONFIG))
        return {"name": "transformers", "architecture": described}

    def preprocessing(self) -> Values:
        model = json.loads(self.architecture()["architecture"])
        file = self.processor_file()
        with self._reading(file or hub.CONFIG):
            saved = huggingface.saved_processor(self.path.parent) if file else None
            return from_transformers(saved, model)

    def processor_file(self) -> str | None:
        """Names the file that says how its images were prepared, if there is one."""
        if "image_processor" in self._beside(hub.JOINT_PROCESSOR):
            return hub.JOINT_PROCESSOR
        return hub.PROCESSOR if self.path.with_name(hub.PROCESSOR).exists() else None


class SentenceModel(Published):
    """A `transformers` model of text, beside its tokenizer and any files on its pooling."""

    def architecture(self) -> Values:
        with self._following():
            recipe = sentence_files.recipe_in(self.path.parent).model_dump(mode="json")
            described = huggingface.text_architecture_in(self._beside(hub.CONFIG), recipe)
        return {"name": "transformers", "architecture": described}

    def preprocessing(self) -> Values:
        return {}

    def digest(self) -> str:
        """Also covers the tokenizer, the pooling and any later layers, as all shape a vector."""
        with self._following():
            recipe = sentence_files.recipe_in(self.path.parent)
        return digest(self._beside_the_network(recipe), [super().digest(), recipe.model_dump()])

    def sentence_encoder(self, architecture: str, pooling: Pooling) -> SentenceEncoder:
        encoder = huggingface.pretrained(architecture, pooling, self.tensors(), SentenceEncoder)
        with self._following():
            encoder.load_state_dict(self._beside_the_network(encoder.recipe), strict=False)
        return encoder

    def _beside_the_network(self, recipe: sentence_files.Recipe) -> dict[str, Tensor]:
        saved = bytearray(sentence_files.tokenizer_in(self.path.parent).saved)
        tensors = {"tokenizer": torch.frombuffer(saved, dtype=torch.uint8)}
        for at, step in enumerate(recipe.steps):
            if isinstance(step, sentence_files.Dense):
                with Published(self.path.parent / step.folder / hub.WEIGHTS)._opened() as file:
                    for name in ("weight", "bias")[: 1 + step.bias]:
                        tensors[f"steps.{at}.0.{name}"] = file.get_tensor(f"linear.{name}")
        return tensors

    @contextmanager
    def _following(self) -> Iterator[None]:
        with huggingface.building():
            try:
                yield
            except InputError:
                raise
            except Exception as error:  # its files can hold anything
                raise InputError(
                    f"The sentence encoder in {self.path.parent} cannot be used: "
                    f"{str(error).rstrip('.')}."
                ) from error


class RunsEncoder(Published):
    """The encoder.safetensors of a finished run, which describes itself."""

    def architecture(self) -> Values | None:
        model = self._metadata()["model"]
        of_its_start = ("digest", "revision", "tune_blocks", "tune_views", "tune_patches")
        return model and {k: v for k, v in model.items() if v is not None and k not in of_its_start}

    def preprocessing(self) -> Values:
        about = self._metadata()
        if are_texts(about["shape"]):
            return {}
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

    def network_tensors(self) -> dict[str, Tensor]:
        """Returns those of its `transformers` network, with any tuned blocks but no adapter."""
        tensors = self.tensors()
        if published := under("base.published.network.", tensors):
            return published | under("base.tuned.", tensors)
        return under("base.network.", tensors) or under("network.", tensors)

    def sentence_encoder(self, architecture: str, pooling: Pooling) -> SentenceEncoder:
        tensors = self.network_tensors()
        encoder = huggingface.pretrained(architecture, pooling, tensors, SentenceEncoder)
        held = under("base.", tensors := self.tensors()) or tensors
        beside = {name: t for name, t in held.items() if not name.startswith("network.")}
        encoder.load_state_dict(beside, strict=False)
        return encoder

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
