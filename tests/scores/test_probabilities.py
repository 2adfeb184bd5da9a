"""A rare class of images is looked for as hard as a common one, at its true probability."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import fedkin
from encoders import save_encoder
from files import save

SHARES = {"east": 10, "north": 10, "west": 3}
"""One part in this many has a defect."""


def photograph(place, count, every, rng):
    for number in range(count):
        is_defect = number % every == 0
        coarse = Image.fromarray(rng.integers(60, 190, (4, 4, 3), dtype=np.uint8))
        pixels = (
            np.asarray(coarse.resize((32, 32), Image.BICUBIC)) + np.array([16, 0, 0]) * is_defect
        )
        path = place / ("defect" if is_defect else "ok") / f"{number}.png"
        save(path, pixels.clip(0, 255).astype(np.uint8))


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, {"privacy.exact": True}], ids=str)
def test_probabilities_hold_at_each_site_and_the_rare_class_is_still_found(tmp_path, settings):
    rng, run = np.random.default_rng(0), tmp_path / "run"
    for site, every in SHARES.items():
        photograph(tmp_path / "sites" / site, 150, every, rng)
        photograph(tmp_path / site, 300, every, rng)
    save_encoder(tmp_path / "encoder")
    config = fedkin.init(tmp_path / "sites", tmp_path / "job.toml", encoder=tmp_path / "encoder")
    fedkin.run(config, run, overrides=settings, progress=False)

    for site, every in SHARES.items():
        rows = pd.DataFrame(fedkin.predict(run, tmp_path / site, site=site, probabilities=True))
        assert rows["probability:defect"].mean() == pytest.approx(1 / every, abs=0.05)
        assert (rows.label[rows.item.str.startswith("defect")] == "defect").mean() > 0.4
        own = [row[f"probability:{row['label']}"] for _, row in rows.iterrows()]
        assert rows.confidence.tolist() == own
        assert fedkin.score(run, tmp_path / site, site=site)["calibration_error"] < 10

    if not settings:
        pytest.importorskip("onnxruntime")
        fedkin.export(run, tmp_path / "out", site="west")
        rows = rows[rows.confidence < 0.5].head(5)
        paths = [tmp_path / "west" / item for item in rows.item]
        script = [sys.executable, tmp_path / "out/predict.py", *paths]
        lines = subprocess.run(script, capture_output=True, text=True, check=True).stdout.split()
        _, labels, confidences = zip(*(line.split(",") for line in lines[1:]), strict=True)
        assert list(labels) == rows.label.tolist() == ["defect"] * 5
        assert list(map(float, confidences)) == pytest.approx(rows.confidence.tolist(), abs=1e-3)
