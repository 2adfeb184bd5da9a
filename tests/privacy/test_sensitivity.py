"""Replacing one record in a site's files never moves its protected release past the bound.

Each trial writes the files, and runs a job up to its first release. The seed fixes the server's
model and the settings fix the scaling of images. A table's scaling is kept from the first run.
"""

import functools
import itertools
import math
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch

import fedkin
from fedkin.agreement import server
from fedkin.core import Key, on_site
from fedkin.data.splits.holdout import HoldOut
from fedkin.data.streams import RecordGenerator
from fedkin.methods.pretrain.fedsc import CORRELATION
from fedkin.privacy.account import DurableGaussianMechanism, GaussianMechanism
from fedkin.site import site_batch
from files import as_text, picture, save
from helpers import SMALL_SPECTRAL, toy_federation
from wired import Wire, simulated

MU, SIZE = 1e-6, 90  # so small a mu clips every embedding, which makes the bound tight
JOB = f"""\
data.sites = "sites"
split = {{ validation = 0.1, labels_per_site = 9, folds = 0 }}
model = {{ name = "mlp", width = 64, features = 32 }}
pretrain = {{ rounds = 1, embedding = 16, hidden = 0, share_views = 1, max_squared_norm = {MU} }}
privacy.epsilon = 3
privacy.scope = "matrices"
privacy.secure = false
augment.noise = 1
evaluate = {{ draws = 1, every = 0 }}
"""
SCALED = {"data.size": 6, "model.mean": [0.5], "model.deviation": [0.3]}


@dataclass(frozen=True)
class Record:
    content: int
    label: str
    group: str
    part: str


def write_folder(folder, records):
    for number, record in enumerate(records):
        path = folder / record.part / (record.label or "unlabeled") / f"{number}.png"
        save(path, picture(record.content, size=(6, 6)))


def write_labels_file(folder, records):
    rows = [["file", "label", "patient", "split"]]
    for number, record in enumerate(records):
        save(folder / f"{number}.png", picture(record.content, size=(6, 6)))
        rows.append([f"{number}.png", record.label, record.group, record.part])
    (folder / "labels.csv").write_text(as_text(rows))


def write_table(folder, records):
    rows = [[*"abcdefgh", "kind", "label", "patient", "split"]]
    for record in records:
        values = np.random.default_rng(record.content).normal(size=8).round(4)
        rows.append([*values, "xyz"[record.content % 3], record.label, record.group, record.part])
    (folder / "rows.csv").write_text(as_text(rows))


def write_arrays(folder, records):
    images = [picture(record.content, size=(6, 6)) for record in records]
    np.savez(folder / "arrays.npz", x=images, y=[record.label for record in records])


@dataclass(frozen=True)
class Case:
    write: object
    labels: tuple = ("cat", "dog", "")
    parts: tuple = ("train",)
    unit: str = "record"
    limit: object = "all"
    is_real: bool = False

    def __str__(self):
        told = [self.write.__name__[6:], self.unit, self.limit, "real" if self.is_real else "sim"]
        told += [f"{len(self.labels) - 1} classes", "+".join(sorted(set(self.parts)))]
        return "-".join(map(str, told))

    @property
    def has_groups(self):
        return self.write in (write_labels_file, write_table)

    def record(self, rng, groups):
        """About a third of the records have a copy, and a fifth no group."""
        group = str(rng.choice(groups)) if self.has_groups and rng.random() < 0.8 else ""
        content = int(rng.integers(2 * SIZE))
        return Record(content, str(rng.choice(self.labels)), group, str(rng.choice(self.parts)))

    def neighbour(self, records, rng, groups):
        """Takes out one record or group, and puts another in anywhere."""
        gone = records[rng.integers(len(records))]
        if self.unit == "group" and gone.group:
            rest = [record for record in records if record.group != gone.group]
        else:
            rest = [record for record in records if record is not gone]
        new = [self.record(rng, groups)]
        if self.unit == "group":
            name = f"new{rng.integers(1000)}"
            new = [replace(self.record(rng, groups), group=name) for _ in range(rng.integers(1, 5))]
        for record in new:
            rest.insert(rng.integers(len(rest) + 1), record)
        return rest


class Released(BaseException):
    """Ends a run with the matrix that was about to get its noise."""


@pytest.fixture
def release_of(tmp_path, monkeypatch):
    def stop(mechanism, request, matrix, sharers):
        raise Released(matrix, mechanism.share.records)

    for mechanism in (GaussianMechanism, DurableGaussianMechanism):
        monkeypatch.setattr(mechanism, "release", stop)
    monkeypatch.setattr(
        "fedkin.privacy.account.secrets.token_bytes", lambda count: bytes(range(count))
    )
    agree, first = server.agree_on_columns, []

    def agree_as_at_first(*arguments):
        first.append(agree(*arguments))
        return first[0]

    monkeypatch.setattr(server, "agree_on_columns", agree_as_at_first)
    folders = (tmp_path / str(number) for number in itertools.count())

    def release_of(case, records):
        folder = next(folders)
        (folder / "sites/north").mkdir(parents=True)
        (folder / "job.toml").write_text(JOB)
        case.write(folder / "sites/north", records)
        settings = {"privacy.unit": case.unit, "pretrain.share_records": case.limit}
        settings |= {} if case.write is write_table else SCALED
        settings |= {"data.group": "patient"} if case.has_groups else {}
        run = Wire(folder).run if case.is_real else functools.partial(simulated, folder)
        with pytest.raises(Released) as stopped:
            run(settings)
        return stopped.value.args

    return release_of


def movements(case, release_of, trials=4):
    """How far each of some replacements moves the matrix, as a share of the bound."""
    rng = Key(str(case)).generator()
    groups = [f"p{number}" for number in range(SIZE // 2)]
    records = [case.record(rng, groups) for _ in range(SIZE)]
    before, count = release_of(case, records)
    assert before.trace() == pytest.approx(MU, rel=1e-3)
    moved = []
    for _ in range(10 * trials):
        after, new_count = release_of(case, case.neighbour(records, rng, groups))
        # Sizes are taken as fixed, and a replacement outside the sample shows nothing.
        if new_count == count and not torch.equal(after, before):
            moved.append(float((after - before).norm()) / (math.sqrt(2) * MU / count))
        if len(moved) == trials:
            return moved
    raise AssertionError("hardly any replacement moved the matrix and kept the site's size")


STATED = ("train", "train", "train", "test")
CASES = [
    Case(write_folder),
    Case(write_folder, labels=("",), limit=30),
    Case(write_folder, parts=STATED, is_real=True),
    Case(write_labels_file, parts=STATED),
    Case(write_labels_file, unit="group"),
    Case(write_labels_file, unit="group", limit=20, is_real=True),
    Case(write_table),
    Case(write_table, labels=("",), limit=30),
    Case(write_table, parts=STATED, limit=30, is_real=True),
    Case(write_table, unit="group", parts=STATED),
    Case(write_arrays),
    Case(write_arrays, labels=("",), limit=30, is_real=True),
]


@pytest.mark.mostly_slow(every=3)
@pytest.mark.parametrize("case", CASES, ids=str)
def test_one_replacement_stays_within_the_bound(case, release_of):
    assert max(movements(case, release_of)) <= 1 + 1e-4


@pytest.mark.parametrize("case", [CASES[0], CASES[6]], ids=str)
def test_draws_by_position_would_pass_the_bound(case, release_of, monkeypatch):
    monkeypatch.setattr(site_batch.SiteBatch, "protected", lambda self, secret: self)
    assert max(movements(case, release_of, trials=2)) > 1.5


@pytest.mark.parametrize("case", [CASES[0], CASES[10]], ids=str)
def test_the_usual_split_would_pass_the_bound(case, release_of, monkeypatch):
    monkeypatch.setattr(HoldOut, "model_copy", lambda split, update: split)  # so never by record
    assert max(movements(case, release_of, trials=2)) > 1.5


def test_neither_order_nor_chunks_change_a_release(release_of, monkeypatch):
    case, rng = Case(write_table, limit=40), np.random.default_rng(0)
    records = [case.record(rng, ["a", "b", "c", "d", "e", "f"]) for _ in range(SIZE)]
    whole, _ = release_of(case, records)
    assert torch.equal(release_of(case, records[::-1])[0], whole)
    monkeypatch.setattr(site_batch, "CHUNK_VALUES", 1)
    torch.testing.assert_close(release_of(case, records)[0] / MU, whole / MU)


def test_a_sites_secret_decides_its_draws(release_of, monkeypatch):
    case, rng = Case(write_arrays, is_real=True), np.random.default_rng(0)
    records = [case.record(rng, []) for _ in range(20)]
    first, _ = release_of(case, records)
    monkeypatch.setattr("fedkin.privacy.account.secrets.token_bytes", bytes)
    assert (release_of(case, records)[0] - first).norm() > MU / 20


def test_a_protected_release_cannot_draw_batches():
    class ByPosition(fedkin.FedSC):
        @on_site(releases={"matrix": CORRELATION}, batched=False)
        def share(self, site, model):
            next(site.batches())

    with pytest.raises(TypeError, match="voids the privacy bound"):
        fedkin.train(
            ByPosition(objective=SMALL_SPECTRAL),
            toy_federation([9]),
            model="mlp",
            rounds=1,
            privacy=fedkin.Privacy(scope="matrices", epsilon=1),
            progress=False,
        )


def test_each_records_stream_is_splitmix64():
    """The first outputs for the seed 1234567, by a plain version in Python's integers."""
    state, expected = 1234567, []
    for _ in range(3):
        state = word = (state + 0x9E3779B97F4A7C15) % 2**64
        word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        word = (word ^ word >> 27) * 0x94D049BB133111EB % 2**64
        expected.append((word ^ word >> 31) / 2**64)
    streams = RecordGenerator(np.array([5, 1234567], dtype=np.uint64))
    drawn = [*streams.random((2, 2))[1], streams.random(2)[1]]
    assert drawn == pytest.approx(expected, abs=1e-15)


def test_views_of_records_are_independent_and_standard():
    streams = RecordGenerator.of(Key(0), [bytes([number]) for number in range(20)])
    values = streams.repeated(3).standard_normal((60, 4000))
    assert abs(values.mean()) < 0.01 and values.var() == pytest.approx(1, abs=0.015)
    assert np.abs(np.corrcoef(values) - np.eye(60)).max() < 0.08
