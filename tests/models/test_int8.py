"""Linear layers in 8-bit integers, against the same sums in plain arithmetic."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from sklearn.datasets import load_sample_images
from torch import nn

import fedkin
from encoders import save_encoder
from fedkin.core import Weights, devices
from fedkin.core.text_rows import SHAPE, as_rows
from fedkin.models import hub
from fedkin.models.int8 import InInt8, Int8Linear
from fedkin.models.trained import Standardize, Trained
from fedkin.runs.features import Features
from notes import VOCABULARY, save_sentence_encoder

pytestmark = pytest.mark.skipif(
    not devices.has_int8(torch.device("cpu")), reason="needs a processor with AVX2"
)
IMAGES = torch.randint(256, (20, 3, 16, 16), generator=torch.Generator().manual_seed(0)).byte()
TEXTS = as_rows([" ".join(VOCABULARY[5 + n : 8 + 2 * n]) for n in range(10)])


def module_of(weights, shape):
    model = fedkin.Model(weights=str(weights), pooling="class").completed()
    network = model.build(shape)
    scaling = model.scaling(shape) or Standardize.nothing()
    return Trained(network, Weights.of(network), scaling).module()


def gap(found, exact):
    """The error, as a share of how the examples differ."""
    return float((found - exact).norm() / (exact - exact.mean(0)).norm())


@pytest.mark.parametrize("bias", [True, False])
@torch.no_grad()
def test_a_layer_gives_the_product_of_its_rounded_weights_and_tokens(bias):
    torch.manual_seed(0)
    layer = nn.Linear(96, 40, bias)
    layer.weight[3] = 0
    tokens = torch.randn(2, 7, 96) * torch.logspace(-2, 3, 7)[:, None] + 0.5
    tokens[1, 2] = 4.0

    weight, x = layer.weight.double(), tokens.double()
    unit = weight.abs().amax(1, keepdim=True) / 63
    least = x.amin(2, keepdim=True)
    step = (x.amax(2, keepdim=True) - least) / 255
    rounded = least + step * ((x - least) / step).nan_to_num().round()
    expected = rounded @ (unit * (weight / unit).nan_to_num().round()).T
    expected += layer.bias if bias else 0
    errors = (Int8Linear(layer)(tokens) - expected).norm(dim=2) / expected.norm(dim=2)
    assert errors.max() < 1e-4


def test_the_largest_products_do_not_overflow_with_avx2_alone():
    program = """
import torch
from fedkin.models.int8 import Int8Linear
layer, tokens = torch.nn.Linear(64, 16, bias=False).requires_grad_(False), torch.ones(4, 64)
layer.weight.fill_(1)
tokens[:, 0] = 0
print(round(float(Int8Linear(layer)(tokens).min())))
"""
    only = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}
    assert subprocess.check_output([sys.executable, "-c", program], env=only).strip() == b"63"


@torch.no_grad()
def test_the_first_layers_and_other_networks_are_left_alone():
    network, other = (nn.Sequential(*(nn.Linear(8, 8) for _ in range(12))) for _ in range(2))
    tokens = torch.randn(5, 8)
    layers = [network[0], other[1], network[1]]
    with InInt8(network):
        found = [layer(tokens) for layer in layers]
    are_same = [own.equal(layer(tokens)) for own, layer in zip(found, layers, strict=True)]
    assert are_same == [True, True, False]


@pytest.mark.parametrize("are_texts", [False, True])
def test_features_are_near_kept_apart_and_owe_nothing_to_other_examples(
    tmp_path, monkeypatch, are_texts
):
    (save_sentence_encoder if are_texts else save_encoder)(tmp_path / "encoder")
    inputs = TEXTS if are_texts else IMAGES
    module = module_of(tmp_path / "encoder", SHAPE if are_texts else (3, 16, 16))
    rows = np.arange(len(inputs))
    monkeypatch.setenv("FEDKIN_CACHE", str(tmp_path / "all"))
    rough, exact = (Features(module, each).of(inputs, rows) for each in ("int8", "float32"))
    assert 1e-5 < gap(rough, exact) < 0.1
    monkeypatch.setenv("FEDKIN_CACHE", str(tmp_path / "one"))
    assert Features(module, "int8").of(inputs, rows[7:8]).equal(rough[7:8])


@pytest.mark.parametrize(
    ("kind", "has_bfloat16", "asked", "expected"),
    [
        ("dinov2", True, "auto", "bfloat16"),
        ("dinov2", False, "auto", "int8"),
        ("dinov2", False, "bfloat16", "float32"),
        ("dinov2", True, "int8", "int8"),
        ("beit", False, "auto", "float32"),
        ("beit", False, "int8", "int8"),
    ],
)
def test_a_machine_takes_the_quickest_that_suits(
    tmp_path, monkeypatch, kind, has_bfloat16, asked, expected
):
    monkeypatch.setattr(devices, "cpu_has_bfloat16", lambda: has_bfloat16)
    save_encoder(tmp_path, kind)
    assert Features(module_of(tmp_path, (3, 16, 16)), asked).precision == expected


def test_the_default_encoder_bears_it_on_photographs(tmp_path, monkeypatch):
    if not hub.is_within_reach("facebook/dinov2-small"):
        pytest.skip("needs facebook/dinov2-small in the Hugging Face cache")
    monkeypatch.setenv("FEDKIN_CACHE", str(tmp_path))
    photos = torch.from_numpy(np.stack(load_sample_images().images)).permute(0, 3, 1, 2)
    tiles = torch.cat([photos[..., 100:436:4, at : at + 336 : 4] for at in (0, 100, 200, 300)])
    tiles = torch.nn.functional.pad(tiles, (0, 0, 0, 84 - tiles.shape[2]))
    module = module_of("facebook/dinov2-small", (3, 84, 84))
    rough, exact = (Features(module, each).of(tiles, np.arange(8)) for each in ("int8", "float32"))
    assert gap(rough, exact) < 0.2
