import pytest

from encoders import PROCESSOR, SETTINGS, save_encoder
from fedkin.models import hub
from fedkin.planning import encoder as choosing
from fedkin.planning.encoder import DEFAULT


@pytest.fixture
def default(tmp_path, monkeypatch):
    """Puts a tiny model with DINOv2's patches in the place of the default, in the hub's cache."""
    monkeypatch.setitem(
        SETTINGS, "dinov2", SETTINGS["dinov2"] | {"patch_size": 14, "image_size": 28}
    )
    processor = PROCESSOR | {"size": {"shortest_edge": 256}, "crop_size": 224}
    repository = tmp_path / "hub" / f"models--{DEFAULT.replace('/', '--')}"
    save_encoder(repository / "snapshots" / ("0" * 40), processor=processor)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("0" * 40)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(choosing, "DEFAULTS_BYTES", hub.fetch(DEFAULT).stat().st_size)
    return repository
