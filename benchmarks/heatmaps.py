"""Measures how often a heat map's peak lies on the defect, for models that saw no mask.

    python benchmarks/heatmaps.py FOLDER SET [--defect CLASS]

image_sets.py says what a set holds. Here it also needs `masks/`, which mirrors `test/`. A figure is
over the defective test images that the site's model finds. The overlays are left in FOLDER.
"""

import argparse
import logging
from pathlib import Path

import numpy as np
from PIL import Image
from scipy.ndimage import distance_transform_edt

import fedkin
from fedkin.report.text import as_markdown
from image_sets import ImageSet

LABELS, DRAWS, NEAR = 5, 3, 3
RUNS = {"Default": {}, "Exact": {"privacy.exact": True}}


def pointed(run: Path, images: ImageSet, site: str, defect: str) -> list[list[float]]:
    """Returns for each image found: if the peak is on the mask, if near it, and the chances."""
    test, maps, found = Path("test", site, defect), run / "heatmaps" / site, []
    for row in fedkin.predict(run, images.root / test, site=site, heatmaps=maps, progress=False):
        if row["label"] == defect:
            mask = Image.open((images.root / "masks" / test / row["item"]).with_suffix(".png"))
            away = distance_transform_edt(np.asarray(mask) == 0).ravel()
            peak = away[np.load(maps / f"{row['item']}.npy").argmax()]
            found.append([peak == 0, peak <= NEAR, np.mean(away == 0), np.mean(away <= NEAR)])
    return found


def row(folder: Path, images: ImageSet, name: str, defect: str) -> list[str]:
    config, draws = folder / f"{images.name}.toml", []
    for seed in range(DRAWS):
        sites = images.write(folder / images.name, images.draw(LABELS, seed))
        if not config.exists():
            fedkin.init(sites, config)
        run = folder / f"{images.name}-{name.lower()}-{seed}"
        fedkin.run(config, run, overrides=RUNS[name], progress=False)
        by_site = {site: pointed(run, images, site, defect) for site in images.sites}
        hits = (f"{site} {sum(p[0] for p in own)}/{len(own)}" for site, own in by_site.items())
        print(name, seed, *hits, sep=" | ", flush=True)
        draws.append(100 * np.array([each for own in by_site.values() for each in own]))
    on, near, by_chance, near_by_chance = np.mean([draw.mean(0) for draw in draws], 0)
    defects = len(list(images.root.glob(f"test/*/{defect}/*")))
    each = ", ".join(f"{draw[:, 0].mean():.0f}" for draw in draws)
    figures = (f"{figure:.1f}" for figure in (by_chance, near, near_by_chance))
    return [name, f"{sum(map(len, draws))} of {DRAWS * defects}", f"{on:.1f} ({each})", *figures]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("set", type=Path)
    parser.add_argument("--defect", default="defect", metavar="CLASS")
    arguments = parser.parse_args()
    logging.getLogger("fedkin").setLevel(logging.ERROR)
    rows = [row(arguments.folder, ImageSet(arguments.set), name, arguments.defect) for name in RUNS]
    headings = ["Run", "Defects found", "Peak on the mask, % (each draw)", "A random point"]
    print(as_markdown([*headings, f"Peak within {NEAR} pixels", "A random point"], rows))
