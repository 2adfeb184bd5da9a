"""A frozen encoder's features of images and of their augmented views, each computed once."""

import math
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor, nn

from fedkin.core import Key, devices
from fedkin.core.devices import Precision
from fedkin.core.state import digest
from fedkin.core.text_rows import as_texts
from fedkin.data import Augment
from fedkin.data.dataset import Rows
from fedkin.data.modalities import modality_for
from fedkin.models.adapted import without_adapter
from fedkin.models.catalog import count_features
from fedkin.models.embedding import as_input, embed, is_costly, outputs_of
from fedkin.models.huggingface import TransformersEncoder
from fedkin.models.int8 import TRIED, InInt8
from fedkin.models.patches import Span, features_and_grid
from fedkin.models.pooling import joined
from fedkin.models.sentences import SentenceEncoder
from fedkin.models.tuned import Trunk, Tuned
from fedkin.runs.progress import counting
from fedkin.store.features import FeatureCache

# The fewest images in a batch, the most, and the pixel values that it may otherwise hold.
BATCHES = {"cpu": (8, 32, 1 << 18), "gpu": (32, 256, 1 << 23)}
USUAL_PIXELS, LEAST_VIEW = 224 * 224, 56
TEXTS_AT_ONCE, TEXTS_TIMED = 256, 32


class Features:
    """Embeds examples with an encoder from `Trained.module`, and returns them on the CPU.

    A costly encoder's features are kept on disk. They are found again by the encoder's digest and
    that of the image's pixels after scaling, whatever the file is called and however it is labeled.
    They are kept as they are before any adapter, so that all runs on one base share them.
    Of a text only the sentence vector is kept, since its words are hashed as fast as they are read.

    Args:
        precision: That of a costly encoder's layers, where the device has it. "auto" is the
            quickest that it has.
        title: That of the progress bar. Without one, nothing is shown.
    """

    def __init__(
        self, encoder: nn.Module, precision: Precision = "float32", title: str | None = None
    ):
        self.encoder, self.adapter = without_adapter(encoder)
        self.title = title
        self.is_cached = is_costly(self.encoder)
        self._like = next(encoder.buffers())
        self._network = getattr(self.encoder, "network", None)
        self.precision = self._available(precision)
        self._dtype = torch.float16 if isinstance(self._network, Trunk) else self._like.dtype

    def _available(self, asked: Precision) -> Precision:
        device = self._like.device
        if not (self.is_cached and self._like.dtype == torch.float32):
            return "float32"
        if asked in ("auto", "bfloat16") and devices.has_bfloat16(device):
            return "bfloat16"
        if not (isinstance(self._network, TransformersEncoder) and devices.has_int8(device)):
            return "float32"
        is_tried = self._network.network.config.model_type in TRIED
        return "int8" if asked == "int8" or (asked == "auto" and is_tried) else "float32"

    def of(self, inputs: Tensor, *parts: Rows) -> Tensor:
        """Returns the features of the rows of all parts, in order: [rows, features].

        No example in one part changes how those in another are rounded.
        """
        rows = np.concatenate(parts)
        if not len(rows):
            return self._none(inputs)
        if self.is_cached:
            by_part = self._computed(inputs, rows, None, 0).split(list(map(len, parts)))
        else:
            by_part = tuple(embed(self.encoder, inputs, part) for part in parts if len(part))
        return torch.cat([self.adapted(part) for part in by_part if len(part)])

    def of_base(self, inputs: Tensor, rows: Rows) -> Tensor:
        """Returns those rows' features before any adapter, which `adapted` then applies."""
        if not len(rows):
            return torch.zeros(0, count_features(self.encoder, tuple(inputs.shape[1:])))
        if self.is_cached:
            return self._computed(inputs, rows, None, 0)
        return embed(self.encoder, inputs, rows)

    def views(self, inputs: Tensor, rows: Rows, augment: Augment, count: int) -> Tensor:
        """Returns the features of ``count`` augmented views of each image: [count, rows, features].

        A view is drawn from the image's own pixels and the view's number, and from no seed. So it
        is the same in every run, and replacing one image changes the views of that image alone.
        """
        if not (len(rows) and count):
            none = self._none(inputs)
            return none.new_zeros(count, len(rows), none.shape[1])
        views = (self._computed(inputs, rows, augment, view) for view in range(1, count + 1))
        return torch.stack([self.adapted(view) for view in views])

    @torch.no_grad()
    def with_grids(
        self, inputs: Tensor, rows: Rows, spans: Sequence[Span]
    ) -> tuple[Tensor, Tensor]:
        """Returns `of_base`, and the grids in half precision. Only the first go into the cache."""
        size, found = self._batch_size(inputs), []
        encode = partial(features_and_grid, self.encoder, spans=spans)
        for own in np.split(rows, range(size, len(rows), size)):
            [(features, grids)] = self.through(encode, torch.stack([inputs[row] for row in own]))
            found.append((features := features.cpu(), grids.to("cpu", torch.float16)))
            if self.is_cached:
                keys = (_key(inputs[row], None, 0) for row in own)
                self._cache.write(_as_bytes(keys, features))
        features, grids = map(torch.cat, zip(*found, strict=True))
        return features, grids

    @torch.no_grad()
    def through(
        self, encode: Callable[[Tensor], Sequence[Tensor]], inputs: Tensor, is_padded: bool = True
    ) -> Iterator[list[Tensor]]:
        """Runs a function of the encoder in its batches and precision. Nothing is cached.

        Without padding, one image is quick, and may be rounded differently.
        """
        size = self._batch_size(inputs) if is_padded else len(inputs)
        for batch in inputs.split(size):
            with self._in_precision():
                found = encode(as_input(self.encoder, _padded(batch, size)))
            yield [each[: len(batch)].to(self._dtype) for each in found]

    def activations(self, inputs: Tensor, rows: Rows, augment: Augment, count: int) -> Tensor:
        """Returns what a `Tuned` encoder's last blocks read: [rows, 1 + count, tokens, width]."""
        assert isinstance(self._network, Tuned)
        shape, self.trunk.title = self._network.tuned.shape, self.title
        found = torch.empty(len(rows), 1 + count, *shape, dtype=torch.float16)
        for view in range(1 + count) if len(rows) else ():
            flat = self.trunk._computed(inputs, rows, augment if view else None, view)
            found[:, view] = flat.unflatten(1, shape)
        return found

    @cached_property
    def trunk(self) -> "Features":
        """What gives a `Tuned` encoder's activations. However it is tuned, they are the same."""
        assert isinstance(self._network, Tuned)
        return self._by(self._network.trunk())

    @cached_property
    def published(self) -> "Features":
        """What gives the features that a `Tuned` encoder has in common with an untuned one."""
        assert isinstance(self._network, Tuned)
        return self._by(self._network.published)

    def _by(self, network: nn.Module) -> "Features":
        layers = OrderedDict(standardize=self.encoder.get_submodule("standardize"), network=network)
        return Features(nn.Sequential(layers).eval(), self.precision)

    def count_missing(self, inputs: Tensor, rows: Rows, augment: Augment | None, view: int) -> int:
        """Counts the images that would have to be embedded for that view; 0 is the image itself."""
        keys = {_key(inputs[row], augment, view) for row in rows}
        return len(keys) - len(self._cache.read(keys)) if self.is_cached else len(rows)

    def seconds_an_example(self, inputs: Tensor, resolution: float = 1) -> float:
        """Times a batch, or its views at that resolution, and keeps nothing of it."""
        if isinstance(self._network, SentenceEncoder):
            return self._seconds_a_text(self._network, inputs)
        size = self._batch_size(inputs)
        batch = _smaller(inputs[:size], resolution)
        self._padded_outputs(batch[:1], 1)  # the first call has one-off work
        started = time.perf_counter()
        self._padded_outputs(batch, size)
        return (time.perf_counter() - started) / size

    @torch.no_grad()
    def _seconds_a_text(self, network: SentenceEncoder, inputs: Tensor) -> float:
        """Times copies of a middling text, since others would fill few of their batches."""
        texts = sorted(as_texts(inputs[:: len(inputs) // TEXTS_AT_ONCE + 1]), key=len)
        usual = texts[len(texts) // 2]
        with self._in_precision():
            network.sentences([usual])  # the first call has one-off work
            started = time.perf_counter()
            network.sentences([usual] * TEXTS_TIMED)
        times = sum(map(len, texts)) / len(texts) / max(1, len(usual))
        return (time.perf_counter() - started) / TEXTS_TIMED * times

    def _batch_size(self, inputs: Tensor) -> int:
        if isinstance(self._network, SentenceEncoder):  # which makes its own batches of these
            return TEXTS_AT_ONCE
        is_cpu = self._like.device.type == "cpu"
        fewest, most, values = BATCHES["cpu" if is_cpu else "gpu"]
        if is_cpu:  # larger images would fill the memory, and gain no speed
            fewest = int(np.clip(fewest * USUAL_PIXELS // math.prod(inputs.shape[2:]), 1, fewest))
        return int(np.clip(values // math.prod(inputs.shape[1:]), fewest, most))

    def _computed(self, inputs: Tensor, rows: Rows, augment: Augment | None, view: int) -> Tensor:
        keys = [_key(inputs[row], augment, view) for row in rows]
        vectors = self._cache.read(keys) if self.is_cached else {}
        missing = {key: row for key, row in zip(keys, rows, strict=True) if key not in vectors}
        title = self.title and (f"{self.title}, view {view}" if view else self.title)
        waiting, are_texts = list(missing), isinstance(self._network, SentenceEncoder)
        if are_texts:  # so that those which are embedded together need little padding
            waiting.sort(key=lambda key: -int(inputs[missing[key]].count_nonzero()))
        with counting(title, len(missing), "texts" if are_texts else "images") as advance:
            for batch in _batches(waiting, self._batch_size(inputs)):
                own = np.array([missing[key] for key in batch])
                features = self._of_batch(inputs, own, batch, augment, view)
                fresh = _as_bytes(batch, features)
                if self.is_cached:
                    self._cache.write(fresh)
                vectors |= fresh
                advance(len(batch))
        raw = bytearray().join(vectors[key] for key in keys)
        found = torch.frombuffer(raw, dtype=self._dtype).view(len(keys), -1)
        if isinstance(self._network, SentenceEncoder):
            return joined(self._network.with_words(found, self._texts(inputs, rows, keys, augment)))
        return found

    def _texts(
        self, inputs: Tensor, rows: Rows, keys: list[bytes], augment: Augment | None
    ) -> list[str]:
        each = (inputs[row][None] for row in rows)
        if augment:
            each = (self._augmented(own, [k], augment) for own, k in zip(each, keys, strict=True))
        return [as_texts(own)[0] for own in each]

    def _of_batch(
        self, inputs: Tensor, rows: Rows, keys: list[bytes], augment: Augment | None, view: int
    ) -> Tensor:
        network, size = self._network, self._batch_size(inputs)
        if isinstance(network, SentenceEncoder):
            with torch.no_grad(), self._in_precision():
                return network.sentences(self._texts(inputs, rows, keys, augment)).cpu()
        if isinstance(network, Tuned) and len(self.trunk._cache.read(keys)) == len(keys):
            # Tuning has left their activations, so only the last blocks need to run.
            tokens = self.trunk._computed(inputs, rows, augment, view).to(self._like.device)
            tokens = _padded(tokens, size)  # before autocast, which cannot join float16
            with torch.no_grad(), self._in_precision():
                tuned = network.tuned.depth(tokens.unflatten(1, network.tuned.shape))
            features = torch.cat(tuned, 1)[: len(rows)].to("cpu", self._dtype)
            return torch.cat([features, self.published._computed(inputs, rows, augment, view)], 1)
        images = torch.stack([inputs[row] for row in rows])
        if augment:
            images = _smaller(self._augmented(images, keys, augment), augment.resolution)
        return self._padded_outputs(images, size)

    def _augmented(self, images: Tensor, keys: list[bytes], augment: Augment) -> Tensor:
        modality = modality_for(images)
        deviation = self.encoder.get_buffer("standardize.deviation").cpu()
        views = []
        for image, key in zip(images, keys, strict=True):
            rng = Key("view", key.hex()).generator()
            view = modality.view_of(image[None], augment, rng)
            if augment.noise and not modality.adds_own_noise:  # in standardised units
                noise = torch.from_numpy(rng.standard_normal(view.shape)).to(view)
                view = view + augment.noise * deviation * noise
            views.append(view)
        return torch.cat(views)

    def _padded_outputs(self, images: Tensor, size: int) -> Tensor:
        with self._in_precision():
            return outputs_of(self.encoder, _padded(images, size))[: len(images)].to(self._dtype)

    def _in_precision(self) -> AbstractContextManager[object]:
        if self.precision == "int8":
            return self._int8
        is_bfloat16 = self.precision == "bfloat16"
        return torch.autocast(self._like.device.type, torch.bfloat16, enabled=is_bfloat16)

    @cached_property
    def _int8(self) -> InInt8:
        return InInt8(self.encoder.get_submodule("network.network"))

    @torch.no_grad()
    def adapted(self, features: Tensor) -> Tensor:
        return self.adapter(features.to(self._like.device)).cpu()

    def _none(self, inputs: Tensor) -> Tensor:
        width = count_features(nn.Sequential(self.encoder, self.adapter), tuple(inputs.shape[1:]))
        return torch.zeros(0, width, dtype=self._like.dtype)

    @cached_property
    def _cache(self) -> FeatureCache:
        description = [repr(self.encoder), self._like.device.type, self.precision]
        return FeatureCache(digest(self.encoder.state_dict(), description))


def _key(image: Tensor, augment: Augment | None, view: int) -> bytes:
    changes = augment.model_dump(exclude={"preset"}, exclude_defaults=True) if augment else None
    return bytes.fromhex(digest({"pixels": image}, [changes, view]))


def _as_bytes(keys: Iterable[bytes], features: Tensor) -> dict[bytes, bytes]:
    return {key: own.numpy().tobytes() for key, own in zip(keys, features, strict=True)}


def _smaller(views: Tensor, resolution: float) -> Tensor:
    if resolution == 1:
        return views
    sides = [min(side, max(LEAST_VIEW, round(resolution * side))) for side in views.shape[2:]]
    return nn.functional.interpolate(views.float(), sides, mode="bilinear", antialias=True)


def _padded(batch: Tensor, size: int) -> Tensor:
    """Fills the batch up, since its size can decide the order in which numbers are summed."""
    return torch.cat([batch, batch.new_zeros(size - len(batch), *batch.shape[1:])])


def _batches(keys: list[bytes], size: int) -> Iterator[list[bytes]]:
    return (keys[start : start + size] for start in range(0, len(keys), size))
