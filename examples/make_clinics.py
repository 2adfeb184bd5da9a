"""Writes the folders of five made-up clinics, with handwritten digits for scans.

    python examples/make_clinics.py [FOLDER]

The digits are scikit-learn's (Alpaydin and Kaynak, 1998), each shifted and rotated at random. Each
clinic saves them in its own way, and has labeled only some.
"""

import sys
from pathlib import Path

import numpy as np
from PIL import Image

import fedkin

NAMES = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
LOW, HIGH = range(5), range(5, 10)
CLINICS = {"north": LOW, "south": LOW, "east": HIGH, "west": HIGH, "harbour": LOW, "new": LOW}
LABELS_A_CLASS = 8


def save(pixels: np.ndarray, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".tif":  # 12 bits in a 16-bit file
        pixels = (pixels * (4095 / 255)).round().astype(np.uint16)
    Image.fromarray(pixels).save(path, quality=95)


def write_clinic(root: Path, clinic: str, images: np.ndarray, labels: list[str | None]) -> None:
    folder = root / clinic if clinic in ("harbour", "new") else root / "clinics" / clinic
    suffix = {"south": ".tif", "east": ".jpg", "west": ".bmp"}.get(clinic, ".png")
    listed = ["file;label"]
    for number, (pixels, label) in enumerate(zip(images, labels, strict=True)):
        name = f"{number:03}{suffix}"
        if clinic == "new":
            save(pixels, folder / name)
        elif clinic == "south":  # labels from a file
            save(pixels, folder / "scans" / name)
            listed += [f"scans/{name};{label}"] if label else []
        else:  # labels from sub-folders
            save(pixels, folder / (label or "unlabeled") / name)
    if clinic == "south":
        (folder / "labels.csv").write_text("\n".join(listed) + "\n")


def main(root: Path) -> None:
    data = fedkin.load("digits-shifted")
    images, digits = data.inputs[:, 0].numpy(), data.labels.numpy()
    rows: dict[str, list[tuple[int, str | None]]] = {clinic: [] for clinic in CLINICS}
    for digit, name in enumerate(NAMES):
        own = np.flatnonzero(digits == digit)
        if digit in CLINICS["new"]:
            rows["new"] += [(row, None) for row in own[:2]]
        holders = [clinic for clinic, held in CLINICS.items() if digit in held and clinic != "new"]
        for clinic, share in zip(holders, np.array_split(own[2:], len(holders)), strict=True):
            rows[clinic] += [
                (row, name if at < LABELS_A_CLASS else None) for at, row in enumerate(share)
            ]
    for clinic, held in rows.items():
        write_clinic(root, clinic, images[[row for row, _ in held]], [label for _, label in held])
    (root / "clinics/east/unlabeled/empty.jpg").write_bytes(b"")
    print(f"Wrote clinics/, harbour/ and new/ in {root.resolve()}")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "."))
