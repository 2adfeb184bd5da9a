"""What each machine makes of bfloat16, TF32, its own generator and its build of torch."""

from unittest import mock

import pytest
import torch

import fedkin
from encoders import FROZEN_JOB, TUNED_JOB, save_encoder
from fedkin.config import read_config
from fedkin.config.sections import Runtime
from fedkin.core import Key, devices
from fedkin.runs import processes
from fedkin.runs.deciding import decided
from fedkin.runs.plan import RunPlan
from fedkin.simulation.loading import federation_for
from files import FOLDERS_JOB, run_on, write_clinics
from pretend_gpu import pretend_gpu

ANOMALY_JOB = """\
data = { sites = "sites", task = "anomaly", normal = "dark" }
model.weights = "encoder"
personalize.method = "auto"
"""


def test_training_takes_bfloat16_only_where_the_processor_has_it(tmp_path, monkeypatch):
    write_clinics(tmp_path / "sites")

    def weights(precision, has_it):
        monkeypatch.setattr(devices, "cpu_has_bfloat16", lambda: has_it)
        result = run_on(tmp_path, FOLDERS_JOB, None, precision=precision)
        return result.report["weights_digest"]

    assert weights("bfloat16", False) == weights("float32", False) != weights("bfloat16", True)


@pytest.mark.parametrize("has_it", [True, False])
def test_a_gpu_that_only_emulates_bfloat16_does_without(has_it):
    with pretend_gpu(has_bfloat16=has_it) as gpu:
        assert devices.has_bfloat16(gpu.device) == has_it


@pytest.mark.parametrize("first", ["", 'pretrain = { method = "fedsc-linear", rounds = 1 }\n'])
@pytest.mark.parametrize("has_bfloat16", [True, False])
def test_after_a_long_run_no_image_is_embedded_twice(
    tmp_path, monkeypatch, embedded_images, first, has_bfloat16
):
    monkeypatch.setattr(devices, "cpu_has_bfloat16", lambda: has_bfloat16)
    monkeypatch.setattr("fedkin.models.embedding.LONG_PRODUCTS", 0)
    monkeypatch.setenv("FEDKIN_CACHE", str(tmp_path / "cache"))
    write_clinics(tmp_path / "sites")
    save_encoder(tmp_path / "encoder")
    site = run_on(tmp_path, FROZEN_JOB + first).sites[0]
    for use in (fedkin.predict, fedkin.suggest, fedkin.embed):
        use(tmp_path / "run", tmp_path / "sites" / site, site=site)
    seen = [image.numpy().tobytes() for image in embedded_images]
    assert len(seen) == len(set(seen)) > 0


@pytest.mark.parametrize(
    ("is_long", "job", "settings", "expected"),
    [
        (False, FROZEN_JOB, {}, "float32"),
        (True, FROZEN_JOB, {}, "auto"),
        (True, FROZEN_JOB, {"precision": "float32"}, "float32"),
        (False, FROZEN_JOB, {"precision": "int8"}, "int8"),
        (True, FOLDERS_JOB, {}, "float32"),
        (True, TUNED_JOB, {}, "bfloat16"),
        (True, ANOMALY_JOB, {}, "bfloat16"),
    ],
    ids=["brief", "long", "stated", "forced", "from scratch", "tuning", "anomalies"],
)
def test_only_a_long_job_of_embedding_is_rounded(
    tmp_path, monkeypatch, is_long, job, settings, expected
):
    if is_long:
        monkeypatch.setattr("fedkin.models.embedding.LONG_PRODUCTS", 0)
    write_clinics(tmp_path / "sites")
    save_encoder(tmp_path / "encoder", num_hidden_layers=3)
    (tmp_path / "job.toml").write_text(job)
    config = decided(read_config(tmp_path / "job.toml", settings))
    assert RunPlan.of(config, federation_for(config), config.model).metadata.precision == expected


@pytest.mark.parametrize(
    "job", [FROZEN_JOB, TUNED_JOB, ANOMALY_JOB], ids=["frozen", "tuned", "anomaly"]
)
@pytest.mark.parametrize("has_bfloat16", [True, False])
def test_a_long_job_runs_and_answers_in_its_machines_precision(
    tmp_path, monkeypatch, job, has_bfloat16
):
    monkeypatch.setattr(devices, "cpu_has_bfloat16", lambda: has_bfloat16)
    monkeypatch.setattr("fedkin.models.embedding.LONG_PRODUCTS", 0)
    write_clinics(tmp_path / "sites")
    save_encoder(tmp_path / "encoder", num_hidden_layers=3)
    site = run_on(tmp_path, job).sites[0]
    arguments = tmp_path / "run", tmp_path / "sites" / site
    answers = fedkin.predict(*arguments, site=site)
    assert len(list(fedkin.heatmaps(*arguments, site=site))) == len(answers) > 0


@pytest.mark.parametrize("setting", ["ieee", "tf32"])
def test_per_fedavg_runs_whatever_a_program_set_for_tf32(setting):
    conv = torch.backends.cudnn.conv
    before, conv.fp32_precision = conv.fp32_precision, setting
    sites = fedkin.split(fedkin.load("digits"), sites=2)
    try:
        fedkin.train(fedkin.PerFedAvg(), sites, model="linear", rounds=1, progress=False)
        assert conv.fp32_precision == setting
    finally:
        conv.fp32_precision = before


def test_a_key_seeds_the_generator_of_mps_and_then_restores_it():
    with pretend_gpu("mps") as gpu:
        before = torch.mps.get_rng_state()
        with Key("dropout").seeding_torch(gpu.device):
            inside = torch.mps.get_rng_state()
        after = torch.mps.get_rng_state()
    assert inside.equal(torch.Generator().manual_seed(Key("dropout").seed()).get_state())
    assert after.equal(before)


@pytest.mark.parametrize(("has_nccl", "backend"), [(True, "nccl"), (False, "gloo")])
def test_gpus_talk_by_gloo_where_torch_has_no_nccl(monkeypatch, has_nccl, backend):
    monkeypatch.setattr(processes, "is_launched", lambda: True)
    monkeypatch.setattr(processes.atexit, "register", mock.Mock())
    monkeypatch.setattr(torch.cuda, "set_device", mock.Mock())
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: has_nccl)
    monkeypatch.setattr(torch.distributed, "init_process_group", start := mock.Mock())
    with processes.joining(torch.device("cuda", 0)):
        assert start.call_args.args == (backend,)


def test_torchruns_processes_may_not_share_a_numbered_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "1")
    assert Runtime(device="cuda:1").find_device() == torch.device("cuda", 1)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    monkeypatch.setenv("LOCAL_RANK", "1")
    assert Runtime(device="cuda").find_device() == torch.device("cuda", 1)
    with pytest.raises(fedkin.InputError, match="share one GPU"):
        Runtime(device="cuda:0").find_device()
