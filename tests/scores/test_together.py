"""With labels that are random by group, no default may score above chance."""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pydicom
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from PIL import Image

import fedkin
from encoders import save_encoder
from fedkin.store.values import read_values
from files import save

SITES = ("east", "north", "west")
HEADINGS = ("record_id", "Patient", "Fall-Nr.", "x7", "serial", "kod")


def visits(rng, sizes, spread):
    person = np.repeat(np.arange(len(sizes)), sizes)
    values = rng.normal(size=(len(sizes), 6))[person] + spread * rng.normal(size=(len(person), 6))
    return person, pd.DataFrame(values.round(2), columns=list("abcdef"))


def write_rows(place, rng, frame, labels):
    frame = frame.assign(label=labels)
    frame = frame.sample(frac=1, random_state=rng) if rng.random() < 0.5 else frame
    frame.to_csv(place.with_suffix(".csv"), index=False)


def an_id(place, rng, sizes, labels, heading):
    person, frame = visits(rng, sizes, 0.3)
    names = rng.permutation(9000)[: len(sizes)] + 1000
    names = names if len(heading) % 2 else np.array([f"P-{name:x}" for name in names])
    frame.insert(0, heading, names[person])
    write_rows(place, rng, frame, labels[person])


def equal_rows(place, rng, sizes, labels, heading):
    person, frame = visits(rng, sizes, 0)
    write_rows(place, rng, frame, labels[person])


def visits_without_an_id(place, rng, sizes, labels, heading):
    person, frame = visits(rng, sizes, 0.05)
    write_rows(place, rng, frame, labels[person])


def equal_vectors(place, rng, sizes, labels, heading):
    person = np.repeat(np.arange(len(sizes)), sizes)
    np.savez(place, inputs=rng.normal(size=(len(sizes), 48))[person], labels=labels[person])


def cut(rng, sizes):
    """Windows of 40 steps, 10 apart, from a recording for each group, each at its own level."""
    recordings = [4 * rng.normal() + rng.normal(size=30 + 10 * size).cumsum() for size in sizes]
    views = [np.lib.stride_tricks.sliding_window_view(own, 40)[::10] for own in recordings]
    return np.concatenate(views).round(3)


def windows(place, rng, sizes, labels, heading):
    np.savez(place, inputs=cut(rng, sizes), labels=np.repeat(labels, sizes))


def windows_in_a_table(place, rng, sizes, labels, heading):
    frame = pd.DataFrame(cut(rng, sizes)).add_prefix("t")
    write_rows(place, rng, frame, np.repeat(labels, sizes))


def shots(rng, count, drift):
    scene = rng.uniform(60, 190, (5, 5))
    for _ in range(count):
        coarse = Image.fromarray((scene + drift * rng.normal(size=(5, 5))).astype("f4"))
        yield np.asarray(coarse.resize((32, 32), Image.BICUBIC)) + rng.normal(0, 2, (32, 32))


def alike_images(place, rng, sizes, labels, heading):
    for size, label in zip(sizes, labels, strict=True):
        for pixels in shots(rng, size, 3):
            exposed = (rng.uniform(0.9, 1.1) * pixels).clip(0, 255).astype(np.uint8)
            save(place / label / f"{rng.integers(1 << 40):x}.png", exposed)


def folders(place, rng, sizes, labels, heading):
    for at, (size, label) in enumerate(zip(sizes, labels, strict=True)):
        for shot, pixels in enumerate(shots(rng, size, 25)):
            path = place / label / f"{heading}{at}" / f"{shot}.png"
            save(path, pixels.clip(0, 255).astype(np.uint8))


def dicom_patients(place, rng, sizes, labels, heading):
    for at, (size, label) in enumerate(zip(sizes, labels, strict=True)):
        (place / label).mkdir(parents=True, exist_ok=True)
        for pixels in shots(rng, size, 25):
            scan = pydicom.Dataset()
            scan.SOPClassUID, scan.PatientID = pydicom.uid.CTImageStorage, f"{place.name}{at}"
            scan.set_pixel_data(pixels.clip(0).astype("u2"), "MONOCHROME2", 16)
            scan.save_as(place / label / f"{rng.integers(1 << 40):x}.dcm", enforce_file_format=True)


OF_NUMBERS = an_id, equal_rows, visits_without_an_id, equal_vectors, windows, windows_in_a_table
OF_IMAGES = alike_images, folders, dicom_patients


def unedited(root, overrides=None, **options):
    config = fedkin.init(root / "sites", root / "fedkin.toml", **options)
    return fedkin.run(config, overrides=overrides, progress=False).report


@pytest.mark.mostly_slow(every=4)
@pytest.mark.parametrize("layout", OF_NUMBERS + OF_IMAGES, ids=lambda layout: layout.__name__)
@settings(max_examples=2, phases=[Phase.generate])
@given(
    seed=st.integers(0, 1000),
    heading=st.sampled_from(HEADINGS),
    largest=st.sampled_from([5, 2, 14]),
    are_even=st.booleans(),
)
def test_labels_that_are_random_by_group_score_no_better_than_chance(
    layout, seed, heading, largest, are_even
):
    rng, groups = np.random.default_rng(seed), 16 if layout in OF_IMAGES else 40
    with tempfile.TemporaryDirectory() as folder:
        root, options, all_sizes = Path(folder), {}, []
        (root / "sites").mkdir()
        for site in SITES:
            sizes = np.full(groups, largest) if are_even else rng.integers(1, largest + 1, groups)
            labels = rng.permutation(["ill", "well"] * (groups // 2))
            layout(root / "sites" / site, rng, sizes, labels, heading)
            all_sizes += sizes.tolist()
        if layout in OF_IMAGES:
            save_encoder(root / "encoder")
            options = {"encoder": root / "encoder"}
        scores = unedited(root, **options)["personalize"]
    assert scores["test"] == sum(all_sizes)
    # Chance itself varies by this much, when each group is all right or all wrong.
    deviation = 50 * np.linalg.norm(all_sizes) / sum(all_sizes)
    assert scores["balanced_accuracy"] < 50 + 3 * deviation
    low, high = scores["balanced_accuracy_interval"]
    assert high - low > 2 * deviation


@pytest.mark.parametrize("split", [{"split.test": 0.4}, {"privacy.exact": True}], ids=str)
def test_equal_rows_are_kept_apart_under_any_split(tmp_path, split):
    rng = np.random.default_rng(0)
    (tmp_path / "sites").mkdir()
    for site in SITES:
        sizes, labels = rng.integers(1, 4, 120), rng.choice(["ill", "well"], 120)
        equal_rows(tmp_path / "sites" / site, rng, sizes, labels, "")
    assert unedited(tmp_path, split)["personalize"]["accuracy"] < 62


def test_an_ordinary_table_keeps_all_its_rows_apart(tmp_path):
    rng = np.random.default_rng(0)
    (tmp_path / "sites").mkdir()
    for site in SITES:
        frame = pd.DataFrame(
            {"age": rng.integers(30, 60, 300), "ward": rng.choice(list("abc"), 300)}
        )
        write_rows(tmp_path / "sites" / site, rng, frame, frame.age + 9 * (frame.ward == "a") > 48)
    scores = unedited(tmp_path)["personalize"]
    assert scores["kept_together"] == 0 and scores["accuracy"] > 95


def test_equal_rows_with_unrelated_labels_are_different_people(tmp_path):
    rng = np.random.default_rng(0)
    (tmp_path / "sites").mkdir()
    for site in SITES:
        person, frame = visits(rng, rng.integers(1, 4, 100), 0)
        write_rows(tmp_path / "sites" / site, rng, frame, rng.choice(["ill", "well"], len(person)))
    assert unedited(tmp_path)["personalize"]["kept_together"] == 0


def test_one_sites_copies_change_no_other_sites_folds(tmp_path):
    found = []
    for largest in (1, 3):
        rng, root = np.random.default_rng(0), tmp_path / str(largest)
        (root / "sites").mkdir(parents=True)
        for site, size in zip(SITES, (1, 1, largest), strict=True):
            labels = rng.choice(["ill", "well"], 60)
            equal_rows(root / "sites" / site, rng, [size] * 60, labels, "")
        config = fedkin.init(root / "sites", root / "fedkin.toml")
        fedkin.run(config, root / "run", overrides={"personalize.method": "glm"}, progress=False)
        found.append(read_values(root / "run/folds.safetensors")["folds"][:120].tolist())
    assert found[0] == found[1]


def test_one_long_series_is_scored_on_whole_stretches(tmp_path):
    """The target is a slow drift that the windows do not show, but that their neighbours share."""
    rng = np.random.default_rng(0)
    (tmp_path / "sites").mkdir()
    for site in SITES:
        cut = np.lib.stride_tricks.sliding_window_view(rng.normal(size=323).cumsum().round(2), 24)
        drift = np.convolve(rng.normal(size=319), np.ones(20) / 20**0.5, "valid").round(2)
        frame = pd.DataFrame(cut).add_prefix("lag").assign(label=drift)
        frame.to_csv(tmp_path / f"sites/{site}.csv", index=False)
    scores = unedited(tmp_path)["personalize"]
    assert scores["test"] == scores["kept_together"] == 900
    assert scores["rmse"] > 0.9 * scores["site_mean_rmse"]


@pytest.mark.parametrize("shots_of_each", [1, 4])
def test_one_label_or_one_group_a_class_gives_a_model_and_no_score(tmp_path, shots_of_each):
    rng, classes = np.random.default_rng(0), ["dent", "good", "rust"]
    for site in SITES:
        folders(tmp_path / "sites" / site, rng, [shots_of_each] * 3, classes, "part")
    save_encoder(tmp_path / "encoder")
    config = fedkin.init(
        tmp_path / "sites", tmp_path / "job.toml", encoder=tmp_path / "encoder", group="folder"
    )
    result = fedkin.run(config, tmp_path / "run", progress=False)
    scores = result.report["personalize"]
    assert scores["accuracy"] is scores["balanced_accuracy"] is scores["alone"] is None
    assert all(own["accuracy"] is None for own in scores["sites"].values())
    assert "There is no score" in " ".join(result.report["warnings"])
    assert "Accuracy is" not in str(result) + (tmp_path / "run/report.html").read_text()
    assert fedkin.predict(tmp_path / "run", tmp_path / "sites/east", site="east", progress=False)
