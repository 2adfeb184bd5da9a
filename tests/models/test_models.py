import pytest
import torch
from torch import nn

import fedkin
from fedkin.models.catalog import count_features


def parameters(module):
    return sum(parameter.numel() for parameter in module.parameters())


@pytest.mark.parametrize(
    ("settings", "shape", "classes", "published"),
    [
        ({"name": "linear"}, (1, 28, 28), 10, 7_850),
        ({"name": "mlp"}, (1, 28, 28), 10, 101_770),
        ({"name": "cnn"}, (3, 32, 32), 10, 878_538),
        ({"name": "resnet18"}, (3, 32, 32), 10, 11_173_962),
        ({"name": "resnet18", "stem": "imagenet"}, (3, 32, 32), 1000, 11_689_512),
        ({"name": "resnet50", "stem": "imagenet"}, (3, 32, 32), 1000, 25_557_032),
    ],
)
def test_models_have_their_published_sizes(settings, shape, classes, published):
    encoder = fedkin.Model(**settings).build(shape)
    assert parameters(encoder) + (count_features(encoder, shape) + 1) * classes == published


def test_resnets_use_torchvisions_names():
    weights = fedkin.Model(name="resnet50", stem="imagenet").build((3, 32, 32)).state_dict()
    assert weights["conv1.weight"].shape == (64, 3, 7, 7)
    assert weights["layer2.0.downsample.0.weight"].shape == (512, 256, 1, 1)
    assert weights["layer4.2.bn3.running_var"].shape == (2048,)


def test_fixup_resnet20_is_wide_and_its_blocks_start_as_their_shortcuts():
    encoder = fedkin.Model(name="resnet20").build((3, 9, 9))
    assert round(parameters(encoder) / 1e5) == 171
    assert count_features(encoder, (3, 9, 9)) == 512
    x = torch.rand(1, 128, 4, 4)
    assert torch.equal(encoder[3](x), x)
    assert not list(encoder.buffers())


@pytest.mark.parametrize("name", ["cnn", "small-conv", "resnet18"])
@pytest.mark.parametrize(
    ("norm", "expected"), [("batch", {nn.BatchNorm2d}), ("group", {nn.GroupNorm}), ("none", set())]
)
def test_the_normalisation_can_be_chosen(name, norm, expected):
    encoder = fedkin.Model(name=name, norm=norm, width=4).build((3, 17, 45))
    assert {type(m) for m in encoder.modules()} & {nn.BatchNorm2d, nn.GroupNorm} == expected
    assert count_features(encoder, (3, 17, 45)) > 1


@pytest.mark.parametrize(
    ("settings", "shape", "message"),
    [
        ({"name": "cnn"}, (1, 8, 8), "at least 16 x 16"),
        ({"name": "resnet18"}, (30,), "needs images"),
        ({"name": "resnet20", "norm": "batch"}, (3, 8, 8), "no normalisation"),
        ({"name": "torch.nn:Identity"}, (3, 8, 8), "one vector an example"),
        ({"name": "torch.nn:Linear"}, (3,), "Cannot call"),
        ({"name": "json:JSONDecoder"}, (3,), r"not a torch\.nn\.Module"),
    ],
)
def test_a_model_that_does_not_fit_is_refused(settings, shape, message):
    with pytest.raises(fedkin.InputError, match=message):
        count_features(fedkin.Model(**settings).build(shape), shape)
