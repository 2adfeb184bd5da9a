"""Photographs of parts, of which some have a bright spot, and the masks of those spots."""

import numpy as np

from files import picture, save


def part(seed, has_spot=False, size=(24, 32)):
    """Returns dark noise, and its mask. The spot is off the centre, so that any turn moves it."""
    image, mask = picture(seed, 0, size), np.zeros(size, np.uint8)
    if has_spot:
        top, left = np.random.default_rng(seed).integers(1, 4, 2)
        mask[top : top + size[0] // 4, left : left + size[1] // 3] = 255
    return np.maximum(image, mask), mask


def write_parts(root, sites, masks=None, size=(24, 32)):
    """``sites`` gives the number of images in each folder. Those in "spot" get spots and masks."""
    for number, (site, folders) in enumerate(sites.items()):
        for kind, (folder, count) in enumerate(folders.items()):
            for at in range(count):
                image, mask = part([number, kind, at], folder.endswith("spot"), size)
                save(root / site / folder / f"{at:03}.png", image)
                if masks and mask.any():
                    save(masks / site / folder / f"{at:03}.png", mask)
    return root


def write_mvtec(folder, seed=0):
    counts = {"train/good": 12, "test/good": 3, "test/spot": 3, "test/other_spot": 2}
    for kind, (name, count) in enumerate(counts.items()):
        for at in range(count):
            image, mask = part([seed, kind, at], name.endswith("spot"))
            save(folder / name / f"{at:03}.png", image)
            if mask.any():
                save(folder / name.replace("test", "ground_truth") / f"{at:03}_mask.png", mask)
    for name in ("license.txt", "readme.txt"):
        (folder / name).write_text("Some words.\n")
    return folder
