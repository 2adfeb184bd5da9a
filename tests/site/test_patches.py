"""The grid of patches: what it holds, and what it costs."""

import numpy as np
import pytest
import torch
from torch.nn.functional import layer_norm

import encoders
import fedkin
from fedkin.models import Model
from fedkin.models.huggingface import HuggingFaceEncoder
from fedkin.models.patches import grid_of, grid_shape
from fedkin.site import patches
from parts import Parts
from wired import simulated


@pytest.mark.parametrize(("kind", "leading"), [("dinov2", 1), ("dinov2_with_registers", 3)])
def test_a_grid_is_the_mean_of_its_spans_standardised_layers(tmp_path, kind, leading):
    network = encoders.save_encoder(tmp_path, kind, num_hidden_layers=4)
    encoder = Model(weights=str(tmp_path)).build((3, 16, 24)).eval()
    images = torch.randn(2, 3, 16, 24, generator=torch.Generator().manual_seed(0))
    output = network(pixel_values=images, output_hidden_states=True)
    layers = [*output.hidden_states[:-1], output.last_hidden_state]
    plain = [layer_norm(each[:, leading:], [8]).view(2, 4, 6, 8) for each in layers]
    expected = torch.cat([(plain[2] + plain[3]) / 2, plain[4]], 3)
    torch.testing.assert_close(grid_of(encoder.tokens(images), [(0.5, 0.75), (1, 1)]), expected)


def test_a_resnets_spans_are_enlarged_to_the_finest():
    encoder = Model(name="resnet18", width=2, pooling="patches").build((3, 32, 32))
    assert grid_shape(encoder, (3, 32, 32), [(0.25, 0.5), (1, 1)]) == (16, 16, 4 + 16)


@pytest.fixture
def embedded(monkeypatch):
    """The images that the encoder has been run on, without those that fill a batch up."""
    seen, tokens = [], HuggingFaceEncoder.tokens

    def counted(encoder, images, *given, **named):
        seen.extend(float(each.sum()) for each in images if each.flatten(1).std(1).any())
        return tokens(encoder, images, *given, **named)

    monkeypatch.setattr(HuggingFaceEncoder, "tokens", counted)
    return seen


@pytest.mark.parametrize("exact", [False, True])
def test_a_run_embeds_each_image_once(tmp_path, embedded, exact):
    parts = Parts(tmp_path, good=16, defects=3, unlabeled=9)
    simulated(tmp_path, {"privacy.exact": exact})
    assert len(embedded) == len(set(embedded)) == parts.count


def test_the_models_do_not_depend_on_how_many_grids_are_kept(tmp_path, monkeypatch):
    Parts(tmp_path, good=16, defects=3, unlabeled=9)
    roomy, kept, computed = simulated(tmp_path), [], patches.Patches._computed

    def watched(self, images):
        found = computed(self, images)
        kept.append(sum(grid.untyped_storage().nbytes() for grid in self._kept.values()))
        return found

    monkeypatch.setattr(patches, "MOST_KEPT", 1500)
    monkeypatch.setattr(patches.Patches, "_computed", watched)
    tight = simulated(tmp_path, out="tight")
    assert 0 < max(kept) <= 1500
    assert tight.report["weights_digest"] == roomy.report["weights_digest"]


def test_an_encoder_without_patches_is_refused():
    data = fedkin.Dataset.from_arrays(np.zeros((30, 3, 8, 8), "uint8"), [0] * 30, task="anomaly")
    with pytest.raises(fedkin.InputError, match=r"model\.weights"):
        fedkin.train(fedkin.Auto(), fedkin.split(data, sites=3), model="small-conv")
