"""Tables whose rows have several labels, for the tests of that task."""

import csv

import numpy as np

LABELS = ("cough", "fever", "rash")
COLUMNS = 4


def drawn(seed, rows):
    """Each label follows one column."""
    rng = np.random.default_rng(seed)
    values = rng.normal(size=(rows, COLUMNS)).round(3)
    return values, values[:, : len(LABELS)] + 0.4 * rng.normal(size=(rows, len(LABELS))) > 0.5


def write_rows(path, header, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *rows])
    return path


def write_site(path, seed, rows=120, recorded=LABELS, in_columns=False):
    values, applies = drawn(seed, rows)
    applies = applies[:, [LABELS.index(name) for name in recorded]]
    if in_columns:
        cells = applies.astype(int).tolist()
    else:
        cells = [["|".join(np.array(recorded)[own]) or "none"] for own in applies]
    header = [*(f"x{at}" for at in range(COLUMNS)), *(recorded if in_columns else ["label"])]
    return write_rows(path, header, [[*x, *y] for x, y in zip(values, cells, strict=True)])


def write_sites(folder, rows=120, in_columns=False):
    """The site west never recorded rashes."""
    for seed, name in enumerate(("north", "south", "west")):
        recorded = LABELS[:2] if name == "west" else LABELS
        write_site(folder / f"{name}.csv", seed, rows, recorded, in_columns)
    return folder
