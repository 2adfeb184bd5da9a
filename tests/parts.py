"""Factories' pictures of parts, in which a defect is a bright spot, and a tiny encoder for them."""

import numpy as np
from PIL import Image

import encoders
from files import save

SITES = ("east", "north", "south", "west")
JOB = """\
data = { sites = "sites", task = "anomaly", normal = "good" }
model.weights = "encoder"
personalize.method = "auto"
report.html = false
"""


class Parts:
    """Each site's folder has `good`, and any `defect` and `unlabeled`."""

    def __init__(self, folder, good=16, defects=0, unlabeled=0, sites=SITES, width=8):
        self.folder, self.rng, self.count = folder, np.random.default_rng(0), 0
        encoders.save_encoder(folder / "encoder", num_hidden_layers=2, hidden_size=width)
        (folder / "job.toml").write_text(JOB)
        for site in sites:
            self.add(f"sites/{site}/good", good)
            self.add(f"sites/{site}/defect", defects, is_defect=True)
            self.add(f"sites/{site}/unlabeled", unlabeled)

    def add(self, place, count=1, is_defect=False):
        paths = []
        for _ in range(count):
            pixels = self.rng.integers(80, 140, (16, 16, 3), dtype=np.uint8)
            if is_defect:
                top, left = 4 * self.rng.integers(4, size=2)
                pixels[top : top + 4, left : left + 4] = 255, 0, 0
            self.count += 1
            paths.append(self.folder / place / f"{self.count:04}.png")
            save(paths[-1], Image.fromarray(pixels))
        return paths
