"""Encoders from transformers, against that library's own models and processors."""

import hashlib
import shutil
import sys

import pytest
import safetensors.torch
import torch
from PIL import Image

import fedkin
from encoders import FROZEN_JOB, PROCESSOR, change_json, save_encoder
from fedkin.data.readers.images.decoding import decode
from fedkin.data.readers.options import ReadOptions
from fedkin.models import hub
from files import encoded, picture, run_on, save, write_clinics

IMAGES = torch.rand(3, 3, 16, 16, generator=torch.Generator().manual_seed(0))


def processor_of(model):
    from transformers import AutoImageProcessor

    try:
        return AutoImageProcessor.from_pretrained(model)
    except ImportError:
        pytest.skip("this version of transformers has no image processor without torchvision")


def built(folder, side=16, pooling="class", **settings):
    return (
        fedkin.Model(weights=str(folder), pooling=pooling, **settings).build((3, side, side)).eval()
    )


@pytest.mark.parametrize(
    ("kind", "leading"), [("dinov2", 1), ("dinov2_with_registers", 3), ("vit", 1), ("clip", 1)]
)
def test_a_transformer_gives_its_class_token_and_its_patches_mean_and_deviation(
    tmp_path, kind, leading
):
    output = save_encoder(tmp_path, kind)(pixel_values=IMAGES)
    token = output.pooler_output if kind == "clip" else output.last_hidden_state[:, 0]
    patches = output.last_hidden_state[:, leading:]
    torch.testing.assert_close(built(tmp_path)(IMAGES), token)
    expected = torch.cat([token, patches.mean(1), patches.std(1, correction=0)], 1)
    torch.testing.assert_close(built(tmp_path, pooling="patches")(IMAGES), expected)


@pytest.mark.parametrize(
    ("kind", "places"), [("resnet", (2, 3)), ("convnext", (2, 3)), ("swin", 1)]
)
def test_a_network_without_a_class_token_gives_its_pooled_output(tmp_path, kind, places):
    output = save_encoder(tmp_path, kind)(pixel_values=IMAGES)
    deviation = output.last_hidden_state.std(places, correction=0)
    expected = torch.cat([output.pooler_output.flatten(1), deviation], 1)
    actual = built(tmp_path, pooling="patches")(IMAGES)
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=1e-4)


def test_a_vit_takes_another_size_than_its_own(tmp_path):
    small = IMAGES[..., :12, :12]
    output = save_encoder(tmp_path, "vit")(small, interpolate_pos_encoding=True)
    torch.testing.assert_close(built(tmp_path, 12)(small), output.last_hidden_state[:, 0])


@pytest.mark.parametrize(
    "processor",
    [
        PROCESSOR,
        {
            "image_processor_type": "ViTImageProcessor",
            "size": 16,
            "image_mean": 0.5,
            "image_std": 0.5,
        },
        {"image_processor_type": "ViTImageProcessor", "size": 16, "do_normalize": False},
        {
            "feature_extractor_type": "ConvNextFeatureExtractor",
            "size": 16,
            "crop_pct": 0.8,
            "resample": 3,
            "do_rescale": False,
            "image_mean": [100, 110, 120],
            "image_std": [50, 60, 70],
        },
    ],
    ids=["crop", "stretch", "unscaled", "crop_pct"],
)
def test_a_run_prepares_images_as_the_models_processor_does_and_needs_no_files_after(
    tmp_path, processor
):
    network = save_encoder(tmp_path / "encoder", processor=processor)
    image = Image.fromarray(picture(0, size=(80, 120), channels=(3,)))
    prepare = processor_of(tmp_path / "encoder")
    expected = network(**prepare(image, return_tensors="pt")).pooler_output
    write_clinics(tmp_path / "sites")
    crop = fedkin.Model(weights=str(tmp_path / "encoder")).published().preprocessing().get("crop")
    run_on(tmp_path, FROZEN_JOB, data__channels=3, data__crop=crop or 0, model__pooling="class")
    shutil.rmtree(tmp_path / "encoder")
    _, features = fedkin.embed(tmp_path / "run", save(tmp_path / "new.png", image))
    torch.testing.assert_close(torch.from_numpy(features), expected, atol=2e-3, rtol=0)


@pytest.mark.parametrize(
    "overrides",
    [
        {"personalize__train_encoder": True},
        {
            "pretrain__method": "fedsc",
            "pretrain__rounds": 1,
            "pretrain__local_steps": 1,
            "evaluate__draws": 1,
        },
    ],
    ids=["with labels", "without"],
)
def test_it_can_go_on_learning(tmp_path, overrides):
    before = save_encoder(tmp_path / "encoder").layernorm.weight
    write_clinics(tmp_path / "sites")
    run_on(tmp_path, FROZEN_JOB, model__pooling="patches", **overrides)
    tensors = fedkin.open_run(tmp_path / "run").model("north").state_dict()
    [after] = [tensor for name, tensor in tensors.items() if name.endswith(".layernorm.weight")]
    assert 0 < (after - before).norm() < 0.5 * before.norm()


@pytest.mark.parametrize("kind", ["dinov2", "vit"])
def test_a_run_stores_the_published_names_which_outlast_the_librarys_own(tmp_path, kind):
    save_encoder(tmp_path / "encoder", kind)
    write_clinics(tmp_path / "sites")
    run_on(tmp_path, FROZEN_JOB)
    published = safetensors.torch.load_file(tmp_path / "encoder/model.safetensors")
    stored = safetensors.torch.load_file(tmp_path / "run/encoder.safetensors")
    for name, tensor in published.items():
        if not name.startswith("classifier."):
            assert torch.equal(stored[name.replace(kind, "weights/network", 1)][0], tensor)


def test_a_run_pins_its_weights_by_digest(tmp_path):
    save_encoder(tmp_path / "encoder")
    write_clinics(tmp_path / "sites")
    digest = hashlib.sha256((tmp_path / "encoder/model.safetensors").read_bytes()).hexdigest()
    run_on(tmp_path, FROZEN_JOB, model__digest=digest[:12])
    assert fedkin.Model(weights=str(tmp_path / "encoder")).completed().digest == digest
    save_encoder(tmp_path / "encoder", seed=1)
    with pytest.raises(fedkin.InputError, match=f"model.digest is {digest[:12]}"):
        fedkin.run(tmp_path / "run/config.toml", progress=False)


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("config.json", {"model_type": "bert"}, "'bert' is not an image encoder"),
        ("config.json", {"model_type": "timm_wrapper"}, "not an image encoder that transformers"),
        ("config.json", {"model_type": "detr"}, "not an image encoder that transformers"),
        ("config.json", {"model_type": "mine", "auto_map": {}}, "runs no code that comes with"),
        ("config.json", {"num_hidden_layers": 2}, r"layer\.1.* is absent"),
        ("config.json", {"hidden_size": 16}, "has another shape"),
        ("config.json", {"hidden_size": "wide"}, "transformers cannot build"),
        ("preprocessor_config.json", {"size": {}, "crop_size": "big"}, "Cannot read .*processor"),
        ("preprocessor_config.json", {"do_flip_channel_order": True}, "do_flip_channel_order"),
    ],
)
def test_files_that_cannot_be_used_are_refused(tmp_path, file, changes, message):
    save_encoder(tmp_path)
    change_json(tmp_path / file, **changes)
    with pytest.raises(fedkin.InputError, match=message):
        built(tmp_path)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"name": "transformers"}, "in model.weights"),
        ({"name": "small-conv", "pooling": "patches"}, "for a transformers model"),
        ({"name": "small-conv", "weights": "."}, "Remove model.name"),
        ({"width": 4, "weights": "."}, "its own norm and width"),
    ],
)
def test_settings_that_contradict_the_model_are_refused(tmp_path, monkeypatch, settings, message):
    save_encoder(tmp_path)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(fedkin.InputError, match=message):
        fedkin.Model(**settings).build((3, 16, 16))


def test_code_that_a_config_names_is_not_loaded(tmp_path):
    network = save_encoder(tmp_path)
    (tmp_path / "extra_layers.py").write_text("raise SystemExit('it ran')")
    change_json(
        tmp_path / "config.json",
        auto_map={"AutoModel": "extra_layers.Model"},
        attn_implementation="no-such-owner/no-such-kernel",
        quantization_config={"quant_method": "bitsandbytes"},
    )
    torch.testing.assert_close(built(tmp_path)(IMAGES), network(IMAGES).pooler_output)
    assert not any("extra_layers" in name for name in sys.modules)


def test_a_pickled_checkpoint_is_not_read(tmp_path):
    torch.save(save_encoder(tmp_path).state_dict(), tmp_path / "pytorch_model.bin")
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(fedkin.InputError, match=r"no file .*model\.safetensors"):
        built(tmp_path)


@pytest.mark.parametrize(
    "name", ["facebook/dinov2-small", "google/vit-base-patch16-224", "microsoft/resnet-50"]
)
def test_a_published_encoder_sees_a_photograph_as_in_its_own_library(name):
    from sklearn.datasets import load_sample_image
    from transformers import AutoModel

    if not hub.is_within_reach(name):
        pytest.skip(f"{name} is not in the Hugging Face cache")
    photograph = Image.fromarray(load_sample_image("china.jpg")[:400, :600])
    model, shape = fedkin.Model(weights=name, pooling="class").completed(), (3, 224, 224)
    framing = model.published().preprocessing()
    reading = ReadOptions(crop=framing["crop"], interpolation=framing["interpolation"])
    pixels = torch.tensor(decode(encoded(photograph), reading, shape[1:]).pixels)
    with torch.no_grad():
        actual = model.build(shape).eval()(model.scaling(shape)(pixels[None]))
        inputs = processor_of(name)(photograph, return_tensors="pt")
        output = AutoModel.from_pretrained(name)(**inputs)
    expected = output.pooler_output if "resnet" in name else output.last_hidden_state[:, 0]
    assert (actual.flatten() - expected.flatten()).norm() < 0.02 * expected.norm()
