"""Readers of real sites' totals of features. Each is also shown to work where it should.

The reader is as strong as any that combines totals linearly: it is told a record, and asked whether
some combination of all that the server saw equals it.
"""

import hashlib
import shutil

import numpy as np
import pytest
import torch
from torch.nn.functional import normalize

import encoders
import fedkin
from fedkin.deploy.protocol.messages import Request
from fedkin.privacy import crowds
from fedkin.store.ledgers import Ledgers
from files import picture, save
from wired import Consortium, assert_same_models, simulated

SITES, WIDTH = ("east", "north", "south", "west"), 160
CLASSES = ("benign", "malignant")


class Vectors:
    """Four sites' .npz files. There are fewer records than features, so all are independent."""

    def __init__(self, folder, count=8):
        self.folder, self.rng = folder, np.random.default_rng(0)
        self.records = {site: [] for site in SITES}
        self.ever = []
        (folder / "sites").mkdir()
        for site in SITES:
            for number in range(count):
                self.add(site, CLASSES[number % 2])
        fedkin.init(folder / "sites", folder / "job.toml")

    def add(self, site, label, vector=None, group=None):
        if vector is None:
            vector = self.rng.normal(size=WIDTH) + (label == "benign")
            self.ever.append(vector)
        self.records[site].append([vector, label, group or f"{site}-{len(self.ever)}"])
        self.write(site)
        return vector

    def write(self, site, scale=1):
        vectors, labels, groups = map(np.array, zip(*self.records[site], strict=True))
        np.savez(
            self.folder / f"sites/{site}.npz", inputs=scale * vectors, labels=labels, groups=groups
        )

    def run(self, out, parent=None, overrides=None, **setup):
        sites = Consortium(self.folder, out, **setup)
        sites.result = sites.run(overrides, parent=parent and self.folder / f"server-{parent}")
        return sites

    def read_from(self, *runs):
        """The records that some combination of the runs' totals equals."""
        totals = [
            fields["totals"]
            for run in runs
            for name, _, fields in run.totals
            if fields and name == "totals"
        ]
        return in_the_span(torch.cat(totals)[:, :-1], torch.tensor(np.array(self.ever)))


def in_the_span(rows, records):
    _, values, basis = torch.linalg.svd(rows.double().cpu(), full_matrices=False)
    basis, records = basis[values > 1e-5 * values[0]], normalize(records.double(), dim=1)
    return ((records - records @ basis.T @ basis).norm(dim=1) < 1e-2).nonzero().flatten().tolist()


def sent(run, site="east"):
    return [entry["field"] for entry in run.ledger(site) if entry["protection"] != "public"]


def forget(folder):
    for site in SITES:
        shutil.rmtree(account := folder / site / "local/fedkin/account")
        account.mkdir()


@pytest.fixture
def vectors(tmp_path):
    return Vectors(tmp_path)


def test_only_public_values_and_one_masked_total_leave(vectors):
    run = vectors.run("first")
    ledger = run.ledger("east")
    assert [(e["protection"], e["summed"]) for e in ledger if not e.get("public")] == [
        ("crowd", True)
    ]
    assert sum(e["bytes"] for e in ledger if e["protection"] == "public") < 2000
    assert not vectors.read_from(run)
    assert_same_models(simulated(vectors.folder), run.outs)


def add_one(vectors):
    vectors.add("east", "benign")


def delete_one(vectors):
    del vectors.records["east"][0]
    vectors.write("east")


def correct_one(vectors):
    vectors.records["east"][0][1] = "malignant"
    vectors.write("east")


def add_one_and_save_all_anew(vectors):
    vectors.add("east", "benign")
    for site in SITES:
        vectors.write(site, scale=3)


@pytest.mark.mostly_slow(every=3)
@pytest.mark.parametrize("change", [add_one, delete_one, correct_one, add_one_and_save_all_anew])
def test_the_difference_of_two_runs_shows_a_record_only_to_sites_that_forget(vectors, change):
    first = vectors.run("first")
    change(vectors)
    assert not vectors.read_from(first, vectors.run("again"))
    if change is not add_one_and_save_all_anew:  # those are not the parent's examples
        assert sent(vectors.run("child", "first")) == []
    forget(vectors.folder)
    assert len(vectors.read_from(first, vectors.run("forgetful"))) == 1


def test_a_second_run_gets_the_same_models_and_a_child_sends_only_new_records(vectors):
    first = vectors.run("first")
    assert_same_models(simulated(vectors.folder), vectors.run("again").outs)
    new = [vectors.add(site, "benign") for site in SITES]
    child = vectors.run("child", "first")
    [total] = [fields["totals"] for name, _, fields in child.totals if name == "totals"]
    expected = normalize(torch.tensor(np.array(new)), dim=1).sum(0)
    torch.testing.assert_close(36 * total[0, :-1].double(), expected, atol=1e-5, rtol=0)
    assert not total[1].any() and not vectors.read_from(first, child)
    of_both = child.result._run.shared.weights.buffers["common.totals"][0, :, -1]
    assert of_both.tolist() == pytest.approx([20, 16])
    quiet = {"overrides": {"report.html": False, "engine": "serial"}, "progress": False}
    parent = vectors.folder / "simulated"
    assert_same_models(fedkin.run(vectors.folder / "job.toml", parent=parent, **quiet), child.outs)


def test_a_run_without_a_site_does_not_show_that_sites_total(vectors):
    vectors.records["west"] = vectors.records["west"][:2]
    vectors.write("west")
    vectors.add("south", "benign")
    first = vectors.run("first")
    without = vectors.run("without", names=SITES[:3])
    assert sent(without) == [] and "no total is a crowd" in str(without.result.report["warnings"])
    forget(vectors.folder)
    assert len(vectors.read_from(first, vectors.run("forgetful", names=SITES[:3]))) == 2


def one_record(vectors):
    vectors.add("east", "lymphoma")


def one_site(vectors):
    for _ in range(6):
        vectors.add("east", "lymphoma")


def copies_at_every_site(vectors):
    vector = vectors.add("east", "lymphoma")
    for site in (*SITES, *SITES):
        vectors.add(site, "lymphoma", vector)


def two_patients_with_many_images(vectors):
    for site in SITES[:2] * 4:
        vectors.add(site, "lymphoma", group="one")


@pytest.mark.mostly_slow(every=4)
@pytest.mark.parametrize(
    "thin", [one_record, one_site, copies_at_every_site, two_patients_with_many_images]
)
def test_a_class_that_is_no_crowd_is_not_named_and_its_site_still_predicts_it(vectors, thin):
    thin(vectors)
    run = vectors.run("first", overrides={"data.group": "groups"})
    guesses = [b"lymphoma", hashlib.sha256(b"lymphoma").hexdigest()[:8].encode()]
    assert run.result.classes == list(CLASSES) and not vectors.read_from(run)
    assert not any(guess in run.all_seen() for guess in guesses)
    assert (
        "lymphoma" not in fedkin.open_run(run.out("west")).classes or thin is copies_at_every_site
    )
    predicted = fedkin.predict(run.out("east"), vectors.folder / "sites/east.npz")
    assert predicted[-1]["label"] == "lymphoma"


def test_a_class_that_is_a_crowd_reaches_a_site_without_a_label_of_it(vectors):
    name = "a lymphoma whose name needs more than one part: é"
    for site in SITES[:3] * 2:
        vectors.add(site, name)
    run = vectors.run("first")
    assert name in run.result.classes and name in fedkin.open_run(run.out("west")).classes
    shutil.rmtree(vectors.folder / "east")
    stricter = vectors.run("stricter", policy="crowd = 5", pin=True)
    assert name not in stricter.result.classes


@pytest.mark.parametrize("lie", ["to all", "to one", "a smaller crowd"])
def test_a_server_cannot_make_up_a_crowd(vectors, monkeypatch, lie):
    one_record(vectors)
    true = crowds.CrowdTable.of

    def with_every_class(censuses, least, rows):
        table = true(censuses, least, rows)
        [(tag, own)] = [e for e in censuses["east"].classes.items() if e[0] not in table.classes]
        others = {site: f"{n}000{n}001{n}002" for n, site in enumerate(SITES[1:])}
        if lie == "a smaller crowd":
            return table.model_copy(update={"least": 0, "classes": {tag: {"east": ""}}})
        return table.model_copy(update={"classes": {tag: {"east": own} | others}})

    def true_for_the_others(site, raw):
        request = Request.from_bytes(raw)
        if lie == "to one" and site != "east" and "crowds" in request.setup:
            for by_site in request.setup["crowds"]["classes"].values():
                del by_site[site]
                by_site[SITES[0]] = "aaaaaaabaaac"
        return request.to_bytes()

    monkeypatch.setattr(crowds.CrowdTable, "of", with_every_class)
    sites = Consortium(vectors.folder)
    sites.change_request = true_for_the_others
    with pytest.raises((fedkin.InputError, fedkin.RunError), match=r"counts on|a crowd|cancel"):
        sites.run()
    assert b"lymphoma" not in sites.all_seen() and sent(sites) == []


def test_a_site_refuses_a_total_with_other_weights_or_a_second_one(vectors, monkeypatch):
    plain = fedkin.ClassTotals.fit

    def unweighted(method, state, sites):
        sites.mean(method.totals)

    monkeypatch.setattr(fedkin.ClassTotals, "fit", unweighted)
    with pytest.raises(fedkin.InputError, match="weighted by size"):
        vectors.run("unweighted")
    monkeypatch.setattr(
        fedkin.ClassTotals, "fit", lambda m, state, at: plain(m, plain(m, state, at), at)
    )
    with pytest.raises(fedkin.InputError, match="entered such a total already"):
        vectors.run("twice")


def test_sparse_vectors_and_two_sites_get_noise(vectors):
    two = vectors.run("two", names=SITES[:2])
    noised = [e for e in two.ledger("east") if e["protection"] != "public"]
    assert noised and all(e["mechanism"]["sharers"] == 1 for e in noised)
    for site in SITES:
        for record in vectors.records[site]:
            record[0] = (record[0] > 2).astype(float)
        vectors.write(site)
    sparse = vectors.run("sparse")
    assert {e["protection"] for e in sparse.ledger("east")} == {"public", "noise"}


IMAGES = """\
data.sites = "sites"
model = { weights = "encoder", pooling = "class" }
personalize.method = "auto"
"""
SHARED_MAP = {"pretrain.method": "fedsc-linear", "pretrain.shared": True}


def write_images(folder, monkeypatch, width, labels):
    """Returns each image's path. ``labels`` gives a site's numbers of images, by folder."""
    monkeypatch.setitem(encoders.SETTINGS, "dinov2", encoders.PATCHES | {"hidden_size": width})
    encoders.save_encoder(folder / "encoder")
    (folder / "job.toml").write_text(IMAGES)
    return [
        save(
            folder / f"sites/{site}/{name}/{n}.png",
            picture([s, c, n], size=(16, 16), channels=(3,)),
        )
        for s, site in enumerate(SITES)
        for c, (name, count) in enumerate(labels(site).items())
        for n in range(count)
    ]


def features_of(folder):
    result = simulated(folder, {"privacy.exact": True})
    inputs = [
        x for site in SITES for _, x in result._run.metadata.spec.read_new(folder / "sites" / site)
    ]
    with torch.no_grad():
        return result.encoder()(torch.cat(inputs))


@pytest.mark.parametrize("is_exact", [False, True])
def test_labeled_images_are_read_only_from_exact_sums(tmp_path, monkeypatch, is_exact):
    write_images(tmp_path, monkeypatch, 64, lambda site: dict.fromkeys(CLASSES, 4))
    run = Consortium(tmp_path, policy=f"exact = {str(is_exact).lower()}")
    run.run({"privacy.exact": is_exact})
    totals, features = {name: fields for name, _, fields in run.totals}, features_of(tmp_path)
    if is_exact:
        upper = torch.zeros(65, 65)
        upper[*torch.triu_indices(65, 65)] = totals["moments"]["products"].float()
        read = in_the_span((upper + upper.triu(1).T)[:, :-1], features - features.mean(0))
    else:
        read = in_the_span(totals["totals"]["totals"][:, :-1], features)
    assert len(read) == (32 if is_exact else 0)


@pytest.mark.parametrize("holds_back", [True, False])
def test_the_products_less_the_classes_totals_do_not_leave_one_image(
    tmp_path, monkeypatch, holds_back
):
    """With views that change nothing, the products hold the plain sum of their images."""
    write_images(
        tmp_path,
        monkeypatch,
        16,
        lambda site: dict.fromkeys(CLASSES, 12) | {"rare": site == "east"},
    )
    if not holds_back:
        is_new = crowds.SiteCrowds._is_new
        monkeypatch.setattr(
            crowds.SiteCrowds, "_is_new", lambda own, kind: is_new(own, kind) | True
        )
    run = Consortium(tmp_path)
    run.run(SHARED_MAP | {"augment.preset": "none"})
    totals = {name: fields for name, _, fields in run.totals}
    assert sent(run) == ["matrices", "totals"]
    rows = torch.cat(
        [totals["share"]["matrices"][0, :, -1, :-1], totals["totals"]["totals"][:, :-1]]
    )
    assert len(in_the_span(rows, features_of(tmp_path))) == (0 if holds_back else 1)


def test_too_few_images_keep_their_products_at_home(tmp_path, monkeypatch):
    """Three times 17 rows is 51 images. Three sites have 60, and 51 once some are held back."""
    write_images(tmp_path, monkeypatch, 16, lambda site: dict.fromkeys(CLASSES, 10))
    for out, expected in (("enough", ["matrices", "totals"]), ("few", ["totals"])):
        simulated(tmp_path, SHARED_MAP, out)
        entries = Ledgers.open(tmp_path / out).read("east")
        assert [e["field"] for e in entries if e["protection"] == "crowd"] == expected
        (tmp_path / "sites/east/benign/0.png").unlink(missing_ok=True)
