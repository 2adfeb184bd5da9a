"""What real sites let out of their examples' several labels."""

import hashlib

import numpy as np
import pytest
from label_files import LABELS, drawn, write_site, write_sites

import fedkin
from wired import Consortium

JOB = 'data = { sites = "sites", task = "labels" }\npersonalize.method = "auto"\n'
RARE = "kuru"


def write_vectors(folder):
    """Dense vectors, whose totals leave as crowds. One record has the rare label."""
    (folder / "sites").mkdir()
    for seed, name in enumerate(("north", "south", "west")):
        values, applies = drawn(seed, 60)
        recorded = np.array(LABELS[:2] if name == "west" else LABELS)
        cells = ["|".join(recorded[own[: len(recorded)]]) or "none" for own in applies]
        cells[0] = f"cough|{RARE}" if name == "north" else cells[0]
        mixed = values @ np.random.default_rng(9).normal(size=(4, 40))
        inputs = mixed + 0.3 * np.random.default_rng(seed).normal(size=mixed.shape)
        np.savez(folder / f"sites/{name}.npz", x=inputs, y=np.array(cells))


def write_tables(folder):
    path = write_sites(folder / "sites", 300) / "north.csv"
    path.write_text(path.read_text().replace(",none", f",cough|{RARE}", 1))


@pytest.mark.parametrize("write", [write_tables, write_vectors])
def test_no_rare_name_and_no_records_set_leaves_by_default(tmp_path, write):
    write(tmp_path)
    (tmp_path / "job.toml").write_text(JOB)
    sites = Consortium(tmp_path)
    sites.run()
    seen = sites.all_seen()
    assert b"fever" in seen
    for secret in (RARE, hashlib.sha256(RARE.encode()).hexdigest()[:8], "cough|", "|rash"):
        assert secret.encode() not in seen
    for name in sites.homes:
        assert "exact" not in {line["protection"] for line in sites.ledger(name)}
    classes = {name: fedkin.open_run(sites.out(name)).classes for name in sites.homes}
    assert classes["north"] == ["cough", "fever", RARE, "rash"]
    assert classes["west"] == list(LABELS)


def test_an_exact_run_names_single_labels_that_enough_records_have(tmp_path):
    write_tables(tmp_path)
    (tmp_path / "job.toml").write_text(JOB.replace("auto", "glm"))
    sites = Consortium(tmp_path, policy="exact = true")
    scores = sites.run().report["personalize"]
    assert list(scores["labels"]) == list(LABELS) and scores["auc"] > 0.9
    assert RARE.encode() not in sites.all_seen() and b"cough|" not in sites.all_seen()
    new = write_site(tmp_path / "new.csv", 9)
    assert fedkin.score(sites.out("west"), new)["labels"]["rash"]["auc"] > 0.9


@pytest.mark.parametrize("cell", ["none", ""])
def test_a_site_without_any_label_of_its_own_takes_part(tmp_path, cell):
    write_vectors(tmp_path)
    inputs = np.load(tmp_path / "sites/west.npz")["x"][::-1] + 0.01
    np.savez(tmp_path / "sites/east.npz", x=inputs, y=np.full(60, cell))
    (tmp_path / "job.toml").write_text(JOB)
    sites = Consortium(tmp_path)
    sites.run()
    assert fedkin.score(sites.out("east"), tmp_path / "sites/south.npz")["auc"] > 0.8
