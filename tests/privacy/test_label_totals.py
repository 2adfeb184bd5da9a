"""What the server can work out from real sites' totals, where an example has several labels."""

import numpy as np
import pytest
import torch
from label_files import write_rows
from torch.nn.functional import normalize

import encoders
import fedkin
import notes
from files import picture, save
from wired import Consortium, assert_same_models, simulated

SITES, WIDTH = ("east", "north", "south"), 120
JOB = 'data = { sites = "sites", task = "labels" }\npersonalize.method = "auto"\nsplit.test = 0\n'


def records_in(totals, vectors):
    """Returns the records that some linear combination of the totals equals."""
    basis, records = torch.linalg.pinv(totals, rtol=1e-5) @ totals, normalize(vectors)
    return ((records - records @ basis).norm(dim=1) < 1e-2).nonzero().flatten().tolist()


def totals_of(sites):
    [totals] = [fields["totals"] for name, _, fields in sites.totals if name == "totals"]
    return totals.double()


def test_a_record_enters_one_total_so_that_no_difference_shows_it(tmp_path):
    """Cough and fever go together in all records but the first."""
    vectors = torch.tensor(np.random.default_rng(0).normal(size=(90, WIDTH)))
    cells = np.array(["cough", *["none", "cough|fever", "cough|fever"] * 30][:90])
    (tmp_path / "sites").mkdir()
    for site, rows in zip(SITES, np.split(np.arange(90), 3), strict=True):
        np.savez(tmp_path / f"sites/{site}.npz", x=vectors[rows], y=cells[rows])
    (tmp_path / "job.toml").write_text(JOB)
    sites = Consortium(tmp_path)
    sites.run()

    left = [
        (e["field"], e["protection"], e["summed"])
        for e in sites.ledger("east")
        if not e.get("public")
    ]
    assert left == [("totals", "crowd", True)]
    totals = totals_of(sites)
    shares = 90 * totals[:, :-1] @ torch.linalg.pinv(normalize(vectors))
    torch.testing.assert_close(shares, shares.round(), atol=1e-3, rtol=0)
    assert shares.round().sum(0).tolist() == [1] * 90
    assert not records_in(totals[:, :-1], vectors)
    has = torch.tensor([[name in cell for cell in cells] for name in ("cough", "fever")])
    assert records_in(has.double() @ normalize(vectors), vectors) == [0]
    assert_same_models(simulated(tmp_path), sites.outs)


def write_images(folder):
    encoders.save_encoder(folder / "encoder", num_hidden_layers=3)
    (folder / "job.toml").write_text(JOB + 'model.weights = "encoder"\n')
    for number, site in enumerate(SITES):
        for n in range(24):
            save(
                folder / f"sites/{site}/{n}.png", picture([number, n], size=(16, 16), channels=(3,))
            )
        rows = [[f"{n}.png", ("none", "cough|fever", "fever", "cough")[n % 4]] for n in range(24)]
        write_rows(folder / f"sites/{site}/labels.csv", ["file", "label"], rows)


def write_texts(folder):
    def with_mild(site, rows):
        return [row | {"label": row["label"] + "|mild" * ("mild" in row["note"])} for row in rows]

    notes.write_job(folder, with_mild)
    (folder / "job.toml").write_text(notes.JOB.replace('"note"', '"note", task = "labels"'))


@pytest.mark.parametrize("write", [write_images, write_texts])
def test_no_words_or_earlier_depths_leave_though_the_heads_read_them(tmp_path, write):
    write(tmp_path)
    sites = Consortium(tmp_path)
    sites.run({"split.test": 0})
    has_noise = write is write_texts  # which also covers the labels' names, in buckets
    left = {e["field"] for e in sites.ledger("east") if not e.get("public")}
    assert left == ({"totals", "buckets"} if has_noise else {"totals"})

    own, totals = fedkin.open_run(sites.out("east")), totals_of(sites)
    network = own._run.own.network()
    features = torch.cat(
        [torch.tensor(fedkin.embed(own, path)[1]) for path in sites.paths.values()]
    )
    terms, last = network.terms(features).double(), sum(network.terms.depths[0])
    assert last < terms.shape[1] and network.head.weight[:, last:].any()
    assert totals.shape[1] == last + 1
    assert torch.allclose(totals.sum(0)[:-1], terms[:, :last].mean(0), atol=1e-4) != has_noise


def test_exact_sums_teach_a_site_the_word_for_a_label_that_it_never_recorded(tmp_path):
    """The two words are unknown to the tokenizer, so only their hashes tell them apart."""

    def with_words(site, rows):
        for at, row in enumerate(rows):
            row["note"] += " сыпь" if at % 3 else " шум"
            row["label"] += "|rash" * (at % 3 > 0 and site != "east")
        return rows

    notes.write_job(tmp_path, with_words)
    sites = Consortium(tmp_path, policy="exact = true")
    sites.run({"privacy.exact": True, "data.task": "labels", "split.test": 0})
    own = fedkin.open_run(sites.out("east"))
    rash, noise = own.predict_proba(["seen today сыпь", "seen today шум"])[
        :, own.classes.index("rash")
    ]
    assert rash > noise + 0.1
