"""MVTec AD's layout: train/good, test/KIND/000.png and ground_truth/KIND/000_mask.png."""

from pathlib import Path

GOOD, TEST, GROUND_TRUTH = "good", "test", "ground_truth"


def is_category(folder: Path) -> bool:
    """Whether it has good images alone to train on, and a test set. The masks may be missing."""
    train = [path.name for path in folder.glob("train/[!.]*") if path.is_dir()]
    return train == [GOOD] and (folder / TEST).is_dir()


def image_of(mask: str, folder: Path) -> str | None:
    """For a file in some category's ground_truth, returns the same path in its test set."""
    above, found, below = f"/{mask}".partition(f"/{GROUND_TRUTH}/")
    if found and is_category(folder / above[1:]):
        return f"{above}/{TEST}/{below}"[1:]
    return None


def ground_truth_beside(folder: Path) -> Path | None:
    """Returns the masks of a category's test set that is read by itself."""
    folder = folder.resolve()
    masks = folder.parent / GROUND_TRUTH
    return masks if folder.name == TEST and masks.is_dir() and is_category(folder.parent) else None
