import json
import os
import shutil
import struct
import zlib

import numpy as np
import openpyxl
import pytest
import torch
from PIL import Image

import fedkin
from fedkin.data.readers.images import cache
from files import (
    FOLDERS_JOB,
    as_text,
    contents,
    encoded,
    picture,
    run_on,
    save,
    write_clinics,
    write_site,
)

LABELS = [["file", "label"], *([f"scans/{n:03}.png", ("cat", "bête")[n % 2]] for n in range(8))]


@pytest.fixture
def sites(tmp_path):
    return write_clinics(tmp_path / "sites")


@pytest.fixture
def listed(tmp_path):
    """A site with a labels file, and two images that it does not list."""
    for number in range(10):
        save(tmp_path / f"sites/east/scans/{number:03}.png", picture(number))
    (tmp_path / "sites/east/labels.csv").write_text(as_text(LABELS), encoding="utf-8")
    return tmp_path / "sites"


def load(sites, **settings):
    return fedkin.load_sites(sites, size=8, **settings)


def test_mixed_modes_and_sizes_get_one_shape(tmp_path):
    colour = Image.fromarray(picture(0, channels=(3,)))
    for number, mode in enumerate(["1", "L", "P", "RGBA", "CMYK"]):
        save(tmp_path / f"a/{number}.tif", colour.resize((5 + number, 30)).convert(mode))
    save(tmp_path / "a/deep.png", picture(1).astype(np.uint16) * 16)
    save(tmp_path / "b/grey.jpg", picture(2))
    sites = load(tmp_path)
    assert sites.shape == (3, 8, 8) and [len(site.train) for site in sites.sites] == [6, 1]
    assert all(40 < image.float().mean() < 215 for image in sites.inputs)


def test_classes_are_matched_by_name_and_spellings_are_one_class(tmp_path):
    write_site(tmp_path / "a", {"a": 0, "b": 60, "Cat": 120}, 1)
    write_site(tmp_path / "b", {"b": 60, "cat": 120, "d": 180}, 2)
    write_site(tmp_path / "c", {"cat ": 120}, 3)
    sites = load(tmp_path)
    assert sites.classes == ("a", "b", "cat", "d")
    assert sites.labels.tolist() == (sites.inputs.float().mean((1, 2, 3)) // 60).tolist()
    assert sites.load_info.notes == ["'cat', 'Cat' are one class."]


def test_litter_is_ignored_and_names_and_formats_do_not_matter(sites, tmp_path):
    clean = run_on(tmp_path, FOLDERS_JOB, None).report["weights_digest"]
    for name in (".DS_Store", "north/Thumbs.db", "north/dark/._0.png", "south/README.md"):
        (sites / name).write_text("litter")
    for folder in (
        "__MACOSX/north",
        "north/__MACOSX",
        "north/.ipynb_checkpoints",
        "north/dark/.cache",
    ):
        save(sites / folder / "0.png", picture(99))
    (sites / "north/dark/0.png").rename(sites / "north/dark/zzz.JPG")
    save(sites / "south/mid/deeper/1.BMP", Image.open(sites / "south/mid/1.png").convert("RGB"))
    (sites / "south/mid/1.png").unlink()
    (sites / "south/mid").rename(sites / "south/MID")
    (sites / "north/unlabeled").rename(sites / "north/Unlabelled")
    (sites / "north/dark/circle").symlink_to(sites / "north")
    report = run_on(tmp_path, FOLDERS_JOB, None).report
    assert (report["weights_digest"], report["data"]["skipped"]) == (clean, 0)


def test_unreadable_files_are_listed_before_round_1_skipped_and_counted(sites, command, tmp_path):
    clean = run_on(tmp_path, FOLDERS_JOB, None).report["weights_digest"]
    (sites / "north/dark/cut.jpg").write_bytes(encoded(picture(0, size=(64, 64)), "JPEG")[:-600])
    (sites / "north/dark/empty.png").touch()
    (sites / "south/mid/text.png").write_text("not an image")
    (sites / "south/mid/gone.png").symlink_to("nowhere")
    for _ in range(2):  # also from the cache
        status, _, err = command("run", "own.toml", "--out", "run", "--set", "report.html=true")
        assert status == 0
        for name, reason in (
            ("cut.jpg", "it is cut off"),
            ("empty.png", "the file is empty"),
            ("text.png", "it is not JPEG"),
        ):
            assert err.index(f"{name}: {reason}") < err.index("round")
    report = json.loads((tmp_path / "run/results.json").read_text())
    assert (report["weights_digest"], report["data"]["skipped"]) == (clean, 4)
    assert "4 files could not be read" in (tmp_path / "run/report.html").read_text("utf-8")


def with_paths(change):
    return [LABELS[0], *([change(file), label] for file, label in LABELS[1:])]


@pytest.mark.parametrize(
    "content",
    [
        as_text(LABELS).encode("utf-8-sig"),
        as_text(LABELS, delimiter=";", lineterminator="\r\n").encode("cp1252"),
        as_text(LABELS, delimiter="\t").encode("utf-16"),
        as_text(LABELS, lineterminator="\r").encode("mac_roman"),
        as_text([["Labels, March"], [], *LABELS[:4], ["", ""], [], *LABELS[4:], []]).encode(),
        ("Labels, March\n" + as_text(LABELS)).encode(),
        as_text([["Label ", " File Name"], *(row[::-1] for row in LABELS[:0:-1])]).encode(),
        as_text([*LABELS, LABELS[1], ["scans/008.png", "NA"], ["scans/009.png"]]).encode(),
        as_text(with_paths(lambda path: path.replace("/", "\\"))).encode(),
        as_text(with_paths(lambda path: f"C:\\data\\east\\{path.upper()}")).encode(),
        as_text(with_paths(lambda path: f"./{path}")).encode(),
        as_text(with_paths(lambda path: path[6:9])).encode(),
        as_text(with_paths(lambda path: int(path[6:9]))).encode(),
    ],
    ids=range(13),
)
def test_a_labels_file_reads_the_same_however_it_was_saved(listed, content):
    clean = contents(load(listed))
    assert clean[0] == ("bête", "cat")
    (listed / "east/labels.csv").write_bytes(content)
    assert contents(load(listed)) == clean


def test_a_labels_file_may_be_a_workbook(listed):
    clean, book = contents(load(listed)), openpyxl.Workbook()
    for row in [["Labels"], *with_paths(lambda path: int(path[6:9]))]:
        book.active.append(row)
    book.save(listed / "east/Labels.XLSX")
    with pytest.raises(fedkin.InputError, match="both labels files"):
        load(listed)
    (listed / "east/labels.csv").unlink()
    assert contents(load(listed)) == clean


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (
            [*LABELS, [], ["scans/77.png", "cat"]],
            r"labels.csv, row 11: the file 'scans/77.png' is not among",
        ),
        (
            [*LABELS, ["001.png", "cat"]],
            r"row 10: '001.png' has two labels, 'cat' here and 'bête' in row 3",
        ),
        ([["file", "finding"], *LABELS[1:]], "no column 'label': it has 'file', 'finding'"),
        (LABELS[1:], "Add a header row"),
        ([["file", "label", "split"], ["000.png", "cat", "tets"]], "row 2: split 'tets'"),
    ],
)
def test_a_fault_in_a_labels_file_is_named_with_its_row(listed, rows, message):
    (listed / "east/labels.csv").write_text(as_text(rows), encoding="utf-8")
    with pytest.raises(fedkin.InputError, match=message):
        load(listed)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("as_source", [False, True])
def test_no_patient_or_copy_is_on_both_sides_and_no_test_image_pretrains(tmp_path, seed, as_source):
    rows = [["file", "label", "group"]]
    for patient in range(20):
        for number in range(5):
            image = picture([patient, number], size=(8, 8))
            image[0, 0] = patient
            save(tmp_path / f"sites/a/{patient}-{number}.png", image)
            rows.append(
                [f"{patient}-{number}.png", "xy"[patient % 2] * (number < 3), f"P{patient}"]
            )
        for site in "ab":
            save(
                tmp_path / f"sites/{site}/copy-{patient}.bmp",
                image if site == "a" else Image.open(tmp_path / f"sites/a/{patient}-0.png"),
            )
    (tmp_path / "sites/a/labels.csv").write_text(as_text(rows))
    if as_source:
        sites = fedkin.split(
            fedkin.load(tmp_path / "sites/a", size=8), 2, validation=0.2, seed=seed
        )
    else:
        sites = load(tmp_path / "sites", validation=0.2, seed=seed, folds=0)
    train, validation, test = (
        set(sites.inputs[sites.rows(part), 0, 0, 0].tolist())
        for part in ("train", "validation", "test")
    )
    assert len(train) + len(validation) + len(test) == len(train | validation | test) == 20
    assert validation and 4 <= len(test) <= 6
    assert sites.labels[sites.rows("test")].unique().tolist() == [0, 1]


def test_a_stated_test_set_is_kept_and_cannot_change_a_weight(tmp_path):
    def digest(test_seed, test_classes):
        shutil.rmtree(tmp_path / "sites/a/test", ignore_errors=True)
        write_site(tmp_path / "sites/a/train", {"dark": 0, "mid": 100}, 1)
        write_site(tmp_path / "sites/a/test", test_classes, test_seed, each=2)
        report = run_on(tmp_path, FOLDERS_JOB, None).report
        assert report["personalize"]["sites"]["a"].items() >= {"train": 12, "test": 4}.items()
        return report["weights_digest"], report["personalize"]["accuracy"]

    first, second = digest(2, {"dark": 0, "mid": 100}), digest(3, {"other": None, "new": None})
    assert first[0] == second[0] and first[1] > second[1] == 0


def test_the_cache_decodes_only_what_changed(sites, monkeypatch):
    decoded, original = [], cache.decode
    monkeypatch.setattr(cache, "decode", lambda *given: decoded.append(1) or original(*given))
    first = contents(load(sites))
    assert len(decoded) == 30
    assert contents(load(sites)) == first and len(decoded) == 30

    path = save(sites / "north/dark/0.bmp", picture(7, 0))
    (sites / "north/dark/1.png").unlink()
    load(sites)
    status = path.stat()
    save(path, picture(8, 0))  # the same size and, as after cp -p, the same time
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    changed = contents(load(sites))
    assert len(decoded) == 32
    assert changed == contents(load(shutil.copytree(sites, sites.with_name("fresh")))) != first


def test_a_damaged_cache_is_made_again(sites, tmp_path, monkeypatch):
    monkeypatch.setenv("FEDKIN_CACHE", str(tmp_path / "cache"))
    first = contents(load(sites))
    for pattern in ("pixels-*", "index.json"):
        next(tmp_path.glob(f"cache/images/*/{pattern}")).write_bytes(b"{")
        assert contents(load(sites)) == first
    assert len(list(tmp_path.glob("cache/images/*/pixels-*"))) == 1


@pytest.mark.skipif(not os.path.exists("/proc/self/maps"), reason="needs Linux")  # noqa: PTH110
def test_images_stay_on_disk(sites):
    for federation in (load(sites), fedkin.split(fedkin.load(sites / "north"), 2)):
        with open("/proc/self/maps") as maps:  # noqa: PTH123
            ranges = [line.split()[0].split("-") for line in maps if "/pixels-" in line]
        assert any(
            int(low, 16) <= federation.inputs.data_ptr() < int(high, 16) for low, high in ranges
        )


def test_an_image_over_the_limit_is_refused_from_its_header(sites):
    raw = bytearray(encoded(picture(0)))
    for side in (13_000, 60_000):
        raw[16:24] = struct.pack(">II", side, side)
        raw[29:33] = struct.pack(">I", zlib.crc32(raw[12:29]))
        (sites / "north/huge.png").write_bytes(raw)
        with pytest.raises(fedkin.InputError, match=r"huge\.png: it has over 150,000,000 pixels"):
            load(sites)


def test_a_site_without_labels_pretrains_and_the_report_says_why_it_has_no_score(sites, tmp_path):
    before = run_on(tmp_path, FOLDERS_JOB, None).report["weights_digest"]
    write_site(sites / "east", {"scans": None}, 5)
    report = run_on(tmp_path, FOLDERS_JOB, report__html=True).report
    assert report["weights_digest"] != before and report["pretrain"]["left_out"] == {}
    assert report["personalize"]["sites"]["east"]["accuracy"] is None
    assert "No score: it has no labels" in (tmp_path / "run/report.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ("lyon.csv", "need one kind of data"),
        ("North.csv", "name the same site"),
        ("1.png", "belongs to no site"),
    ],
)
def test_a_muddled_folder_of_sites_is_refused(sites, extra, message):
    (sites / extra).write_text("a,b\n1,2\n")
    with pytest.raises(fedkin.InputError, match=message):
        load(sites)


def test_a_source_folder_may_hold_train_and_test(tmp_path):
    write_site(tmp_path / "Train", {"dark": 0, "light": 200}, 1)
    write_site(tmp_path / "test", {"dark": 0, "light": 200}, 2, each=2)
    sites = fedkin.split(fedkin.load(tmp_path), 2, fedkin.Classes(1))
    assert sites.shape == (1, 32, 32) and sites.classes == ("dark", "light")
    assert [(len(site.train), len(site.test)) for site in sites.sites] == [(6, 2)] * 2
    assert torch.equal(sites.labels, (sites.inputs[:, 0, 0, 0] > 100).long())


@pytest.mark.parametrize(
    ("folders", "classes"),
    [
        (["valid", "invalid"], ("invalid", "valid")),
        (["train/train", "train/bus", "test/train"], ("bus", "train")),
        (["photos", "scans"], ("photos", "scans")),
        (["data/cat", "data/dog", "images"], ("cat", "dog")),
        (["train", "test", "unlabeled"], ()),
    ],
)
def test_a_class_may_have_a_name_that_a_container_could_have(tmp_path, folders, classes):
    write_site(tmp_path / "a", dict.fromkeys(folders), 1, each=2)
    assert load(tmp_path).classes == classes
