"""Times embedding JPEG files, against transformers' own processor and model in a loop.

    python benchmarks/embedding.py [ENCODER]

Both start from files of 500 x 375 pixels and end with class tokens at the encoder's own size. The
loop takes one image at a time, as the model's card does. fedkin's caches start empty.
"""

import os
import sys
import tempfile
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from PIL import Image
from transformers import AutoImageProcessor, AutoModel

import fedkin
from common import in_turn, ratio, show
from fedkin.core import Weights
from fedkin.data.readers.options import ReadOptions
from fedkin.models.trained import Trained
from fedkin.runs.features import Features

PRECISIONS = ("float32", "bfloat16", "int8")


def write_photos(folder: Path, count: int, rng: np.random.Generator) -> list[Path]:
    paths = [folder / f"{n:04}.jpg" for n in range(count)]
    folder.mkdir()
    for path in paths:
        blotches = Image.fromarray(rng.integers(256, size=(12, 16, 3), dtype=np.uint8))
        blotches.resize((500, 375), Image.Resampling.BICUBIC).save(path)
    return paths


def compare(name: str, device: str, count: int, repeats: int = 3) -> None:
    model = fedkin.Model(weights=name, pooling="class").completed()
    published = model.published()
    source, reading = published.path.parent, published.preprocessing()
    processor, network = (
        AutoImageProcessor.from_pretrained(source),
        AutoModel.from_pretrained(source),
    )
    network.to(device).eval()
    reading = {name: value for name, value in reading.items() if name in ReadOptions.model_fields}
    shape = 3, reading["size"], reading["size"]
    encoder = model.build(shape)
    module = Trained(encoder, Weights.of(encoder), model.scaling(shape)).module().to(device)
    found = {}

    @torch.inference_mode()
    def loop() -> None:
        inputs = (processor(Image.open(path), return_tensors="pt").to(device) for path in paths)
        found["loop"] = torch.cat([network(**own).last_hidden_state[:, 0].cpu() for own in inputs])

    def own(precision: str) -> None:
        with (
            tempfile.TemporaryDirectory() as cache,
            mock.patch.dict(os.environ, FEDKIN_CACHE=cache),
        ):
            images = fedkin.load(paths[0].parent, **reading).inputs
            features = Features(module, precision)
            found[precision] = features.of(images, np.arange(len(images)))

    with tempfile.TemporaryDirectory() as folder:
        paths = write_photos(Path(folder, "photos"), count, np.random.default_rng(0))
        precisions = [each for each in PRECISIONS if Features(module, each).precision == each]
        slow, *fast = in_turn(loop, *(partial(own, each) for each in precisions), repeats=repeats)
    for precision, times in zip(precisions, fast, strict=True):
        # fedkin orders a folder's images by their content.
        cosines = torch.cosine_similarity(found[precision][:, None], found["loop"], dim=2).amax(1)
        detail = f"{count / min(times):.1f} images/s; least cosine {cosines.min():.4f}"
        show(f"Embedding in {precision}", f"{ratio(slow, times):.2f} times the loop", detail)


if __name__ == "__main__":
    compare(*sys.argv[1:] or ["facebook/dinov2-small"], "cpu", count=40)
