"""Every method, real sites, and using a run, on the pretend GPU."""

import contextlib
import functools
from dataclasses import replace

import pytest
import tomli_w
import torch

import fedkin
from encoders import save_encoder
from fedkin.core import Key
from fedkin.deploy.protocol import job_config
from fedkin.methods import PERSONALIZE, PRETRAIN
from fedkin.methods.sums.tables.base import TableMethod
from fedkin.models.layers import AveragePool
from fedkin.objectives import LABEL_FREE
from files import write_clinics, write_plants, write_site
from pretend_gpu import pretend_gpu
from wired import Wire

COMMON = """\
data.sites = "sites"
evaluate = { draws = 1, every = 0 }
report.html = false
split.folds = 0
policy.forbid = []
"""
CONVOLUTIONAL = {"name": "small-conv", "width": 2, "features": 8, "norm": "batch"}
FIRST = "pretrain = { rounds = 2, local_steps = 1, embedding = 4, hidden = 8, share_views = 1 }\n"
SECOND = """\
[personalize]
method = "cgpfl"
rounds = 2
local_steps = 1
inner_steps = 2
fedavg-finetune.finetune_steps = 1
"""
DENSE = {"model": {"name": "mlp", "width": 4, "features": 8}}
ON_PUBLISHED = ("fedsc-linear", "head", "head-blend", "class-totals", "dp-blend", "normal-patches")
FOR_LABELS = ("label-totals", "label-blend")
ON_THE_CPU = {name for name, method in PERSONALIZE.items() if issubclass(method, TableMethod)}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Two sites, which draw no report when they are real."""
    accept, quiet = job_config.accept, fedkin.Report(html=False)
    monkeypatch.setattr(job_config, "accept", lambda *given: replace(accept(*given), report=quiet))
    monkeypatch.chdir(tmp_path)
    write_clinics(tmp_path / "sites")
    return tmp_path


@contextlib.contextmanager
def on_gpu(kind="cuda", **more):
    """Also requires that the GPU did work."""
    with pretend_gpu(kind, **more) as gpu:
        yield gpu
    assert gpu.products[kind]


def write_job(folder, stages, settings):
    """Writes the job with the settings' "model", and returns the other settings."""
    settings = dict(settings or {})
    model = tomli_w.dumps({"model": settings.pop("model", CONVOLUTIONAL)})
    (folder / "job.toml").write_text(COMMON + stages + model)
    return settings if "data.label" in settings else {"data.size": 8} | settings


def simulate(folder, stages, settings=None, out="run"):
    settings = write_job(folder, stages, settings)
    return fedkin.run("job.toml", out, overrides=settings, progress=False)


def serve(folder, stages, settings=None, sites_device="auto"):
    settings = write_job(folder, stages, settings)
    result = Wire(folder, policy=fedkin.Policy(forbid=()), device=sites_device).run(settings)
    assert not result.report["deployment"]["unfinished"]
    return result


def ways(methods):
    """Each method simulated, and at real sites unless it pools their data."""
    pairs = [(name, simulate) for name in sorted(methods)]
    pairs += [(name, serve) for name in sorted(methods) if not methods[name].pools_data]
    return pytest.mark.parametrize(("method", "run"), pairs)


def suiting(folder, stage, method):
    """The settings that choose a method, with the model and the data that it needs."""
    chosen = {f"{stage}.method": method}
    if method == "normal-patches":
        chosen |= {"data.task": "anomaly", "data.normal": "dark"}
    if method in FOR_LABELS:
        chosen |= {"data.task": "labels"}
    if method in ON_PUBLISHED + FOR_LABELS:
        save_encoder(folder / "encoder")
        return chosen | {"model": {"weights": "encoder", "pooling": "patches"}, "data.size": 16}
    if method in ON_THE_CPU or method == "dp-linear":
        return chosen | {"model": {"name": "linear"}, "data.size": 2}
    if method == "fedca":
        return chosen | {"data.public": "sites/south", "pretrain.reference_steps": 1}
    return chosen | (DENSE if stage == "personalize" else {})


@pytest.mark.mostly_slow(every=3)
@ways(PRETRAIN)
def test_every_first_stage(folder, method, run):
    settings = suiting(folder, "pretrain", method)
    with on_gpu():
        run(folder, FIRST, settings)


@pytest.mark.mostly_slow(every=3)
@ways(PERSONALIZE)
def test_every_second_stage(folder, method, run):
    settings = suiting(folder, "personalize", method)
    with pretend_gpu() if method in ON_THE_CPU else on_gpu():
        run(folder, SECOND, settings)


@pytest.mark.parametrize("objective", sorted(LABEL_FREE))
def test_every_objective(folder, objective):
    with on_gpu():
        simulate(folder, FIRST, {"pretrain.method": "fedavg", "pretrain.objective": objective})


@pytest.mark.parametrize("run", [simulate, serve])
@pytest.mark.parametrize(
    "settings",
    [
        {"privacy.epsilon": 3, "privacy.scope": "matrices"},
        {"personalize.train_encoder": True, "precision": "bfloat16"},
        {"pretrain.method": "local", "personalize.participation": 0.5, "split.validation": 0.2},
    ],
    ids=["private", "the whole model", "an encoder each"],
)
def test_both_stages(folder, settings, run):
    with on_gpu():
        run(folder, FIRST + SECOND, settings)


@pytest.mark.parametrize(("server", "sites"), [("cpu", "cuda"), ("cuda", "cpu")])
def test_the_server_and_the_sites_may_differ(folder, server, sites):
    with pretend_gpu():
        served = serve(folder, FIRST + SECOND, {"device": server}, sites)
    assert served.report["personalize"]["accuracy"] is not None


def test_tables(folder):
    write_plants(folder / "tables")
    settings = {"data.sites": "tables", "data.label": "fault", "personalize.method": "auto"}
    with on_gpu():
        simulate(folder, FIRST + SECOND, settings | DENSE)


def test_data_that_does_not_fit_and_every_evaluation(folder):
    settings = {
        "personalize.train_encoder": True,
        "privacy.epsilon": 3,
        "privacy.scope": "matrices",
        "evaluate.every": 1,
    }
    settings |= {"evaluate.semi_supervised": [0.5], "evaluate.finetune_epochs": 1}
    with on_gpu(free_bytes=10):
        simulate(folder, FIRST + SECOND, settings | {"report.examples": 2, "digest_models": True})


def test_a_run_resumes_from_its_checkpoints(folder):
    with on_gpu():
        first, again = (simulate(folder, FIRST + SECOND).report for _ in range(2))
    assert again["resumed_from_round"] and again["weights_digest"] == first["weights_digest"]


@pytest.mark.parametrize("method", sorted(PERSONALIZE.keys() - {"central", "local"}))
def test_a_late_site_joins(folder, method):
    simulate(folder, SECOND, suiting(folder, "personalize", method))
    late = write_site(folder / "west", {"dark": 0, "mid": 100}, 5)
    # With their features from the cache, the heads for labels leave a GPU nothing to multiply.
    with pretend_gpu() if method in {*ON_THE_CPU, *FOR_LABELS} else on_gpu():
        fedkin.join("run", late, site="west", progress=False)


def test_joining_with_a_new_class_and_predicting_leave_no_work_to_the_cpu(folder):
    simulate(folder, FIRST + SECOND)
    late = write_site(folder / "west", {"dark": 0, "new": 150}, 5)
    expected = fedkin.predict("run", late, site="north")
    with on_gpu() as gpu:
        assert fedkin.predict("run", late, site="north") == expected
        fedkin.join("run", late, site="west", progress=False)
        assert fedkin.embed("run", late)[1].shape == (12, 8)
    # Building a network passes two examples through it on the CPU, to count its features.
    assert gpu.most_images_on_cpu == 2


def test_a_real_site_joins_late(folder):
    serve(folder, FIRST + SECOND)
    write_site(folder / "sites/west", {"dark": 0, "new": 150}, 5)
    with on_gpu():
        assert serve(folder, FIRST + SECOND).report["deployment"]["joined"] == ["west"]


def test_python_leaves_the_callers_module_where_it_was_and_returns_one_on_the_cpu(folder):
    sites = fedkin.load_sites("sites", size=4)
    train = functools.partial(fedkin.train, sites=sites, rounds=1, progress=False)
    with on_gpu():
        own = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(16, 5))
        first = train(fedkin.FedSC(local_steps=1), model=own, evaluate=fedkin.Evaluate(draws=1))
        second = train(fedkin.FedAvg(local_steps=1), model=first.with_head())
        assert own[1].weight.is_cpu and second.model("north")(sites.inputs[:2]).is_cpu


def test_a_run_from_a_gpu_exports_on_a_machine_without(folder):
    pytest.importorskip("onnxscript", reason="needs the extra onnx")
    with on_gpu():
        simulate(folder, SECOND, DENSE)
    fedkin.export("run", "export", site="north")
    assert (folder / "export/model.onnx").exists()


def test_mps_pools_and_makes_views_as_the_cpu_does():
    images = torch.from_numpy(Key("images").generator().random((4, 3, 5, 7), dtype="float32"))
    augment = fedkin.Augment(zoom=2, shift=0.3, rotation=40)
    for compute in (AveragePool((4, 3)), lambda x: augment.distort(x, Key("views").generator())):
        with pretend_gpu("mps"):
            on_mps = compute(images.to("mps")).cpu()
        torch.testing.assert_close(on_mps, compute(images))


@pytest.mark.parametrize("run", [simulate, serve])
def test_mps_at_a_size_that_pooling_does_not_divide(folder, run):
    settings = {"data.size": 40, "privacy.epsilon": 3, "privacy.scope": "matrices"}
    more = {"sites_device": "mps"} if run is serve else {}
    with on_gpu("mps"):
        run(folder, FIRST + SECOND, settings | {"device": "mps"}, **more)
