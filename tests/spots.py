"""Pictures of which some have a small spot, with masks, and a tiny encoder for them."""

import numpy as np
import torch
from PIL import Image

import encoders
from files import save

SITES = ("east", "north", "south")
SIDE = 32
JOB = """\
data = { sites = "sites", masks = "masks/sites" }
model.weights = "encoder"
personalize.method = "auto"
report.html = false
"""


class Spots:
    """Each site's folder has `ok` and `spot`. `masks` mirrors everything beside it."""

    def __init__(self, folder, each=6, sites=SITES, without_masks=()):
        self.folder, self.rng, self.count = folder, np.random.default_rng(0), 0
        square = {"height": SIDE, "width": SIDE}
        processor = encoders.PROCESSOR | {"size": square, "crop_size": square}
        sizes = {"num_hidden_layers": 2, "hidden_size": 32, "image_size": SIDE}
        encoders.save_encoder(folder / "encoder", processor=processor, **sizes)
        (folder / "job.toml").write_text(JOB)
        (folder / "masks/sites").mkdir(parents=True)
        for site in sites:
            self.add(f"sites/{site}", each, has_masks=site not in without_masks)

    def add(self, place, each, has_masks=True, classes=("ok", "spot"), scale=1):
        """Returns the images' paths. The background changes far more than a spot changes it."""
        paths = []
        for name in np.repeat(classes, each):
            pixels = self.rng.integers(0, 30, (SIDE, SIDE, 1)) + self.rng.integers(60, 160, 3)
            mask = np.zeros((SIDE, SIDE), np.uint8)
            if name != "ok":
                top, left = self.rng.integers(SIDE - 6, size=2)
                mask[top : top + 6, left : left + 6] = 255
                pixels[mask > 0] = (255, 0, 0) if name == "spot" else (0, 0, 255)
            self.count += 1
            paths.append(self.folder / place / name / f"{self.count:04}.png")
            pixels, mask = (own.repeat(scale, 0).repeat(scale, 1) for own in (pixels, mask))
            save(paths[-1], Image.fromarray(pixels.astype(np.uint8)))
            if has_masks:
                save(self.mask_of(paths[-1]), Image.fromarray(mask))
        return paths

    def mask_of(self, path):
        return self.folder / "masks" / path.relative_to(self.folder)

    def read(self, paths):
        """Returns the images as a model takes them, and their masks."""
        images = np.stack([np.asarray(Image.open(path)) for path in paths])
        masks = np.stack([np.asarray(Image.open(self.mask_of(path))) > 0 for path in paths])
        return torch.from_numpy(images).permute(0, 3, 1, 2) / 255, masks
