import json

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image

import fedkin
from encoders import FROZEN_JOB, change_json, save_encoder
from fedkin.models.published import Published
from files import FOLDERS_JOB, picture, run_on, save, write_clinics
from helpers import seeded

JOB = """\
data.sites = "sites"
model.weights = "published/model.safetensors"
personalize = { method = "search", rounds = 3, local_steps = 1 }
report.html = false
"""
CONFIG = {
    "input_size": [3, 36, 36],
    "crop_pct": 0.9,
    "interpolation": "bicubic",
    "mean": [0.4, 0.5, 0.6],
    "std": [0.2, 0.3, 0.4],
}


def publish(folder, name="resnet18", prefix=""):
    encoder = seeded(lambda: fedkin.Model(name=name, width=4, stem="imagenet").build((3, 36, 36)))
    tensors = dict(encoder.state_dict()) | {
        "fc.weight": torch.ones(5, 32),
        "fc.bias": torch.ones(5),
    }
    (folder / "published").mkdir()
    safetensors.torch.save_file(
        {prefix + n: t for n, t in tensors.items()}, folder / "published/model.safetensors"
    )
    (folder / "published/config.json").write_text(json.dumps({"pretrained_cfg": CONFIG}))
    write_clinics(folder / "sites")
    return encoder.eval()


@pytest.mark.parametrize(("name", "prefix"), [("resnet18", ""), ("resnet50", "module.")])
def test_a_frozen_encoder_keeps_its_weights_and_its_own_preprocessing(tmp_path, name, prefix):
    encoder = publish(tmp_path, name, prefix)
    run_on(tmp_path, JOB, data__channels=3, data__crop=CONFIG["crop_pct"])
    (tmp_path / "published/model.safetensors").unlink()  # the run folder is whole without it
    image = Image.fromarray(picture(0, size=(80, 120), channels=(3,)))
    _, features = fedkin.embed(tmp_path / "run", save(tmp_path / "new.png", image))
    framed = np.asarray(image.resize((60, 40), Image.Resampling.BICUBIC).crop((12, 2, 48, 38)))
    inputs = torch.tensor((framed / 255 - CONFIG["mean"]) / CONFIG["std"]).float().permute(2, 0, 1)
    torch.testing.assert_close(
        torch.from_numpy(features), encoder(inputs[None]), rtol=1e-3, atol=1e-3
    )


def test_pretraining_continues_from_the_published_weights(tmp_path):
    start = publish(tmp_path).conv1.weight
    result = run_on(
        tmp_path, JOB + 'pretrain = { method = "fedsc", rounds = 1, local_steps = 1, lr = 0.001 }'
    )
    encoder = result.encoder()
    assert 0 < (encoder.network.conv1.weight - start).norm() < 0.01 * start.norm()
    assert encoder.standardize.mean.flatten().tolist() == pytest.approx(CONFIG["mean"])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"model__name": "resnet50"}, "do not fit the model: 'layer1.0"),
        ({"model__weights": "nothing.safetensors"}, "there is no file"),
        ({"model__weights": __file__}, "pickled checkpoint can run code"),
    ],
)
def test_weights_that_cannot_be_used_are_refused(tmp_path, overrides, message):
    publish(tmp_path)
    with pytest.raises(fedkin.InputError, match=message):
        run_on(tmp_path, JOB, **overrides)


def test_timms_resnet18_recognises_a_photograph(tmp_path):
    """Only the right layers, weights and preprocessing together give ImageNet's answer."""
    from huggingface_hub import try_to_load_from_cache
    from sklearn.datasets import load_sample_image

    name = "timm/resnet18.a1_in1k"
    if not isinstance(try_to_load_from_cache(name, "model.safetensors"), str):
        pytest.skip(f"{name} is not in the Hugging Face cache; .ci/run fetches it")
    write_clinics(tmp_path / "sites")
    result = run_on(tmp_path, JOB, model__weights=name)
    assert result.report["data"]["shape"] == [3, 224, 224]
    _, features = fedkin.embed(
        tmp_path / "run", save(tmp_path / "flower.png", load_sample_image("flower.jpg"))
    )
    head = safetensors.torch.load_file(Published.find(name).path)
    logits = torch.from_numpy(features[0]) @ head["fc.weight"].T + head["fc.bias"]
    assert 985 in logits.topk(5).indices  # daisy


def test_a_backbone_loads_from_beside_its_projection_head(tmp_path):
    encoder, path = publish(tmp_path, prefix="backbone."), tmp_path / "published/model.safetensors"
    tensors = safetensors.torch.load(path.read_bytes())
    safetensors.torch.save_file(tensors | {"projection_head.0.weight": torch.ones(4, 32)}, path)
    loaded = fedkin.Model(weights=str(path)).build((3, 36, 36))
    torch.testing.assert_close(loaded.state_dict(), encoder.state_dict())

    twin = {f"momentum_{name}": tensor.clone() for name, tensor in tensors.items()}
    safetensors.torch.save_file(tensors | twin, path)
    with pytest.raises(fedkin.InputError, match=r"several encoders, under backbone\. and momentum"):
        fedkin.Model(weights=str(path)).build((3, 36, 36))


def test_another_resnet_with_the_same_tensors_is_refused(tmp_path):
    publish(tmp_path, "resnet50")
    change_json(tmp_path / "published/config.json", architecture="resnetaa50")
    with pytest.raises(fedkin.InputError, match="'resnetaa50', which is not the plain ResNet"):
        run_on(tmp_path, JOB)


@pytest.mark.parametrize(
    ("job", "overrides"),
    [
        (FOLDERS_JOB, {}),
        (FOLDERS_JOB, {"model__name": "resnet18", "model__width": 8}),
        (FROZEN_JOB, {"model__pooling": "patches", "data__size": 12}),
    ],
    ids=["small-conv", "a grey ResNet", "transformers"],
)
def test_a_runs_own_encoder_serves_another_run(tmp_path, job, overrides):
    save_encoder(tmp_path / "encoder")
    write_clinics(tmp_path / "sites")
    run_on(tmp_path, job, **overrides)
    (tmp_path / "run").rename(tmp_path / "first")
    run_on(tmp_path, JOB, model__weights=str(tmp_path / "first/encoder.safetensors"))
    first, second = (fedkin.embed(tmp_path / run, tmp_path / "sites") for run in ("first", "run"))
    np.testing.assert_allclose(first[1], second[1], atol=1e-6)
