"""What the report draws of an encoder and of the data. Like the probes, it pools the sites."""

import base64
import io

import numpy as np
import torch
from PIL import Image

from fedkin.core import Key
from fedkin.core.state import Values
from fedkin.data import UNLABELED, Federation
from fedkin.data.federation import Part
from fedkin.runs.features import Features

POINTS, DIRECTIONS, MOST_SITES = 600, 64, 50


def embedding(features: Features, federation: Federation, part: Part, key: Key) -> Values:
    """Returns the spectrum of a sample's features, and the sample on two principal components."""
    rows, sizes = federation.rows(part), [len(getattr(site, part)) for site in federation.sites]
    owners = np.repeat(np.arange(len(federation)), sizes)
    drawn = key.generator().permutation(len(rows))[:POINTS]
    if len(drawn) < 3:
        return {}
    sample = features.of(federation.inputs, rows[drawn]).double()
    left, spread, _ = torch.linalg.svd(sample - sample.mean(0), full_matrices=False)
    if len(spread) < 2 or not spread[0]:
        return {}
    is_known = np.isin(rows[drawn], federation.rows("labeled"))
    return {
        "spectrum": (spread[:DIRECTIONS].square() / spread.square().sum()).tolist(),
        "points": (left[:, :2] * spread[:2] / spread[0]).round(decimals=4).tolist(),
        "sites": owners[drawn].tolist(),
        "labels": np.where(is_known, federation.labels.numpy()[rows[drawn]], UNLABELED).tolist(),
    }


def examples(federation: Federation, count: int) -> dict[str, str]:
    """For each site, a strip of training images as the encoder gets them: a PNG in base64."""
    strips = {}
    for site in federation.sites[:MOST_SITES] if count and federation.spec.size else ():
        if len(site.train):
            images = torch.cat(list(federation.inputs[torch.from_numpy(site.train[:count])]), 2)
            if images.dtype != torch.uint8:
                images = (255 * images.clamp(0, 1)).round().byte()
            shown = images if len(images) == 3 else images[:1].expand(3, -1, -1)
            file = io.BytesIO()
            Image.fromarray(shown.permute(1, 2, 0).contiguous().numpy()).save(file, "PNG")
            strips[site.name] = base64.b64encode(file.getvalue()).decode()
    return strips
