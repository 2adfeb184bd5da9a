"""Readers of real sites' totals of signals. Each is also shown to work where it should."""

import shutil

import numpy as np
import pytest
import scipy
import torch
from torch.nn.functional import normalize
from waves import cut, waves, write_waves

import fedkin
from fedkin.data.modalities.signals import Signals
from fedkin.models import random_conv
from fedkin.models.random_conv import RandomConvolutions
from wired import Consortium, assert_same_models, simulated

SHAPE = {"channels": 1, "steps": 12}
QUICK = {"evaluate.baselines": False, "model.width": 16}


def consortium(folder, out="first"):
    if not (folder / "job.toml").exists():
        fedkin.init(folder / "sites", folder / "job.toml")
    sites = Consortium(folder, out)
    sites.result = sites.run(QUICK)
    return sites


def totals(sites):
    """Each class's total, with its count last."""
    labels = sum(len(np.load(path)["y"]) for path in sites.paths.values())
    found = [labels * own["totals"] for name, _, own in sites.totals if own and name == "totals"]
    return found[0] if found else None


def windows_read(sites):
    """Solves a total of class a for its windows. Returns how many it finds exactly, of how many.

    The last site takes its own part out, and is helped by starting from a rough copy of each.
    """
    *others, known = (torch.tensor(np.load(at)["x"][::2]).float() for at in sites.paths.values())
    truth, encoder = torch.cat(others), RandomConvolutions(known.shape[1:], QUICK["model.width"])

    def shapes(windows):
        return normalize(encoder(windows)[:, : encoder.depth_widths[0][0]])

    total = totals(sites)[0, :-1] - shapes(known).sum(0)
    guesses = truth + 0.3 * torch.randn(truth.shape, generator=torch.Generator().manual_seed(0))
    optimizer = torch.optim.Adam([guesses.requires_grad_()], 0.03)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 400)
    for _ in range(400):
        misfit = (shapes(guesses).sum(0) - total).square().sum()
        optimizer.zero_grad(), misfit.log().backward(), optimizer.step(), schedule.step()
    own, found = (normalize((x - x.mean(2, keepdim=True)).flatten(1)) for x in (truth, guesses))
    return int(((own * found).sum(1) > 0.998).sum()), len(truth)


def test_the_least_crowd_cannot_be_solved_for_its_windows(tmp_path):
    write_waves(tmp_path, "nothing", 8, "abcd", **SHAPE)
    sites = consortium(tmp_path)
    ledger = [entry for entry in sites.ledger("a") if entry["protection"] != "public"]
    assert [(own["field"], own["protection"]) for own in ledger] == [("totals", "crowd")]
    assert_same_models(simulated(tmp_path, QUICK), sites.outs)
    assert windows_read(sites) == (0, Signals.least_crowd)


def test_a_crowd_that_hides_vectors_would_show_windows(tmp_path, monkeypatch):
    write_waves(tmp_path, "nothing", 2, "abcd", **SHAPE)
    assert totals(consortium(tmp_path)) is None
    monkeypatch.setattr(Signals, "least_crowd", 0)
    assert windows_read(consortium(tmp_path, "lax")) == (3, 3)


@pytest.mark.parametrize(("stride", "is_crowd"), [(1, False), (64, True)])
def test_windows_that_are_mostly_the_same_count_once(tmp_path, stride, is_crowd):
    (tmp_path / "sites").mkdir()
    for seed, site in enumerate("abc"):
        recordings = waves("nothing", 2, seed, steps=800)[0]
        x = np.concatenate([cut(own, 64, stride)[:12] for own in recordings])
        np.savez(tmp_path / f"sites/{site}.npz", x=x, y=np.repeat(["a", "b"], 12))
    assert (totals(consortium(tmp_path)) is not None) == is_crowd


def test_other_units_make_no_new_records(tmp_path):
    write_waves(tmp_path, "level", 16)
    first = totals(consortium(tmp_path))
    write_waves(tmp_path, "level", 16, change=lambda x: x * [[1000], [0.01]] + [[5000], [-1]])
    write_waves(tmp_path, "level", 16, "a", change=lambda x: np.r_[x[:1, :, ::-1] + 1, 7 * x[1:]])
    torch.testing.assert_close(totals(consortium(tmp_path, "again")), first)

    for site in "abc":
        shutil.rmtree(account := tmp_path / site / "local/fedkin/account")
        account.mkdir()
    assert (totals(consortium(tmp_path, "forgetful")) - first).abs().max() > 0.01


def weights_read(folder):
    """Returns how many of a class's 16 flat channels a list of whole numbers finds the value of."""
    rng, listed = np.random.default_rng(0), np.arange(40, 140)
    hidden = rng.choice(listed, 16, replace=False)  # such as each patient's weight

    def windows(weights):
        flat = np.broadcast_to(np.reshape(weights, (-1, 1)), (len(weights), 32))
        return np.stack([rng.normal(size=flat.shape), flat], 1).astype(np.float32)

    (folder / "sites").mkdir(parents=True)
    x, y = windows([*hidden, *hidden]), np.repeat(["a", "b"], 16)
    for at, site in enumerate("abcd"):
        np.savez(folder / f"sites/{site}.npz", x=x[at::4], y=y[at::4])
    fedkin.init(folder / "sites", folder / "job.toml")
    sites = Consortium(folder)
    sites.run({"evaluate.baselines": False})

    encoder, total = RandomConvolutions((2, 32)), totals(sites)[0, :-1]
    usual = encoder(torch.from_numpy(windows(listed.repeat(20))))[:, : len(total)]
    levels = normalize(usual).view(len(listed), 20, -1).mean(1)[:, -256:]
    found = listed[scipy.optimize.nnls(levels.T.double(), total[-256:].double())[0].argsort()[-16:]]
    return len(set(found) & set(hidden))


def test_a_total_shows_no_windows_own_level(tmp_path, monkeypatch):
    assert weights_read(tmp_path / "coarse") <= 6  # guessing finds 2.6
    monkeypatch.setattr(random_conv, "COARSE", random_conv.FINEST)
    assert weights_read(tmp_path / "fine") >= 12
