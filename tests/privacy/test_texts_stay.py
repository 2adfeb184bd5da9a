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


@pytest.mark.parametrize("overrides", [{}, {"data.task": "labels"}])
def test_no_text_and_no_hashed_word_leaves(tmp_path, overrides):
    write_job(tmp_path, with_secrets)
    (tmp_path / "sites/east.csv").unlink()
    write_files(tmp_path / "sites/east", with_secrets("east", notes(0)))
    sites = run_sites(tmp_path, overrides)
    seen = sites.all_seen()
    assert b"note" in seen  # the column's name, so text in the messages can be found
    assert SECRET.encode() not in seen
    assert notes(1)[0]["note"].encode() not in seen
    for name in SITES:
        ledger = sites.ledger(name)
        assert {line["protection"] for line in ledger} == {"public", "noise"}
        sizes = [size for line in ledger for size in line["shape"] or ()]
        assert sizes and not {WIDTH, WIDTH + 32, WIDTH + 33} & {*sizes}


def test_totals_are_the_same_whatever_words_the_encoder_cannot_read(tmp_path, monkeypatch):
    """Those all become one token, so only the hashed words could tell them apart."""
    monkeypatch.setattr(Text, "hides_in_crowds", True)  # or fresh noise would tell them apart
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


def words_read(folder):
    """Returns the nine words that a list guesses for a class whose notes differ in one word."""
    hidden = dict(zip(SITES, np.reshape(FILLERS[:9], (3, 3)), strict=True))

    def with_forms(site, rows):
        return rows + [{"note": f"chest pulse : {word}", "label": "kuru"} for word in hidden[site]]

    write_job(folder, with_forms)
    (folder / "schema.toml").write_text('classes = ["kuru", "heart", "lung"]')  # so all are summed
    sums = run_sites(folder, {"data.schema": str(folder / "schema.toml")}).totals
    encoder = fedkin.Model(weights=str(folder / "encoder")).build(SHAPE).eval()
    listed = encoder(as_rows([f"chest pulse : {word}" for word in FILLERS])).detach().double()
    found = [v for *_, fields in sums for v in fields.values() if torch.is_tensor(v)]
    [totals] = [each.reshape(3, 33).double() for each in found if each.shape[-1] == 33]
    weights, _ = scipy.optimize.nnls(listed.T.numpy(), totals[totals[:, -1].argmin(), :32].numpy())
    return {FILLERS[at] for at in weights.argsort()[-9:] if weights[at]}


def test_noise_keeps_a_list_from_reading_the_words_that_a_crowd_total_shows(tmp_path, monkeypatch):
    assert len(words_read(tmp_path / "by default") & set(FILLERS[:9])) < 8
    monkeypatch.setattr(Text, "hides_in_crowds", True)
    assert words_read(tmp_path / "as a crowd") == set(FILLERS[:9])


@pytest.mark.mostly_slow(every=2)
@pytest.mark.parametrize("is_exact", [False, True])
def test_real_sites_learn_as_a_simulation_does_and_no_folder_holds_a_text(tmp_path, is_exact):
    write_job(tmp_path, with_secrets)
    sites = run_sites(tmp_path, {"privacy.exact": is_exact}, policy="exact = true")
    expected = simulated(tmp_path, {"report.html": True, "privacy.exact": is_exact})
    if is_exact:  # real sites draw their noise from secrets of their own
        assert_same_models(expected, sites.outs)
    assert (tmp_path / "simulated/report.html").exists()
    for path in (tmp_path / "simulated").rglob("*.*"):
        assert SECRET.encode() not in path.read_bytes()
    new = write_rows(tmp_path / "new.csv", rows := notes(5, 20))
    labels = [row["label"] for row in fedkin.predict(sites.out("north"), new)]
    assert np.mean([label == row["label"] for label, row in zip(labels, rows, strict=True)]) >= 0.9


def test_a_site_reads_only_a_text_that_its_policy_lists(tmp_path):
    with pytest.raises(InputError, match=r"data\.text is 'note'"):
        run_sites(write_job(tmp_path), policy='columns = ["label"]')
