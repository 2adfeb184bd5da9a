"""A small table of patients, and two sites made of such tables."""

import numpy as np
import pytest

import fedkin
from files import as_text

HEADER = ["visit", "age", "weight", "cost", "ward", "label"]


def patients(seed, count=60):
    """The header, and rows of text. The ill are older, heavier and dearer."""
    rng = np.random.default_rng(seed)
    rows = [list(HEADER)]
    for number in range(count):
        is_ill = number % 2
        rows.append(
            [
                f"V{seed}x{number:03}",
                str(rng.integers(20, 60) + 15 * is_ill),
                f"{rng.normal(70 + 10 * is_ill, 8):.1f}",
                str(round(rng.normal(4000 + 2500 * is_ill, 800))),
                str(rng.choice(["icu", "north"])),
                str(is_ill),
            ]
        )
    return rows


def with_column(rows, name, change):
    """``change`` takes a cell and its row's number from 0. A new column goes first."""
    if name not in rows[0]:
        rows = [[name, *rows[0]], *(["", *row] for row in rows[1:])]
    at = rows[0].index(name)
    body = ([*r[:at], str(change(r[at], n)), *r[at + 1 :]] for n, r in enumerate(rows[1:]))
    return [list(rows[0]), *body]


def with_cell(rows, name, number, value):
    return with_column(rows, name, lambda cell, at: value if at == number else cell)


class Sites:
    """A folder with the sites a and b."""

    def __init__(self, folder):
        self.folder = folder
        folder.mkdir()

    def load(self, a=None, b=None, **settings):
        for name, rows in (("a", a or patients(1)), ("b", b or patients(2))):
            (self.folder / f"{name}.csv").write_text(as_text(rows), encoding="utf-8")
        return fedkin.load_sites(self.folder, **settings)

    def refusal(self, *tables, **settings):
        with pytest.raises(fedkin.InputError) as refused:
            self.load(*tables, **settings)
        return str(refused.value)


def columns(federation):
    return {column["name"]: column for column in federation.load_info.columns.columns}


def told(federation):
    """The notes, the warnings and the account, as one text."""
    account = [str(each) for own in federation.load_info.findings.values() for each in own]
    return "\n".join([*federation.load_info.notes, *federation.load_info.warnings, *account])


def same_inputs(first, second):
    return first.inputs.tolist() == second.inputs.tolist()
