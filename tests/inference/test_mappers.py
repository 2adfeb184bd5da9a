"""Each kind of heat map against a slow, plain computation."""

import itertools
from collections import OrderedDict

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import adaptive_avg_pool2d, layer_norm

from encoders import SETTINGS
from fedkin.inference.mappers import Emphasis, Evidence, Occlusion, mapper_of
from fedkin.models import huggingface
from fedkin.models.pooling import as_grid
from fedkin.models.resnet import resnet
from fedkin.models.small import small_conv
from fedkin.models.trained import Standardize
from fedkin.models.tuned import Tuned
from fedkin.tasks import TASKS

SHAPE = (3, 16, 16)
NEIGHBOURS = torch.tensor([[1, 4, 1], [4, 16, 4], [1, 4, 1]])


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        yield


def published(kind, pooling, **settings):
    config = {"model_type": kind, **SETTINGS[kind], **settings}
    encoder = huggingface.untrained(huggingface.architecture_in(config), pooling)
    for parameter in encoder.parameters():
        parameter += 0.2 * torch.randn_like(parameter)
    return encoder


def classifier(encoder, shape=SHAPE):
    width = encoder.eval()(torch.zeros(1, *shape)).shape[1]
    head = nn.Sequential(nn.Linear(width, 5), nn.Tanh(), nn.Linear(5, 3))
    network = nn.Sequential(OrderedDict(encoder=encoder, head=head))
    return nn.Sequential(OrderedDict(standardize=Standardize.nothing(), network=network)).eval()


def log_odds(logits, answer):
    chance = logits.softmax(-1)[..., answer]
    return (chance / (1 - chance)).log()


def plain_emphasis(head, depths, places):
    """Each depth has a summary (None for the mean), a grid, if it has a mean, and if a centre."""

    def logits(place):
        parts = []
        for summary, grid, has_mean, has_centre in depths:
            rows, columns = grid.shape[:2]
            weights = torch.ones(rows, columns, 1).double() / (rows * columns)
            if place:
                own = torch.zeros(places[0] + 2, places[1] + 2).double()
                own[place[0] :, place[1] :][:3, :3] = NEIGHBOURS
                own = torch.kron(own[1:-1, 1:-1].contiguous(), torch.ones(rows, columns))
                own = own.view(rows, places[0], columns, places[1]).sum((1, 3))
                weights = 0.9 * weights + 0.1 * own[..., None] / own.sum()
            mean = (weights * grid).sum((0, 1))
            deviation = ((weights * (grid - mean) ** 2).sum((0, 1)) + 1e-8).sqrt()
            top, left = (rows + 1) // 4, (columns + 1) // 4
            centre = grid[top : rows - top, left : columns - left].mean((0, 1))
            parts += [mean if summary is None else summary, *[mean] * has_mean, deviation]
            parts += [centre] * has_centre
        return head(torch.cat(parts))

    answer = logits(None).argmax()
    found = [log_odds(logits(at), answer) for at in itertools.product(*map(range, places))]
    return logits(None), torch.stack(found).view(places) - log_odds(logits(None), answer)


def assert_is_emphasis(model, images, depths_of, places):
    mapper = mapper_of(model, images.shape[1:], TASKS["classes"]).double()
    outputs, maps = mapper(images.double())
    assert isinstance(mapper, Emphasis) and maps.std() > 1e-4
    for image, *found in zip(images.double(), outputs, maps, strict=True):
        expected = plain_emphasis(model.network.head, depths_of(image[None]), places)
        torch.testing.assert_close(tuple(found), expected, atol=1e-6, rtol=1e-5)


def transformers_depths(network, image):
    output = network(image, output_hidden_states=True)
    inner = [layer_norm(output.hidden_states[layer], (8,)) for layer in (3, 2, 1)]
    return [(own[0, 0], own[0, -16:].view(4, 4, 8), True, True) for own in (output[0], *inner)]


def test_a_transformers_map_is_the_rise_in_log_odds_when_a_patch_gets_a_tenth_of_the_weight():
    encoder = published("dinov2_with_registers", "depths", num_hidden_layers=4)
    model, images = classifier(encoder), torch.rand(3, *SHAPE)
    assert_is_emphasis(model, images, lambda x: transformers_depths(encoder.network, x), (4, 4))


def test_tuned_blocks_count_beside_the_published_ones():
    encoder = Tuned(published("dinov2", "depths", num_hidden_layers=4), 1, SHAPE)
    for parameter in encoder.tuned.parameters():
        parameter += 0.3 * torch.randn_like(parameter)

    def depths(image):
        network = encoder.published.network
        entering = network(image, output_hidden_states=True).hidden_states[3].half().double()
        [tokens] = encoder.tuned.norm(encoder.tuned.blocks[0](entering))
        own = tokens[0], tokens[1:].view(4, 4, 8), True, True
        return [own, *transformers_depths(network, image)]

    assert_is_emphasis(classifier(encoder), torch.rand(2, *SHAPE), depths, (4, 4))


def test_a_resnets_finer_and_coarser_stages_meet_on_one_grid():
    encoder, shape = resnet(18, 3, 4, "none", "small", "depths"), (3, 16, 32)

    def depths(maps):
        stages = [maps := layer(maps) for layer in encoder.children()][-4:]
        last, *inner = (stage[0].permute(1, 2, 0) for stage in reversed(stages))
        grids = last, *(layer_norm(grid, grid.shape[2:]) for grid in inner)
        return [(None, grid, False, True) for grid in grids]

    model = classifier(encoder, shape)
    model.network.head[0].weight /= 10  # its activations would saturate the head
    assert_is_emphasis(model, torch.rand(1, *shape), depths, (8, 16))


def test_a_summary_that_is_the_patches_mean_moves_with_them():
    encoder = published("swin", "patches")

    def depths(image):
        return [(None, encoder.network(image)[0].view(4, 4, -1), False, False)]

    assert_is_emphasis(classifier(encoder), torch.rand(2, *SHAPE), depths, (4, 4))


@pytest.mark.parametrize("kind", SETTINGS)
def test_every_family_has_a_map_and_keeps_its_answer(kind):
    model, images = classifier(published(kind, "depths")), torch.rand(2, *SHAPE)
    outputs, maps = mapper_of(model, SHAPE, TASKS["classes"])(images)
    torch.testing.assert_close(outputs, model(images))
    assert maps.ndim == 3 and (maps.flatten(1).std(1) > 0).all()


@pytest.mark.parametrize("kind", ["hiera", "swin", "vit_mae", "dinov3_convnext"])
def test_a_family_that_reorders_or_adds_tokens_has_each_patch_in_its_place(kind):
    mapper = mapper_of(classifier(published(kind, "depths")), SHAPE, TASKS["classes"])
    images = torch.rand(8, *SHAPE) / 4
    changed = images.clone()
    changed[:, 0, :4, 12:] = 4
    for before, after in zip(mapper.encoded(images)[1:], mapper.encoded(changed)[1:], strict=True):
        moved = as_grid((after - before).abs(), SHAPE[1:]).mean((0, 3))
        first, top_right, *others = adaptive_avg_pool2d(moved[None], 2).flatten()
        assert top_right > 2 * max(first, *others)


@pytest.mark.parametrize("kind", ["small-conv", "class token"])
def test_any_other_map_is_the_fall_in_log_odds_when_a_window_is_painted_over(kind):
    shape = (3, 32, 32)
    is_small = kind == "small-conv"
    encoder = small_conv(shape, 2, "none", 2, 6) if is_small else published("dinov2", "class")
    model, images = classifier(encoder, shape), torch.randint(256, (2, *shape), dtype=torch.uint8)
    mapper = mapper_of(model, shape, TASKS["classes"])
    outputs, maps = mapper(images)
    assert isinstance(mapper, Occlusion) and maps.shape == (2, 16, 16) and maps.std() > 1e-4
    torch.testing.assert_close(outputs, model(images))
    for at, row, column in [(0, 0, 0), (0, 3, 11), (1, 15, 2), (1, 8, 9)]:
        painted, answer = images[at] / 255, outputs[at].argmax()
        window = np.s_[
            :, max(0, 2 * row - 1) : 2 * row + 3, max(0, 2 * column - 1) : 2 * column + 3
        ]
        painted[window] = painted.mean((1, 2), keepdim=True)
        fall = log_odds(outputs[at], answer) - log_odds(model(painted[None])[0], answer)
        assert float(maps[at, row, column]) == pytest.approx(float(fall), abs=1e-5)


@pytest.mark.parametrize("pooling", ["depths", "class"])
def test_a_map_follows_the_heads_weights(pooling):
    model, images = classifier(published("dinov2", pooling)), torch.rand(4, *SHAPE)
    mapper, first = mapper_of(model, SHAPE, TASKS["classes"]), model.network.head[0]
    before = mapper(images)[1]
    first.reset_parameters()
    assert abs(np.corrcoef(before.flatten(), mapper(images)[1].flatten())[0, 1]) < 0.8
    first.weight.zero_()
    assert not mapper(images)[1].any()


def test_evidence_is_in_deviations_of_a_number_and_survives_a_certain_answer():
    number = torch.tensor([[1e9, 2, 0, 0, 0.5, 0, 0]])
    higher = torch.tensor([[[1e9, 2, 0, 0, 3.5, 0, 0]]])
    assert Evidence(TASKS["number"]).rise(number, number[None], higher).item() == 1.5
    risk = torch.tensor([[0.25]])
    assert Evidence(TASKS["survival"]).rise(risk, risk[None], risk[None] - 1).item() == -1
    logits = torch.tensor([[-1e6, 300, -300]])
    surer = logits[None] + torch.tensor([0, 1, -1])
    assert Evidence(TASKS["classes"]).rise(logits, logits[None], surer).item() == 2
