"""Lays out real images of solar cells as three factory lines, and plays the person who labels.

    pip install elpv-dataset
    python examples/solar_cells.py                     writes lines/ and new/
    python examples/solar_cells.py line-1 next.csv     labels the images that `suggest` listed
    python examples/solar_cells.py good                writes good-lines/ and new/

The images and their labels are by Buerhop-Lutz, Deitsch and others, under CC BY-NC-SA 4.0, which
rules out commercial use. The division into lines is ours.
"""

import csv
import random
import shutil
import sys
from importlib.resources import files
from pathlib import Path

SOURCE = Path(str(files("elpv_dataset") / "data"))
LINES = {"line-1": range(60, 360), "line-2": range(900, 1614), "line-3": range(1614, 2144)}
"""Each line gets a run of the set's cells, so the lines differ in their kind and their defects."""
IMAGES, LABELED, NEW = 68, 10, 20  # at each line, of each class there, and of each class
GOOD = 30  # at each line that has no defect to show


def true_labels() -> dict[str, str]:
    """Returns "ok" or "defect" for each file's name, in order. Doubtful cells get "unclear"."""
    rows = map(str.split, (SOURCE / "labels.csv").read_text("utf-8").splitlines())
    names = {0.0: "ok", 1.0: "defect"}
    return {Path(path).name: names.get(float(chance), "unclear") for path, chance, _ in rows}


def copy(names: list[str], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name in names:
        shutil.copyfile(SOURCE / "images" / name, folder / name)


def write_lines(only_good: bool = False) -> None:
    labels, folder = true_labels(), "good-lines" if only_good else "lines"
    for line, positions in LINES.items():
        cells = list(labels)[positions.start : positions.stop]
        cells = [name for name in cells if labels[name] != "unclear"]
        random.Random(0).shuffle(cells)
        for label in ("ok", "defect") if line == "line-1" else ():
            new = [name for name in cells if labels[name] == label][:NEW]
            copy(new, Path("new", label))
            cells = [name for name in cells if name not in new]
        if only_good:
            copy([name for name in cells if labels[name] == "ok"][:GOOD], Path(folder, line, "ok"))
            continue
        cells = cells[:IMAGES]
        for label in ("ok", "defect"):
            labeled = [name for name in cells if labels[name] == label][:LABELED]
            copy(labeled, Path(folder, line, label))
            cells = [name for name in cells if name not in labeled]
        copy(cells, Path(folder, line, "unlabeled"))
    print(f"Wrote {folder}/, with a folder for each line, and new/, with more cells of line-1.")


def label(line: str, suggestions: str) -> None:
    labels, folder = true_labels(), Path("lines", line)
    with Path(suggestions).open(encoding="utf-8") as file:
        images = [folder / row["item"] for row in csv.DictReader(file)]
    for image in images:
        image.rename(folder / labels[image.name] / image.name)
    print(f"Moved {len(images)} images into the folders of their classes.")


if __name__ == "__main__":
    label(*sys.argv[1:]) if sys.argv[2:] else write_lines(only_good=sys.argv[1:] == ["good"])
