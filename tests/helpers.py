"""Small federations and simulations for the tests."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import fedkin
from fedkin.config.sections import Runtime
from fedkin.core import Weights
from fedkin.core.releases import Protection
from fedkin.core.sum_method import SumMethod
from fedkin.data import Federation, SiteRows
from fedkin.data.modalities import modality_of
from fedkin.data.readers import built_in
from fedkin.models.trained import Standardize
from fedkin.privacy.budget import BudgetShare
from fedkin.runs import networks
from fedkin.runs.stage_plan import inputs_of
from fedkin.simulation.stage import Simulation

SMALL_SPECTRAL = fedkin.Spectral(embedding=4, hidden=8)
SMALL_BYOL = fedkin.BYOL(embedding=4, hidden=8)
SMALL_SIMCLR = fedkin.SimCLR(embedding=4, hidden=8)
SHORT = {"local_steps": 2, "batch_size": 8}

EVERY_METHOD = {
    "fedsc": fedkin.FedSC(objective=SMALL_SPECTRAL, share_views=2, share_records=9, **SHORT),
    "fedema": fedkin.FedEMA(objective=SMALL_BYOL, **SHORT),
    "fedema-paper": fedkin.FedEMA(objective=SMALL_BYOL, divergence="distance", **SHORT),
    "fedavg-spectral": fedkin.FedAvg(objective=SMALL_SPECTRAL, local_epochs=1, batch_size=8),
    "fedavg-byol": fedkin.FedAvg(objective=SMALL_BYOL, **SHORT),
    "local-byol": fedkin.Local(objective=SMALL_BYOL, **SHORT),
    "central-spectral": fedkin.Central(objective=SMALL_SPECTRAL, **SHORT),
    "fedema-ablated": fedkin.FedEMA(
        objective=fedkin.BYOL(embedding=4, hidden=8, predictor=False, stop_gradient=False),
        encoder_keep=0.4,
        **SHORT,
    ),
    "fedu": fedkin.FedU(objective=SMALL_BYOL, threshold=0.05, **SHORT),
    "fedx": fedkin.FedX(objective=SMALL_SIMCLR, **SHORT),
    "fedca": fedkin.FedCA(
        objective=SMALL_SIMCLR,
        dictionary=12,
        site_entries=9,
        entry_decay=0.5,
        reference_steps=2,
        **SHORT,
    ),
    "fedavg-simclr": fedkin.FedAvg(objective=SMALL_SIMCLR, **SHORT),
    "fedavg-simsiam": fedkin.FedAvg(objective=fedkin.SimSiam(embedding=4, hidden=8), **SHORT),
    "fedavg-moco-v1": fedkin.FedAvg(objective=fedkin.MoCoV1(embedding=4, queue=20), **SHORT),
    "fedavg-moco-v2": fedkin.FedAvg(
        objective=fedkin.MoCoV2(embedding=4, hidden=8, queue=5), **SHORT
    ),
    "search": fedkin.Search(**SHORT),
    "pfedme": fedkin.PFedMe(server_rate=1.5, own_model="restarted", **SHORT),
    "ditto": fedkin.Ditto(pull=1, **SHORT),
    "apfl": fedkin.APFL(lr=0.1, **SHORT),
    "per-fedavg": fedkin.PerFedAvg(adapt_lr=0.1, **SHORT),
    "per-fedavg-first-order": fedkin.PerFedAvg(variant="first-order", **SHORT),
    "l2sgd": fedkin.L2SGD(pull=5, **SHORT),
    "ifca": fedkin.IFCA(contexts=2, choice_records=9, **SHORT),
    "fedavg-finetune": fedkin.FedAvgFinetune(finetune_steps=3, **SHORT),
    "cgpfl": fedkin.CGPFL(contexts=2, context_rate=0.7, weight_decay=0.01, lr=0.03, **SHORT),
    "cgpfl-auto": fedkin.CGPFL(local_epochs=1, batch_size=8),
    "fedavg": fedkin.FedAvg(momentum=0.9, clip_norm=0.5, local_epochs=2, batch_size=8),
    "fedavg-own-statistics": fedkin.FedAvg(statistics="local", **SHORT),
    "fedavg-adam": fedkin.FedAvg(local_optimizer="adam", **SHORT),
    "fedprox": fedkin.FedProx(pull=2, **SHORT),
    "scaffold": fedkin.Scaffold(server_rate=1.5, local_epochs=1, batch_size=8),
    "fedadam": fedkin.FedAdam(**SHORT),
    "fedbn": fedkin.FedBN(**SHORT),
    "fedrep": fedkin.FedRep(head_passes=1, **SHORT),
    "local": fedkin.Local(**SHORT),
    "central": fedkin.Central(**SHORT),
}
FROM_SUMS = {
    "fedsc-linear": fedkin.LinearFedSC(),
    "head-blend": fedkin.HeadBlend(),
    **{f"head-{rule}": fedkin.Head(rule=rule) for rule in ("ridge", "lda", "means")},
    "head-logistic": fedkin.Head(own_weight=1),
    "dp-linear": fedkin.DPLinear(exchanges=3),
    "glm": fedkin.GLM(),
    "boosting": fedkin.Boosting(trees=4),
    "table-blend": fedkin.TableBlend(trees=4),
    "class-totals": fedkin.ClassTotals(),
    "dp-blend": fedkin.DPBlend(),
    "normal-patches": fedkin.NormalPatches(),
    "label-totals": fedkin.LabelTotals(),
    "label-blend": fedkin.LabelBlend(),
    "auto": fedkin.Auto(search=SHORT, exchanges=2, trees=2),
}
every_method = pytest.mark.parametrize("method", EVERY_METHOD.values(), ids=EVERY_METHOD)


def needs_data(name):
    reason = f"{name} is not on this machine: set FEDKIN_DATA to a folder that holds it"
    return pytest.mark.skipif(built_in.find(name) is None, reason=reason)


def toy_federation(sizes, shape=(6,), classes=3, test=5, seed=0, names=None):
    """Each site sees the classes around its own offset. Images are uint8, vectors float64."""
    rng = np.random.default_rng(seed)
    centers, inputs, labels, sites, start = rng.normal(size=(classes, *shape)), [], [], [], 0
    for number, size in enumerate(sizes):
        own = rng.integers(classes, size=size + test)
        inputs.append(centers[own] + rng.normal(size=shape) + rng.normal(size=(len(own), *shape)))
        labels.append(own)
        train, held = np.split(start + np.arange(len(own)), [size])
        name = names[number] if names else f"s{number}"
        sites.append(SiteRows(name, train, train, held[:0], held))
        start += len(own)
    tensor = torch.from_numpy(np.concatenate(inputs))
    if len(shape) == 3:
        tensor = (128 + 30 * tensor).clamp(0, 255).to(torch.uint8)
    labels = torch.from_numpy(np.concatenate(labels))
    return Federation(tensor, labels, tuple(map(str, range(classes))), tuple(sites))


def site_data(federation, number):
    rows = federation.sites[number].train
    return federation.inputs[rows], federation.labels[rows]


def pooled_data(federation):
    rows = federation.rows("train")
    return federation.inputs[rows], federation.labels[rows]


def views_for(augment, shape):
    modality = modality_of(shape)
    usual = {"preset": modality.usual_views(shape)}
    return augment.completed(usual, modality.augments, modality.name)


def matrix_share(privacy, mu, records, releases):
    """The budget of FedSC's matrix."""
    protection = Protection("matrix", mu, None, range(releases))
    return BudgetShare.for_matrix(privacy, protection, records, releases)


def seeded(build):
    with fedkin.core.Key("test").seeding_torch():
        return build()


def dense_encoder(inputs=6):
    return seeded(lambda: nn.Sequential(nn.Linear(inputs, 5), nn.ReLU()))


def conv_encoder():
    """For 1 x 6 x 6 images, with the layers that are hard to batch."""
    return seeded(
        lambda: nn.Sequential(
            nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.Tanh(), nn.Dropout(0.2), nn.Flatten()
        )
    )


def simulate(method, federation, encoder=None, *, engine="batched", precision="float64", **more):
    """A simulation before round 1, on unscaled inputs."""
    encoder = dense_encoder() if encoder is None else encoder
    shape, classes = federation.shape, len(federation.classes)
    if isinstance(method, SumMethod) and method._inputs is None:
        method = method.suited_to(inputs_of(federation.spec))
    network = networks.with_heads(encoder, method, shape, classes, seed=0)
    runtime = Runtime(engine=engine, precision=precision, device=more.pop("device", "cpu"))
    defaults = {"rounds": 4, "standardize": Standardize(torch.zeros(1), torch.ones(1))}
    return Simulation(method, network, federation, runtime=runtime, **defaults | more)


def finish(simulation):
    return [simulation.step() for _ in range(simulation.round, simulation.rounds)]


def schedule(simulation, participants):
    """Fixes who takes part in each round."""
    simulation.participants = lambda round: participants[round - 1]
    return simulation


def batches_of(simulation, site, round, steps=None, purpose="batches"):
    """The batches that a site draws, for a plain version of a method to train on."""
    return list(simulation.sites.batch_of([site], round).batches(steps, purpose))


def as_module(simulation, weights=None, site=0):
    """A plain copy of the network, with one site's weights."""
    module = copy.deepcopy(simulation.sites.network.module).train()
    if weights is not None:
        weights[torch.tensor([site])].load_into(module)
    return module


def assert_same(actual, expected, tolerance=1e-9):
    actual, expected = (
        Weights.of(w) if isinstance(w, nn.Module) else w for w in (actual, expected)
    )
    torch.testing.assert_close(
        dict(actual.items()), dict(expected.items()), rtol=tolerance, atol=tolerance
    )


def flat(module):
    return nn.utils.parameters_to_vector(module.parameters()).detach().clone()


TINY_JOB = """\
checkpoint_seconds = 0
data.source = "digits"
split = { sites = 4, by = "classes", classes = 3, examples = 300, labels_per_site = 12 }
model = { name = "mlp", width = 16 }
pretrain = { method = "fedsc", rounds = 6, local_steps = 2, embedding = 4, hidden = 0 }
personalize = { method = "cgpfl", rounds = 6, local_steps = 2, contexts = 2 }
evaluate.draws = 1
privacy.secure = false
report.html = false
"""


def run_tiny(folder, out="run", **overrides):
    """Both stages in under a second. Dots in a setting's name are written __."""
    (folder / "job.toml").write_text(TINY_JOB)
    dotted = {key.replace("__", "."): value for key, value in overrides.items()}
    return fedkin.run(folder / "job.toml", folder / out, overrides=dotted, progress=False)
