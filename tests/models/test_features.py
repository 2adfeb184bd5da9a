"""Features are computed once, and are the same however they were reached."""

import os
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

import fedkin
from encoders import save_encoder
from fedkin.core import Weights
from fedkin.models.embedding import is_costly
from fedkin.models.trained import Standardize, Trained
from fedkin.runs.features import Features
from fedkin.store import features as stored

IMAGES = torch.randint(256, (40, 3, 16, 16), generator=torch.Generator().manual_seed(0)).byte()
ROWS, NATURAL = np.arange(40), fedkin.Augment(preset="natural")


@pytest.fixture(autouse=True)
def cache(offline, tmp_path, monkeypatch):
    monkeypatch.setenv("FEDKIN_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "features"


def module_of(network, deviation=0.3):
    scaling = Standardize(torch.tensor([0.5]), torch.tensor([deviation]))
    return Trained(network, Weights.of(network), scaling).module()


def tiny(folder, seed=0, deviation=0.3, **settings):
    save_encoder(folder, seed=seed)
    return module_of(fedkin.Model(weights=str(folder), **settings).build((3, 16, 16)), deviation)


def test_kept_features_are_the_encoders_and_are_found_by_content(tmp_path, embedded_images, cache):
    encoder = tiny(tmp_path)
    first = Features(encoder).of(IMAGES, ROWS[:30])
    assert len(embedded_images) == 30
    again = Features(tiny(tmp_path)).of(IMAGES.flip(0), ROWS[:15], ROWS[15:]).flip(0)
    assert len(embedded_images) == 40
    assert torch.equal(again[:30], first)
    torch.testing.assert_close(again, encoder(IMAGES))
    assert sys.platform == "win32" or stat.S_IMODE(cache.stat().st_mode) == 0o700


@pytest.mark.parametrize(
    "change", [{"seed": 1}, {"deviation": 0.1}, {"pooling": "patches"}], ids=lambda c: min(c)
)
def test_another_encoder_has_other_features(tmp_path, change):
    Features(tiny(tmp_path)).of(IMAGES, ROWS)
    other = tiny(tmp_path, **change)
    torch.testing.assert_close(Features(other).of(IMAGES, ROWS), other(IMAGES))


def test_a_processor_without_bfloat16_embeds_in_float32(tmp_path, monkeypatch):
    monkeypatch.setattr("fedkin.core.devices.cpu_has_bfloat16", lambda: False)
    asked = Features(tiny(tmp_path), "bfloat16").of(IMAGES, ROWS)
    assert torch.equal(asked, Features(tiny(tmp_path)).of(IMAGES, ROWS))


def test_bfloat16_is_near_and_is_kept_apart(tmp_path, monkeypatch):
    monkeypatch.setattr("fedkin.core.devices.cpu_has_bfloat16", lambda: True)
    rough = Features(tiny(tmp_path), "bfloat16").of(IMAGES, ROWS)
    exact = Features(tiny(tmp_path)).of(IMAGES, ROWS)
    assert rough.dtype == torch.float32 and 1e-4 < (rough - exact).abs().max() < 0.2


def test_features_and_views_depend_on_nothing_but_their_own_image(tmp_path, monkeypatch):
    encoder, augment = tiny(tmp_path), fedkin.Augment(preset="natural", noise=0.1)
    plain, views = (
        Features(encoder).of(IMAGES, ROWS),
        Features(encoder).views(IMAGES, ROWS, augment, 2),
    )
    assert len(torch.cat([plain, *views]).unique(dim=0)) == 120
    for row in (0, 13, 39):
        monkeypatch.setenv("FEDKIN_CACHE", str(tmp_path / f"empty-{row}"))
        alone = IMAGES[row : row + 1], ROWS[:1]
        assert torch.equal(Features(encoder).of(*alone)[0], plain[row])
        assert torch.equal(Features(encoder).views(*alone, augment, 2)[:, 0], views[:, row])


def test_views_follow_the_augmentation_and_are_kept(tmp_path, embedded_images):
    encoder = tiny(tmp_path)
    features, mirror = Features(encoder), fedkin.Augment(flip=1)
    features.views(IMAGES, ROWS, NATURAL, 1)
    assert features.count_missing(IMAGES, ROWS, NATURAL, 1) == 0
    assert features.count_missing(IMAGES, ROWS, NATURAL, 2) == 40
    features.views(IMAGES, ROWS, NATURAL, 2)
    assert len(embedded_images) == 80
    [mirrored] = features.views(IMAGES, ROWS, mirror, 1)
    torch.testing.assert_close(mirrored, encoder(IMAGES.flip(3)), atol=1e-4, rtol=0)
    assert features.views(IMAGES, ROWS[:0], NATURAL, 2).shape == (2, 0, 24)


def test_only_encoders_whose_code_cannot_change_are_kept(tmp_path, cache):
    class Own(nn.Module):
        def forward(self, features):
            return features

    resnet = fedkin.Model(name="resnet18").build((3, 16, 16))
    assert is_costly(resnet) and not is_costly(fedkin.Model(name="small-conv").build((3, 16, 16)))
    Features(module_of(nn.Sequential(tiny(tmp_path).network, Own()))).of(IMAGES, ROWS)
    assert not cache.exists()


def test_a_damaged_cache_is_named_and_replaced(tmp_path, cache, caplog):
    expected = Features(tiny(tmp_path)).of(IMAGES, ROWS)
    [file] = cache.iterdir()
    file.write_bytes(b"not a database" * 100)
    assert torch.equal(Features(tiny(tmp_path)).of(IMAGES, ROWS), expected)
    assert caplog.text.count(str(file)) == 1


def test_a_writer_that_dies_leaves_what_was_there(cache):
    kept = stored.FeatureCache("a")
    kept.write({b"first": b"1"})
    dying = (
        "import os, sqlite3, sys; db = sqlite3.connect(sys.argv[1]); "
        "db.execute('PRAGMA cache_size = 1'); "
        "db.execute('UPDATE features SET vector = zeroblob(999999)'); os._exit(9)"
    )
    assert subprocess.run([sys.executable, "-c", dying, kept.path]).returncode == 9
    assert kept.read([b"first", b"second"]) == {b"first": b"1"}


def test_several_runs_can_write_at_once():
    vectors = {bytes([number]): bytes([number]) * 5000 for number in range(40)}
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda pair: stored.FeatureCache("a").write(dict([pair])), vectors.items()))
    assert stored.FeatureCache("a").read(vectors) == vectors


def test_a_full_cache_drops_the_encoder_that_was_read_longest_ago(cache, monkeypatch):
    for age, name in enumerate("ab"):
        stored.FeatureCache(name).write({b"key": b"vector"})
        os.utime(stored.FeatureCache(name).path, (age, age))
    stored.FeatureCache("a").read([b"key"])
    monkeypatch.setattr(stored, "MOST_BYTES", 1)
    stored.FeatureCache("c").write({b"key": b"vector"})
    assert sorted(path.stem[-1] for path in cache.iterdir()) == ["a", "c"]


def test_progress_counts_only_what_is_missing(tmp_path, capsys):
    features = Features(tiny(tmp_path), title="embedding")
    features.of(IMAGES, ROWS[:5])
    features.of(IMAGES, ROWS)
    assert "35/35 images" in capsys.readouterr().err
    features.of(IMAGES, ROWS)
    assert not capsys.readouterr().err
