import numpy as np
import pytest
import torch

import fedkin
from fedkin.core import Key
from fedkin.models.trained import Standardize
from fedkin.simulation.probes import finetuned, labeled_share
from helpers import dense_encoder, flat, run_tiny, site_data, toy_federation


def test_the_share_is_stratified_and_keeps_rare_classes():
    labels = torch.tensor([0] * 200 + [1] * 100 + [2] * 3)
    chosen = labeled_share(np.random.default_rng(0).permutation(303), labels, 0.1)
    assert labels[chosen].bincount().tolist() == [20, 10, 1]


@pytest.mark.parametrize("part", ["whole", "head"])
def test_it_fits_its_labels_and_moves_a_copy_of_the_encoder_only_if_asked(part):
    x, y = site_data(toy_federation([129]), 0)
    encoder = torch.nn.Sequential(
        Standardize(torch.zeros(1), torch.ones(1)), dense_encoder()
    ).eval()
    before = flat(encoder)
    model = finetuned(encoder, x, y, fedkin.Evaluate(finetune=part, head_width=64), Key())
    assert (model(x).argmax(1) == y).float().mean() > 0.8
    assert torch.equal(flat(model[0]), before) == (part == "head")
    assert torch.equal(flat(encoder), before)


def test_a_run_reports_each_share_beside_the_untrained_encoder(tmp_path):
    settings = {"evaluate__semi_supervised": [0.01, 0.5], "evaluate__head_width": 32}
    result = run_tiny(tmp_path, **settings)
    for scores in (result.report["pretrain"], result.report["pretrain"]["untrained"]):
        assert 10 < scores["semi_supervised_1"] < scores["semi_supervised_50"]
    assert "fine-tuned on 1% of the labels" in str(result)
    assert result.report["weights_digest"] == run_tiny(tmp_path, "plain").report["weights_digest"]
