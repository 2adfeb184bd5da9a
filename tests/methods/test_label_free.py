"""Each label-free method against a slow version of its equations, on plain float64 modules."""

import copy
from dataclasses import replace

import pytest
import torch
from torch.nn.functional import cosine_similarity, normalize
from torch.nn.utils import vector_to_parameters
from torch.testing import assert_close

import fedkin
from helpers import (
    SMALL_BYOL,
    SMALL_SIMCLR,
    as_module,
    assert_same,
    batches_of,
    finish,
    flat,
    simulate,
    toy_federation,
)

SIZES, ROUNDS = [7, 12], 3
SHORT = {"local_steps": 2, "batch_size": 4, "lr": 0.05, "schedule": "constant"}


def start(method, sites=None):
    sites = sites or toy_federation(SIZES)
    return simulate(method, sites, rounds=ROUNDS, augment=fedkin.Augment(noise=0.5))


def sgd(*modules):
    params = [parameter for module in modules for parameter in module.parameters()]
    return torch.optim.SGD(params, 0.05, momentum=0.9, weight_decay=5e-4)


def step(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def blend(module, other, keep):
    vector_to_parameters(keep * flat(module) + (1 - keep) * flat(other), module.parameters())


def assert_federates_like(simulation, train):
    """``train(model, site, round)`` trains a site's copy of the shared model in place."""
    shared = as_module(simulation)
    for round in range(1, ROUNDS + 1):
        models = [copy.deepcopy(shared) for _ in SIZES]
        for site, model in enumerate(models):
            train(model, site, round)
        mean = sum(size * flat(model) for size, model in zip(SIZES, models, strict=True))
        vector_to_parameters(mean / sum(SIZES), shared.parameters())
    lines = finish(simulation)
    assert_close(simulation.state.model.flat()[0], flat(shared), rtol=1e-8, atol=1e-8)
    return lines


def pick_out(query, positive, negatives, t):
    scores = [(cosine_similarity(query, key, dim=0) / t).exp() for key in (positive, *negatives)]
    return -(scores[0] / sum(scores)).log()


def nt_xent(u, v, t):
    rows, half = [*u, *v], len(u)
    partners = [(i, (i + half) % len(rows)) for i in range(len(rows))]
    return sum(
        pick_out(rows[i], rows[j], [z for k, z in enumerate(rows) if k not in (i, j)], t)
        for i, j in partners
    ) / len(rows)


def test_simclr():
    simulation = start(fedkin.FedAvg(objective=SMALL_SIMCLR, **SHORT))

    def train(model, site, round):
        optimizer = sgd(model)
        for batch in batches_of(simulation, site, round):
            step(optimizer, nt_xent(*map(model, batch.views(2)[0]), 0.2))

    assert_federates_like(simulation, train)


@pytest.mark.parametrize("ablation", [{}, {"predictor": False}, {"stop_gradient": False}], ids=str)
def test_simsiam(ablation):
    simulation = start(
        fedkin.FedAvg(objective=fedkin.SimSiam(embedding=4, hidden=8, **ablation), **SHORT)
    )
    sg = (lambda z: z) if "stop_gradient" in ablation else torch.Tensor.detach

    def train(model, site, round):
        optimizer = sgd(model)
        for batch in batches_of(simulation, site, round):
            z1, z2 = map(model[:2], batch.views(2)[0])
            p1, p2 = (z1, z2) if "predictor" in ablation else map(model.predictor, (z1, z2))
            step(
                optimizer,
                -(cosine_similarity(p1, sg(z2)) + cosine_similarity(p2, sg(z1))).mean() / 2,
            )

    assert_federates_like(simulation, train)


@pytest.mark.parametrize(("kind", "t"), [(fedkin.MoCoV1, 0.07), (fedkin.MoCoV2, 0.2)])
def test_moco(kind, t):
    simulation = start(
        fedkin.FedAvg(objective=kind(embedding=4, queue=11, target_decay=0.9), **SHORT)
    )
    queues, targets = [list(queue) for queue in simulation.sites.private.table["queue"].clone()], {}

    def train(model, site, round):
        target, optimizer = targets.setdefault(site, copy.deepcopy(model)), sgd(model)
        for batch in batches_of(simulation, site, round):
            views = batch.views(2)[0]
            (q1, q2), (k1, k2) = map(model, views), (target(view).detach() for view in views)
            pairs = zip([*q1, *q2], [*k2, *k1], strict=True)
            step(optimizer, sum(pick_out(q, k, queues[site], t) for q, k in pairs) / len(q1))
            blend(target, model, 0.9)
            queues[site] = [*k1, *k2, *queues[site]][:11]

    assert_federates_like(simulation, train)


def train_byol(model, target, batches, target_decay=0.99, stop_gradient=True, **_):
    optimizer = sgd(model) if stop_gradient else sgd(model, target)
    for batch in batches:
        views = batch.views(2)[0]
        (p1, p2), (t1, t2) = map(model, views), map(target, views)
        step(optimizer, (4 - 2 * cosine_similarity(p1, t2) - 2 * cosine_similarity(p2, t1)).mean())
        blend(target, model[:2], target_decay)


@pytest.mark.parametrize(
    "ablation",
    [
        {},
        {"predictor": False},
        {"target_decay": 1},
        {"update_both": True},
        {"target_decay": 1, "stop_gradient": False},
    ],
    ids=str,
)
def test_byol_and_its_ablations(ablation):
    objective = fedkin.BYOL(embedding=4, hidden=8, **ablation)
    simulation, targets = start(fedkin.FedAvg(objective=objective, **SHORT)), {}
    assert bool(simulation.state.model.part("predictor").params) != ("predictor" in ablation)

    def train(model, site, round):
        if round == 1 or "update_both" in ablation:
            targets[site] = copy.deepcopy(model[:2])
        train_byol(model, targets[site], batches_of(simulation, site, round), **ablation)

    assert_federates_like(simulation, train)


@pytest.mark.parametrize(
    ("encoder", "predictor"), [(0.3, 0.6), ("divergence", 0), (0, "divergence")]
)
def test_fedemas_constant_and_partial_mixing(encoder, predictor):
    keeps = {"encoder_keep": encoder, "predictor_keep": predictor, "divergence": "distance"}
    simulation, own = start(fedkin.FedEMA(objective=SMALL_BYOL, scale=0.5, **keeps, **SHORT)), {}

    def train(model, site, round):
        last, target = own.get(site, (model, copy.deepcopy(model[:2])))
        mu = min(0.5 * (flat(last[:2]) - flat(model[:2])).norm(), 1)
        for part, keep in ((slice(2), encoder), (slice(2, 3), predictor)):
            blend(model[part], last[part], 1 - (mu if keep == "divergence" else keep))
        train_byol(model, target, batches_of(simulation, site, round))
        own[site] = model, target

    assert_federates_like(simulation, train)


def test_fedu():
    simulation = start(fedkin.FedU(objective=SMALL_BYOL, threshold=0.12, **SHORT))
    targets, kept, branches = {}, {}, []

    def train(model, site, round):
        target, received = targets.setdefault(site, copy.deepcopy(model[:2])), copy.deepcopy(model)
        branches.append(kept.get(site) is not None)
        model.predictor = kept.get(site) or model.predictor
        train_byol(model, target, batches_of(simulation, site, round))
        pairs = zip(model[:2].parameters(), received[:2].parameters(), strict=True)
        drift = torch.stack([(p - q).norm() for p, q in pairs if p.ndim == 2]).mean()
        kept[site] = copy.deepcopy(model.predictor) if drift >= 0.12 else None

    lines = assert_federates_like(simulation, train)
    assert [taken for line in lines for taken in line["own_predictor"].values()] == branches
    assert set(branches[2:]) == {True, False}


def test_fedx():
    simulation = start(fedkin.FedX(objective=SMALL_SIMCLR, mixture_temperature=0.3, **SHORT))

    def relational(u, v, anchors):
        def ranking(z, t):
            return (cosine_similarity(z[None], anchors) / t).softmax(0)

        total = 0
        for pair in zip(u, v, strict=True):
            mixture = sum(ranking(z, 0.3) for z in pair) / 2
            total += sum((mixture * (mixture / ranking(z, 0.2)).log()).sum() for z in pair) / 2
        return total / len(u)

    def train(model, site, round):
        shared, optimizer = copy.deepcopy(model[:2]).eval().requires_grad_(False), sgd(model)
        draws = (batches_of(simulation, site, round, None, p) for p in ("batches", "anchors"))
        for batch, other in zip(*draws, strict=True):
            (x1, x2), anchors = batch.views(2)[0], other.views(1)[0, 0]
            z1, z2, z_anchors = map(model[:2], (x1, x2, anchors))
            p1, p2 = model(x1), model(x2)
            contrastive = nt_xent(z1, z2, 0.2) + nt_xent(p1, shared(x2), 0.2)
            step(
                optimizer,
                contrastive + relational(z1, z2, z_anchors) + relational(p1, p2, shared(anchors)),
            )

    assert_federates_like(simulation, train)


@pytest.mark.parametrize("has_public", [False, True])
def test_fedca(has_public):
    sites = toy_federation(SIZES)
    sites = replace(sites, public=sites.inputs[-5:] * 2) if has_public else sites
    settings = {"dictionary": 10, "site_entries": 9, "alignment": 0.3, "reference_steps": 3}
    simulation = start(
        fedkin.FedCA(objective=SMALL_SIMCLR, entry_decay=0.5, **settings, **SHORT), sites
    )
    reference, entries, pools = as_module(simulation), [0, 0], {0: []}
    if has_public:
        optimizer = sgd(reference)
        for batch in simulation.selected([], 1).public.batches(3, "reference"):
            step(optimizer, nt_xent(*map(reference, batch.views(2)[0]), 0.2))

    def train(model, site, round):
        rng = simulation.selected([], round).key("dictionary").generator()
        pool = pools[round - 1]
        dictionary, optimizer = [pool[i] for i in rng.permutation(len(pool))[:10]], sgd(model)
        for number, batch in enumerate(batches_of(simulation, site, round)):
            z1, z2 = map(model, batch.views(2)[0])
            loss = sum(
                pick_out(z1[i], z2[i], [*z2[:i], *z2[i + 1 :], *dictionary], 0.2) for i in range(4)
            )
            if has_public:
                x = list(simulation.selected([], round).public.batches())[number].inputs[0]
                for depth in (1, 2):
                    loss += 0.3 * (model[:depth](x) - reference[:depth](x)).square().sum()
            step(optimizer, loss / 4)
        tracked = next(simulation.sites.batch_of([site], 1).records(9, fresh=False)).inputs[0]
        entries[site] = 0.5 * entries[site] + 0.5 * model(tracked).detach()
        pools.setdefault(round, []).extend(normalize(entries[site]))

    assert_federates_like(simulation, train)
    assert len(simulation.state.pool) == 7 + 9
    assert simulation.bytes_sent["features"] == ROUNDS * 2 * 9 * 4 * 8


def test_fedu_is_fedavg_when_nobody_reaches_the_threshold():
    methods = fedkin.FedU(objective=SMALL_BYOL, threshold=9), fedkin.FedAvg(objective=SMALL_BYOL)
    fedu, fedavg = map(start, methods)
    finish(fedu), finish(fedavg)
    assert_same(fedu.state.model, fedavg.state.model, tolerance=0)
