"""A method's own network, a user's own loss, and frozen parameters."""

import subprocess
import sys
from collections import OrderedDict
from dataclasses import replace
from typing import ClassVar

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn.functional import cross_entropy

import fedkin
from fedkin.core import on_site, statistic
from fedkin.methods import PERSONALIZE
from fedkin.objectives import Supervised
from fedkin.store.ledgers import Ledgers
from helpers import as_module, assert_same, batches_of, seeded, simulate, toy_federation
from wired import JOB, Wire, assert_same_models, simulated, write_three_sites

GRADIENT_METHODS = "cgpfl pfedme ditto apfl per-fedavg l2sgd ifca fedavg-finetune fedavg search"
GRADIENT_METHODS += " fedprox scaffold fedadam fedbn fedrep"
DEEP_HEAD = """
from collections import OrderedDict
from torch import nn
import fedkin

class Deep(fedkin.FedAvg):
    name = "deep"
    hidden: int = 3
    def network(self, encoder, features, classes):
        head = nn.Sequential(nn.Linear(features, self.hidden), nn.Linear(self.hidden, classes))
        return nn.Sequential(OrderedDict(encoder=encoder, head=head))
"""


def train(method, model="linear", **more):
    sites = toy_federation([20, 24, 9])
    return fedkin.train(method, sites, model=model, rounds=2, progress=False, **more)


def test_a_methods_own_network_is_trained_and_opens_in_another_process(tmp_path):
    (tmp_path / "deep_head.py").write_text(DEEP_HEAD)
    (tmp_path / "job.toml").write_text(
        'data.source = "digits"\nsplit = { sites = 2, examples = 60 }\nreport.html = false\n'
        'personalize = { method = "deep_head:Deep", rounds = 2, hidden = 7 }'
    )
    result = fedkin.run(tmp_path / "job.toml", tmp_path / "run", progress=False)
    assert result.model("site-00").network.head[0].weight.shape == (7, 64)
    code = "import fedkin, sys; print(fedkin.open_run(sys.argv[1]).model('site-00').network.head)"
    shown = subprocess.check_output([sys.executable, "-c", code, tmp_path / "run"], text=True)
    assert "out_features=7" in shown


class Smoothed(Supervised):
    def loss(self, logits, labels):
        return cross_entropy(logits, labels, label_smoothing=0.5)


class NoLoss(Supervised):
    def loss(self, logits, labels):
        return 0 * logits.sum()


def test_a_step_descends_the_users_own_loss():
    method = fedkin.Local(objective=Smoothed(), local_steps=1, lr=0.1)
    simulation = simulate(method, toy_federation([9]))
    plain, [batch] = as_module(simulation), batches_of(simulation, 0, 1)
    cross_entropy(plain(batch.inputs[0]), batch.labels[0], label_smoothing=0.5).backward()
    torch.optim.SGD(plain.parameters(), 0.1).step()
    simulation.step()
    assert_same(simulation.trained().weights, plain)


@pytest.mark.parametrize("name", GRADIENT_METHODS.split())
def test_every_method_uses_the_users_own_loss(name):
    method = PERSONALIZE[name](objective=NoLoss(), local_steps=2)
    first = simulate(method, toy_federation([20, 24, 9])).trained().weights
    simulation = simulate(method, toy_federation([20, 24, 9]))
    for _ in range(simulation.rounds):
        simulation.step()
    matrices = (w.params["encoder.0.weight"][0] for w in (simulation.trained().weights, first))
    torch.testing.assert_close(*matrices)


def test_a_train_that_a_method_would_ignore_gets_a_warning():
    class Own(Supervised):
        def train(self, site, optimizer):
            return super().train(site, optimizer)

    [warning] = train(fedkin.Ditto(objective=Own())).report["warnings"]
    assert "never calls Own.train" in warning
    assert train(fedkin.FedAvg(objective=Own())).report["warnings"] == []


def frozen_base(inputs=6):
    base = nn.Linear(inputs, 5000).requires_grad_(False)
    return nn.Sequential(nn.Flatten(), base, nn.ReLU(), nn.AdaptiveAvgPool1d(4), nn.Linear(4, 5))


def test_frozen_parameters_are_not_sent_or_averaged_and_are_stored_once(tmp_path):
    module = seeded(frozen_base)
    quiet = {"report": fedkin.Report(html=False), "privacy": fedkin.Privacy(secure=False)}
    result = train(fedkin.Ditto(), module, out=tmp_path, **quiet)
    trained = 4 * 5 + 5 + 5 * 3 + 3
    sent = [e["bytes"] for e in Ledgers.open(tmp_path).read("s0") if e["kind"] == "model"]
    assert sent == [4 * trained] * 2
    for each in (result, fedkin.open_run(tmp_path, model=frozen_base())):
        assert torch.equal(each.model("s1").network.encoder[1].weight, module[1].weight)
    [checkpoint] = tmp_path.glob("checkpoints/personalize/round-*2/state.safetensors")
    assert sum(t.numel() for t in safetensors.torch.load_file(checkpoint).values()) == 4 * trained
    assert (tmp_path / "models.safetensors").stat().st_size < 1.1 * 4 * 35_000


def test_real_sites_get_frozen_parameters_once(tmp_path):
    write_three_sites(tmp_path / "sites")
    (tmp_path / "job.toml").write_text(JOB)
    (tmp_path / "thawing.py").write_text(
        "from torch import nn\nnet = lambda: nn.Sequential(nn.Flatten(), "
        "nn.Linear(64, 900).requires_grad_(False), nn.Linear(900, 1), nn.Linear(1, 4))"
    )
    settings = {"model.name": "thawing:net", "personalize.train_encoder": True}
    wire = Wire(tmp_path, code=("thawing:net",))
    wire.run(settings)
    trained = [raw for raw in wire.heard if b"score_sums" not in raw]
    assert max(map(len, trained)) < 20_000  # the frozen layer has 234,000 bytes
    assert_same_models(simulated(tmp_path, settings), wire.outs)


class Counting(fedkin.FedAvg):
    """Counts the examples without labels, in a single round."""

    uses_unlabeled: ClassVar[bool] = True

    def rounds_needed(self, rounds):
        return 1

    def round(self, state, sites):
        state.unlabeled = int(sites.sum(self.count_unlabeled).unlabeled)
        return state

    @on_site(releases={"unlabeled": statistic()}, batched=False)
    def count_unlabeled(self, site):
        count = sum(batch.inputs.shape[1] for batch in site.unlabeled())
        return {"unlabeled": site.sizes.new_tensor([count])}

    def network(self, encoder, features, classes):
        return nn.Sequential(OrderedDict(encoder=encoder, head=nn.Linear(features, classes, False)))

    def alone(self, site, model):
        model.params["head.weight"].zero_()  # it always answers the first class
        return model

    def summary(self, state):
        return {"unlabeled": state.unlabeled}


class HandingOver(fedkin.FedAvg):
    name: ClassVar[str] = "handing-over"

    def suited_to(self, inputs):
        return Counting() if inputs.kind == "features" else self


def test_a_method_can_hand_over_read_unlabeled_features_and_fit_its_own_baseline(tmp_path):
    sites = toy_federation([20, 24])
    sites = replace(sites, sites=tuple(replace(s, labeled=s.labeled[:5]) for s in sites.sites))
    settings = {"model": "mlp", "rounds": 9, "train_encoder": False, "progress": False}
    section = fedkin.train(HandingOver(), sites, out=tmp_path, **settings).report["personalize"]
    assert (section["method"], section["rounds"], section["unlabeled"]) == ("handing-over", 1, 34)
    assert section["alone"] == 10 * int((sites.labels[sites.rows("test")] == 0).sum())
    assert fedkin.open_run(tmp_path).model("s0").head.network.head.bias is None
