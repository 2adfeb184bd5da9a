"""A new task, and a new kind of example, is one class and its entry in a list."""

from typing import ClassVar

import numpy as np
import pytest
from sklearn.linear_model import PoissonRegressor

import fedkin
from fedkin.data.modalities import MODALITIES
from fedkin.data.modalities.base import Modality
from fedkin.tasks import TASKS
from fedkin.tasks.base import Expansion, Task
from files import as_text
from wired import Wire, assert_same_models, simulated


class Counts(Task):
    """Poisson regression."""

    name = "count"
    description = "a count"
    strata = ("count",)
    ratio = "rate ratio"
    answer_columns: ClassVar = {"rate": (1.0, 0.0)}

    def metrics(self, classes):
        return TASKS["number"].metrics(classes)

    def expand(self, scores, targets):
        rates = np.exp(scores)
        loss = (rates[:, 0] - targets * scores[:, 0]).sum()
        return Expansion(loss, rates - targets[:, None], rates, lambda v: rates[..., None] * v)

    def outputs(self, scores, deviation):
        return (scores * scores.new_tensor([1, 0.5])).exp()


def test_a_new_task_is_fitted_scored_and_answered_at_real_sites(tmp_path, monkeypatch):
    monkeypatch.setitem(TASKS, Counts.name, Counts())
    rng = np.random.default_rng(0)
    x = rng.normal(size=(3, 80, 2)).round(3)
    visits = rng.poisson(np.exp(1 + x @ [0.5, -0.3]))
    (tmp_path / "sites").mkdir()
    for name, columns, counts in zip("abc", x, visits, strict=True):
        rows = [["age", "dose", "visits"], *np.c_[columns, counts].tolist()]
        (tmp_path / f"sites/{name}.csv").write_text(as_text(rows))
    (tmp_path / "job.toml").write_text(
        'data = { sites = "sites", label = "visits", task = "count" }\n'
        'personalize = { method = "glm", penalty = 0, site_effects = false }\n'
    )
    wire = Wire(tmp_path)
    wire.run()
    assert_same_models(simulated(tmp_path), wire.outs)
    pooled = PoissonRegressor(alpha=0, tol=1e-10).fit(x.reshape(-1, 2), visits.ravel())
    rates = [row["rate"] for row in fedkin.predict(wire.out("a"), tmp_path / "sites/a.csv")]
    assert rates == pytest.approx(pooled.predict(x[0]), rel=1e-3)


class Recordings(Modality):
    """Channels over time. A view runs backwards."""

    name = "recordings"
    views = 0

    def has_form(self, form):
        return not isinstance(form, str) and list(form) == [1, 2, 50]

    def described(self, form):
        return "recordings"

    def usual_views(self, shape):
        return "vectors"

    def distorted(self, examples, augment, rng, in_range):
        self.views += 1
        return examples.flip(-1)


def test_a_new_modality_is_agreed_on_augmented_and_predicted(tmp_path, request):
    MODALITIES.insert(0, recordings := Recordings())
    request.addfinalizer(lambda: MODALITIES.remove(recordings))
    rng, labels = np.random.default_rng(0), np.arange(40) % 2
    (tmp_path / "sites").mkdir()
    for name in "abc":
        inputs = rng.normal(size=(40, 1, 2, 50)) + labels[:, None, None, None]
        np.savez(tmp_path / f"sites/{name}.npz", inputs=inputs.astype("f"), labels=labels)
    (tmp_path / "job.toml").write_text(
        'data.sites = "sites"\nmodel = { name = "mlp", width = 16 }\nsplit.folds = 0\n'
        "pretrain = { rounds = 1, local_steps = 1, embedding = 4, hidden = 0, lr = 0.001 }\n"
        'personalize = { method = "fedavg", rounds = 5, lr = 0.1 }\n'
    )
    simulated(tmp_path)
    rows = fedkin.predict(tmp_path / "simulated", tmp_path / "sites/a.npz", site="a")
    assert recordings.views and np.mean([int(row["label"]) for row in rows] == labels) > 0.9
