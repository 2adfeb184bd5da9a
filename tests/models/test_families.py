"""Each accepted family of encoders, against transformers' own processor, pooling and names."""

import json

import numpy as np
import onnxruntime
import pytest
import safetensors.torch
import torch
from PIL import Image

import fedkin
from encoders import FROZEN_JOB, PROCESSOR, VIT, change_json, save_encoder, save_model
from fedkin.core import Weights
from fedkin.models.families import FAMILIES, Family
from fedkin.models.trained import Standardize, Trained
from fedkin.store.models import StoredModels, trained_as_bytes
from files import picture, run_on, save, write_clinics

KINDS = [name.removesuffix("_vision_model") for name in FAMILIES]
# These are published without a classifier, or, for images and text, with a projection in its place.
WITHOUT_CLASSIFIER = {"clip", "siglip", "dinov3_convnext", "dinov3_vit", "vit_mae"}
PHOTOGRAPH = Image.fromarray(picture(0, size=(8, 12), channels=(3,))).resize((120, 80))
SQUARE = {"height": 16, "width": 16}
IMAGES = torch.rand(3, 3, 16, 16, generator=torch.Generator().manual_seed(0))


def publish(folder, kind):
    """Saves a model and its family's processor, whose file leaves all but the size to its class."""
    import transformers
    from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES

    auto = "AutoModel" if kind in WITHOUT_CLASSIFIER else "AutoModelForImageClassification"
    model = save_model(folder, kind, auto=auto)
    if kind.startswith("dinov3"):  # its own processor needs torchvision
        saved = {"image_processor_type": "DINOv3ViTImageProcessorFast", "size": 16}
        scaling = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
        processor = transformers.ViTImageProcessorPil(size=16, **scaling)
    else:
        name = IMAGE_PROCESSOR_MAPPING_NAMES[kind.removesuffix("_with_registers")]["pil"]
        crops = name.startswith(("Bit", "CLIP"))
        saved = {"size": 20, "crop_size": 16} if crops else {"size": SQUARE}
        if name.startswith("ConvNext"):
            saved = {"size": 16, "crop_pct": 0.8}
        processor = getattr(transformers, name)(**saved)
    (folder / "preprocessor_config.json").write_text(json.dumps(saved))
    return model, processor


@torch.no_grad()
def pooled_by_the_library(model, pixels):
    """Returns what the model's classifier or projection reads, or else its own summary."""
    kind, read = model.config.model_type, []
    if kind in ("clip", "siglip"):
        return model.vision_model(pixels).pooler_output
    if kind == "vit_mae":
        model.config.mask_ratio = 0.0
        return model(pixels).last_hidden_state[:, 0]
    if kind in WITHOUT_CLASSIFIER:
        return model(pixels).pooler_output
    model.classifier.register_forward_pre_hook(lambda _, given: read.append(given[0].flatten(1)))
    model(pixels)
    return read[0]


def run_with_its_framing(folder, **overrides):
    write_clinics(folder / "sites")
    own = fedkin.Model(weights=str(folder / "encoder")).published().preprocessing()
    return run_on(folder, FROZEN_JOB, data__channels=3, data__crop=own["crop"] or 0, **overrides)


def features_of(folder):
    return torch.from_numpy(fedkin.embed(folder / "run", save(folder / "new.png", PHOTOGRAPH))[1])


@pytest.mark.parametrize("kind", KINDS)
def test_a_familys_features_begin_with_what_its_own_processor_and_pooling_give(tmp_path, kind):
    model, processor = publish(tmp_path / "encoder", kind)
    expected = pooled_by_the_library(model, processor(PHOTOGRAPH, return_tensors="pt").pixel_values)
    run_with_its_framing(tmp_path)
    features = features_of(tmp_path)
    assert features.shape[1] > expected.shape[1]
    torch.testing.assert_close(features[:, : expected.shape[1]], expected, atol=1e-4, rtol=1e-4)


def assert_export_agrees(result, folder):
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    for count in (1, 3):
        with torch.no_grad():
            expected = result.model("north")(IMAGES[:count]).softmax(1).numpy()
        [actual] = session.run(None, {"inputs": IMAGES[:count].numpy()})
        np.testing.assert_allclose(actual, expected, atol=1e-4)
    assert np.ptp(expected, axis=0).max() > 1e-3  # so the answers depend on the encoder


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=() if kind == "swin" else pytest.mark.slow) for kind in KINDS]
)
def test_a_family_exports(tmp_path, kind):
    publish(tmp_path / "encoder", kind)
    result = run_with_its_framing(tmp_path)
    fedkin.export(tmp_path / "run", tmp_path / "export", site="north")
    assert_export_agrees(result, tmp_path / "export")


def test_weights_past_the_limit_of_one_onnx_file_go_beside_it(tmp_path, monkeypatch):
    publish(tmp_path / "encoder", "resnet")
    result, out = run_with_its_framing(tmp_path), tmp_path / "export"
    with monkeypatch.context() as patch:
        patch.setattr("torch.onnx._internal.exporter._onnx_program._LARGE_MODEL_THRESHOLD", 100)
        fedkin.export(tmp_path / "run", out, site="north")
    assert (out / "model.onnx.data").stat().st_size > 0
    assert {path.stat().st_mode & 0o777 for path in out.iterdir()} == {0o600}
    moved = out.rename(tmp_path / "moved")
    assert_export_agrees(result, moved)
    fedkin.export(tmp_path / "run", moved, site="north")
    assert not (moved / "model.onnx.data").exists()


def test_a_self_supervised_beit_is_pooled_as_the_library_pools_it(tmp_path):
    import transformers

    config = transformers.BeitConfig(**VIT, use_mask_token=True)
    transformers.BeitForMaskedImageModeling(config).save_pretrained(tmp_path)
    expected = transformers.BeitModel.from_pretrained(tmp_path)(IMAGES).pooler_output
    encoder = fedkin.Model(weights=str(tmp_path), pooling="class").build((3, 16, 16))
    torch.testing.assert_close(encoder.eval()(IMAGES), expected)


@pytest.mark.parametrize("kind", ["deit", "levit", "data2vec-vision", "cvt", "pvt"])
def test_another_family_is_refused_by_name_with_the_list(command, tmp_path, kind):
    save_encoder(tmp_path / "encoder", "vit")
    change_json(tmp_path / "encoder/config.json", model_type=kind)
    write_clinics(tmp_path / "sites")
    status, _, err = command("init", "sites", "--encoder", "encoder")
    assert status == 2 and f"'{kind}'" in err and all(name in err for name in KINDS)
    with pytest.raises(fedkin.InputError, match=f"'{kind}' is not an image encoder"):
        run_on(tmp_path, FROZEN_JOB)


def test_a_stored_run_of_a_refused_family_predicts_as_it_did(tmp_path, monkeypatch):
    network = save_model(tmp_path / "encoder", "data2vec-vision", **VIT).base_model
    write_clinics(tmp_path / "sites")
    with monkeypatch.context() as patch:
        patch.setitem(FAMILIES, "data2vec-vision", Family("Beit"))
        run_on(tmp_path, FROZEN_JOB, model__pooling="class", data__channels=3)
        before = fedkin.predict(tmp_path / "run", tmp_path / "sites/south", site="south")
    assert fedkin.predict(tmp_path / "run", tmp_path / "sites/south", site="south") == before
    encoder = fedkin.open_run(tmp_path / "run").encoder().network
    torch.testing.assert_close(encoder(IMAGES), network(IMAGES).last_hidden_state[:, 0])


def test_the_settings_that_a_joint_processor_saved_outrank_the_older_file(tmp_path):
    import transformers

    model, _ = publish(tmp_path / "encoder", "siglip")
    own = transformers.SiglipImageProcessorPil(size=SQUARE, image_mean=[0.1, 0.2, 0.3], resample=2)
    words = {word: at for at, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"])}
    joint = transformers.SiglipProcessor(own, transformers.BertTokenizer(vocab=words))
    joint.save_pretrained(tmp_path / "encoder")
    expected = pooled_by_the_library(model, own(PHOTOGRAPH, return_tensors="pt").pixel_values)
    run_with_its_framing(tmp_path, model__pooling="class")
    torch.testing.assert_close(features_of(tmp_path), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("kind", "mean"), [("siglip", 0.5), ("clip", 0.4814547), ("swin", 0.485)])
def test_without_a_processor_the_familys_usual_scaling_is_taken_and_told(
    tmp_path, caplog, kind, mean
):
    save_model(tmp_path, kind)
    assert fedkin.Model(weights=str(tmp_path), mean=(0.1,)).completed().mean == (0.1,)
    assert "No preprocessor_config.json" not in caplog.text
    assert fedkin.Model(weights=str(tmp_path)).completed().mean[0] == pytest.approx(mean)
    assert "No preprocessor_config.json" in caplog.text


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"image_processor_type": "DeiTImageProcessor", "size": 20}, "stretches .* then crops"),
        ({"image_processor_type": "LevitImageProcessor"}, "it is for LevitImageProcessor"),
        ({"image_processor_type": "MobileViTImageProcessor"}, "it is for MobileViT"),
        ({"resample": 1}, "lanczos interpolation"),
        ({"crop_size": {"height": 16, "width": 12}}, "images of 16 x 12"),
        ({"do_resize": False}, "crops an image without resizing"),
    ],
)
def test_a_processor_that_cannot_be_followed_is_refused(tmp_path, changes, message):
    save_encoder(tmp_path, "vit", processor=PROCESSOR | changes)
    with pytest.raises(fedkin.InputError, match=f"preprocessor_config.json: .*{message}"):
        fedkin.Model(weights=str(tmp_path)).build((3, 16, 16))


def as_another_version_stored(kind, weights):
    """transformers 5.4 has a prefix in CLIP's and SigLIP's names, and stores Swin's indices."""
    table = "relative_position_bias_table"

    def renamed(name):
        if "network.vision_model." in name:
            return name.replace("network.vision_model.", "network.")
        return name.replace("network.", "network.vision_model.")

    if kind != "swin":
        groups = (weights.params, weights.buffers)
        return Weights(*({renamed(name): t for name, t in own.items()} for own in groups))
    if any(name.endswith("position_index") for name in weights.buffers):
        return Weights(weights.params, {})
    index = torch.tensor([[4, 3, 1, 0], [5, 4, 2, 1], [7, 6, 4, 3], [8, 7, 5, 4]])
    tables = (name for name in weights.params if name.endswith(table))
    indices = {name.replace(table, "relative_position_index"): index[None] for name in tables}
    return Weights(weights.params, indices)


@pytest.mark.parametrize("kind", ["clip", "siglip", "swin"])
def test_a_run_from_another_version_of_transformers_opens_and_lends_its_encoder(tmp_path, kind):
    publish(tmp_path / "encoder", kind)
    run_with_its_framing(tmp_path)
    before, path = features_of(tmp_path), tmp_path / "run/encoder.safetensors"
    stored, names = StoredModels.read(path), safetensors.torch.load_file(path).keys()
    weights = as_another_version_stored(kind, stored.values["weights"])
    scaling = Standardize(stored.values["mean"], stored.values["deviation"])
    older = Trained(torch.nn.Identity(), weights, scaling)
    path.write_bytes(trained_as_bytes(older, stored.metadata))
    assert safetensors.torch.load_file(path).keys() != names
    torch.testing.assert_close(features_of(tmp_path), before)

    lent = (tmp_path / "run").rename(tmp_path / "first") / path.name
    run_on(tmp_path, FROZEN_JOB, model__weights=str(lent))
    torch.testing.assert_close(features_of(tmp_path), before)


@pytest.mark.parametrize("prefix", ["", "vit."])
def test_a_partly_frozen_encoder_opens_for_each_site(tmp_path, prefix):
    save_encoder(tmp_path, "vit")
    model = fedkin.Model(weights=str(tmp_path))
    encoder = model.build((3, 16, 16)).eval()
    encoder.network.embeddings.requires_grad_(False)
    trained = Weights(Weights.of(encoder).params)[torch.tensor([0, 0])]
    trained.params["network.layernorm.bias"][1] += 1
    stored = Trained(encoder, trained, Standardize.nothing())

    def renamed(group):
        return {name.replace("network.", f"network.{prefix}"): t for name, t in group.items()}

    values = stored.values()
    values["weights"] = Weights(renamed(values["weights"].params))
    values["frozen"] = Weights({}, renamed(values["frozen"].buffers))
    untrained = model.completed().model_copy(update={"weights": None}).build((3, 16, 16))
    opened = Trained.from_values(untrained, values)
    for site in (0, 1):
        torch.testing.assert_close(opened.network(site)(IMAGES), stored.network(site)(IMAGES))
