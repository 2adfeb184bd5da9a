"""Ending a run: its results.json, and everything that is written beside it."""

import base64
import io

import numpy as np
import torch
from PIL import Image

from fedkin.config import Config
from fedkin.core import Key
from fedkin.core.checksums import with_checksum
from fedkin.core.state import Values
from fedkin.data import UNLABELED, Federation
from fedkin.data.federation import Part
from fedkin.models.trained import Trained, digest_of
from fedkin.runs import own_code
from fedkin.runs.features import Features
from fedkin.runs.novelty import write_familiar
from fedkin.runs.recorder import Recorder
from fedkin.runs.result import Result
from fedkin.store import files

POINTS, DIRECTIONS, MOST_SITES = 600, 64, 50


def embedding(features: Features, federation: Federation, part: Part, key: Key) -> Values:
    """Returns the spectrum of a sample's features, and the sample on two principal components."""
    rows, sizes = federation.rows(part), [len(getattr(site, part)) for site in federation.sites]
    owners = np.repeat(np.arange(len(federation)), sizes)
    drawn = key.generator().permutation(len(rows))[:POINTS]
    if len(drawn) < 3:
        return {}
    sample = features.of(federation.inputs, rows[drawn]).double()
    centred = sample - sample.mean(0)
    squares, left = torch.linalg.eigh(centred @ centred.T)  # an SVD of wide features takes seconds
    left, spread = left.flip(1), squares.flip(0)[: centred.shape[1]].clamp(min=0).sqrt()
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


def report_of(recorder: Recorder, sections: Values, *trained: Trained | None) -> Values:
    """The contents of results.json, for a run that ended with those models."""
    return {
        "format": files.FORMAT,
        "resumed_from_round": sum(recorder.resumed.get(name, 0) for name in sections) or None,
        "weights_digest": digest_of(*trained),
        **{name: sections[name] for name in sorted(sections, key=lambda name: name == "data")},
        "warnings": [*sections.get("data", {}).get("warnings", ()), *recorder.warnings],
    }


def write_result(recorder: Recorder, result: Result, federation: Federation) -> None:
    """Writes the models, the results and the report, if the run has a folder."""
    config, folder = recorder.config, recorder.folder
    if folder is None:
        return
    drawn: Values = {"examples": examples(federation, config.report.examples)}
    features = None
    if result._run.encoders and result._run.encoders.is_shared and len(federation.inputs):
        encoder = result._run.encoders.module().to(config.runtime.find_device())
        features = Features(encoder, result._run.metadata.precision)
    part = _embedded_part(features, config, federation)
    if features and (config.report.html or not features.is_cached):
        key = Key(config.runtime.seed, "map")
        drawn["embedding"] = embedding(features, federation, part, key)
    if result._run.own:
        write_familiar(folder.path, result, federation, features, part)
    files.replace_file(folder.path / "pictures.json", files.json_bytes(drawn))
    result._run.write(folder.path)
    # Last, because its presence says that the run is complete.
    result.report = with_checksum(result.report)
    files.replace_file(folder.path / "results.json", files.json_bytes(result.report))
    own_code.remember(result.report["weights_digest"], config)
    if config.report.html:
        from fedkin.report.run import write_report  # matplotlib is slow to import

        write_report(folder.path)
    else:
        (folder.path / "report.html").unlink(missing_ok=True)


def _embedded_part(features: Features | None, config: Config, federation: Federation) -> Part:
    """The examples to describe. With a costly encoder, only those that the run has read."""
    method = config.personalize and config.personalize.method
    has_read_all = config.encoder_stages or (method and method.uses_unlabeled)
    if method and not method.reads_features:  # it reads few unlabeled images, if it has others
        has_read_all = not len(federation.rows("labeled"))
    return "train" if has_read_all or not (features and features.is_cached) else "labeled"
