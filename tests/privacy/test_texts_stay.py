"""What real sites let out of their texts."""

import numpy as np
import pytest
import scipy
import torch

import fedkin
from fedkin.core.text_rows import SHAPE, as_rows
from fedkin.data.modalities.text import Text
from fedkin.errors import InputError
from fedkin.models.words import WIDTH
from notes import FILLERS, SITES, notes, write_files, write_job, write_rows
from wired import Consortium, assert_same_models, simulated

SECRET = "zqxjvk"


def with_secrets(site, rows):
    """The secret is in no vocabulary, so the encoder that the server holds cannot spell it."""
    rows = [row | {"note": f"{row['note']} {SECRET}", f"{SECRET}s": 1} for row in rows]
    return [*rows, rows[0] | {"note": f"{SECRET} " * 3000}, rows[0] | {"note": ""}]


def run_sites(folder, overrides=None, **more):
    sites = Consortium(folder, **more)
    sites.run(overrides)
    return sites


@pytest.mark.parametrize("overrides", [{}, {"privacy.epsilon": 8.0}, {"data.task": "labels"}])
def test_no_text_and_no_hashed_word_leaves(tmp_path, overrides):
    write_job(tmp_path, with_secrets)
    (tmp_path / "sites/east.csv").unlink()
    write_files(tmp_path / "sites/east", with_secrets("east", notes(0)))
    sites = run_sites(tmp_path, overrides)
    seen = sites.all_seen()
    assert b"heart" in seen or overrides.get("privacy.epsilon")
    assert SECRET.encode() not in seen
    assert notes(1)[0]["note"].encode() not in seen
    for name in SITES:
        ledger = sites.ledger(name)
        assert "exact" not in {line["protection"] for line in ledger}
        sizes = [size for line in ledger for size in line["shape"] or ()]
        assert sizes and not {WIDTH, WIDTH + 32, WIDTH + 33} & {*sizes}


def test_totals_are_the_same_whatever_words_the_encoder_cannot_read(tmp_path):
    """Those all become one token, so only the hashed words could tell them apart."""
    totals = []
    for word in ("тайна", "секрет"):
        folder = write_job(
            tmp_path / word,
            lambda _, rows, word=word: [r | {"note": f"{r['note']} {word}"} for r in rows],
        )
        sums = run_sites(folder).totals
        totals.append([v for *_, fields in sums for v in fields.values() if torch.is_tensor(v)])
    wide = [[each for each in own if each.shape[-1] in (32, 33)] for own in totals]
    assert wide[0] and max(each.shape[-1] for each in totals[0]) < WIDTH
    torch.testing.assert_close(*wide)


def test_copies_of_a_text_are_no_crowd(tmp_path):
    def with_copies(site, rows):
        text = "one patient had a rare disease"
        copies = [text[:at].upper() + text[at:] for at in range(Text.least_crowd)]
        return rows + [{"note": own, "label": "kuru"} for own in copies]

    sites = run_sites(write_job(tmp_path, with_copies))
    assert b"heart" in sites.all_seen() and b"kuru" not in sites.all_seen()


def words_read(folder):
    """Returns the words that a list gives away of a class whose notes differ in one word."""
    hidden = dict(zip(SITES, np.reshape(FILLERS[:9], (3, 3)), strict=True))

    def with_forms(site, rows):
        return rows + [{"note": f"chest pulse : {word}", "label": "kuru"} for word in hidden[site]]

    sums = run_sites(write_job(folder, with_forms)).totals
    encoder = fedkin.Model(weights=str(folder / "encoder")).build(SHAPE).eval()
    listed = encoder(as_rows([f"chest pulse : {word}" for word in FILLERS])).detach().double()
    found = [v for *_, fields in sums for v in fields.values() if torch.is_tensor(v)]
    totals = torch.cat([t.reshape(-1, 33)[:, :32] for t in found if t.shape[-1] == 33]).double()
    for total in totals[totals.norm(dim=1) > 0]:
        weights, error = scipy.optimize.nnls(listed.T.numpy(), (total / total.norm()).numpy())
        if error < 1e-3:
            return {
                word for word, own in zip(FILLERS, weights, strict=True) if own > weights.max() / 2
            }
    return set()


def test_a_few_texts_give_no_total_since_a_list_would_read_their_words(tmp_path, monkeypatch):
    assert words_read(tmp_path / "by default") == set()
    monkeypatch.setattr(Text, "least_crowd", 0)
    assert words_read(tmp_path / "in threes") == set(FILLERS[:9])


def test_real_sites_get_the_simulations_models_and_no_folder_holds_a_text(tmp_path):
    write_job(tmp_path, with_secrets)
    sites = run_sites(tmp_path)
    expected = simulated(tmp_path, {"report.html": True})
    assert_same_models(expected, sites.outs)
    assert (tmp_path / "simulated/report.html").exists()
    for path in (tmp_path / "simulated").rglob("*.*"):
        assert SECRET.encode() not in path.read_bytes()
    new = write_rows(tmp_path / "new.csv", rows := notes(5, 6))
    labels = [row["label"] for row in fedkin.predict(sites.out("north"), new)]
    assert np.mean([label == row["label"] for label, row in zip(labels, rows, strict=True)]) == 1


def test_a_site_reads_only_a_text_that_its_policy_lists(tmp_path):
    with pytest.raises(InputError, match=r"data\.text is 'note'"):
        run_sites(write_job(tmp_path), policy='columns = ["label"]')
