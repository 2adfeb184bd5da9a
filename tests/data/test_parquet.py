import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import fedkin
from fedkin.data.readers import built_in
from fedkin.data.readers.images.parquet import is_image_parquet, read_parquet
from fedkin.data.readers.options import ReadOptions
from files import encoded, options_of

PIXELS = np.random.default_rng(0).integers(256, size=(3, 6, 6, 3), dtype=np.uint8)


def write(path, images, names=None, **columns):
    cells = [{"bytes": x if isinstance(x, bytes) else encoded(x), "path": None} for x in images]
    table = pa.table({"image": cells} | columns)
    if names:
        features = {column: {"names": names, "_type": "ClassLabel"} for column in columns}
        table = table.replace_schema_metadata(
            {"huggingface": json.dumps({"info": {"features": features}})}
        )
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, path)
    return path


@pytest.mark.parametrize(
    "files",
    [
        ("train.parquet", "train_more.PARQUET", "Test.parquet"),
        (
            "data/train-00000-of-00002.parquet",
            "data/train-00001-of-00002.parquet",
            "data/test-0.parquet",
        ),
        ("train/0.parquet", "train/1.parquet", "test/0.parquet"),
    ],
)
def test_a_folder_of_shards_is_found_by_name_in_fedkin_data(tmp_path, monkeypatch, files):
    for file, image, label in zip(files, PIXELS, [1, -1, 0], strict=True):
        write(tmp_path / "pets" / file, [image], names=["dog", "cat"], species=[label])
    (tmp_path / "pets/._train.parquet").write_bytes(b"left by macOS")
    monkeypatch.setenv("FEDKIN_DATA", str(tmp_path))
    data = fedkin.load("pets")
    assert np.array_equal(data.inputs.permute(0, 2, 3, 1), PIXELS)
    assert (data.labels.tolist(), data.classes, data.test_size) == ([1, -1, 0], ("dog", "cat"), 1)


def test_labels_may_be_text_or_absent(tmp_path):
    named = fedkin.load(write(tmp_path / "a.parquet", PIXELS, Label=["b", None, "a"]))
    assert (named.labels.tolist(), named.classes) == ([1, -1, 0], ("a", "b"))
    assert fedkin.load(write(tmp_path / "b.parquet", PIXELS)).labels.tolist() == [-1] * 3


def test_a_grey_picture_reads_the_same_however_it_was_saved(tmp_path):
    ramp = np.linspace(0, 255, 36).astype(np.uint8).reshape(6, 6)
    grey, turned = Image.fromarray(ramp), Image.Exif()
    turned[0x0112] = 6
    forms = [
        *(grey.convert(mode) for mode in ("L", "RGB", "RGBA", "LA", "P")),
        encoded(grey.convert("CMYK"), "TIFF"),
        encoded(np.rot90(ramp), exif=turned),
        np.round(ramp * (4095 / 255)).astype(np.uint16),
    ]
    data = fedkin.load(write(tmp_path / "a.parquet", forms))
    assert np.array_equal(data.inputs, np.broadcast_to(ramp, (len(forms), 1, 6, 6)))


def test_mixed_sizes_need_a_size(tmp_path):
    path = write(tmp_path / "a.parquet", [PIXELS[0], np.full((9, 12), 200, np.uint8)])
    with pytest.raises(fedkin.InputError, match=r"differ in size.*data\.size"):
        fedkin.load(path)
    data = fedkin.load(path, size=4)
    assert data.inputs.shape == (2, 3, 4, 4) and (data.inputs[1] == 200).all()


@pytest.mark.parametrize(
    ("second", "columns", "message"),
    [
        (b"text", {}, "row 2: it is not JPEG"),
        (encoded(PIXELS[1])[:60], {}, "row 2: .*truncated"),
        (PIXELS[1], {"label": [0, 7], "names": ["a", "b"]}, "label 7 is not one of the 2 classes"),
        (PIXELS[1], {"x": [0, 0], "y": [0, 0], "names": ["a"]}, "could be the label"),
    ],
)
def test_a_fault_is_named_with_its_file(tmp_path, second, columns, message):
    with pytest.raises(fedkin.InputError, match=rf"a\.parquet.*{message}"):
        fedkin.load(write(tmp_path / "a.parquet", [PIXELS[0], second], **columns))


def test_train_and_test_must_agree_on_their_classes(tmp_path):
    write(tmp_path / "train.parquet", PIXELS[:1], names=["a", "b"], label=[0])
    write(tmp_path / "test.parquet", PIXELS[:1], names=["b", "a"], label=[0])
    with pytest.raises(fedkin.InputError, match="class names differ"):
        fedkin.load(tmp_path)


def test_the_real_cifar10_copies_load():
    copies = [root / "cifar10-jpeg/test.parquet" for root in built_in.data_roots()]
    if not (found := [path for path in copies if path.exists()]):
        pytest.skip("cifar10-jpeg is not in FEDKIN_DATA")
    data = fedkin.load(found[0])
    assert (data.inputs.shape, data.classes[3]) == ((10_000, 3, 32, 32), "cat")
    assert data.labels.bincount().tolist() == [1000] * 10


def test_settings_name_the_columns_and_the_rest_are_listed(tmp_path):
    path = write(
        tmp_path / "a.parquet",
        PIXELS,
        species=[0, -1, 1],
        label=[5, 5, 5],
        Patient=["p", "q", "p"],
        sha=[b"\x08\x00abc"] * 3,
        mask=[encoded(PIXELS[0])] * 3,
    )
    with pytest.raises(fedkin.InputError, match=r"one column of images.*data\.ignore"):
        fedkin.load(path)
    settings = ReadOptions(label="species", group="patient", ignore="mask")
    data, account = read_parquet(path, settings)
    assert (data.labels.tolist(), data.groups.tolist()) == ([0, -1, 1], [0, 1, 0])
    assert [(each.action, each.unit, each.count) for each in account] == [
        ("left out", "column", 3),
        ("changed", "cell", 1),
    ]
    with pytest.raises(fedkin.InputError, match=r"data\.group is 'ward'"):
        fedkin.load(path, group="ward", ignore="mask")


def test_a_run_of_format_1_keeps_the_label_that_it_was_trained_with(tmp_path):
    path = write(tmp_path / "a.parquet", PIXELS, species=[0, 0, 1], label=[1, 0, 0])
    data, _ = read_parquet(path, options_of(1, label="species"))
    assert data.labels.tolist() == [1, 0, 0]


def test_bytes_are_not_taken_for_images_unless_they_are(tmp_path):
    pq.write_table(pa.table({"id": [b"BM12", b"\x08\x00"], "age": [3, 4]}), tmp_path / "a.parquet")
    assert not is_image_parquet(tmp_path / "a.parquet")
    path = write(tmp_path / "b.parquet", PIXELS, age=[1, 2, 3])
    assert is_image_parquet(path) and not is_image_parquet(path, ignore=["Image"])


def test_a_shard_that_is_not_read_is_listed(tmp_path):
    for name in ("train", "validation"):
        write(tmp_path / f"{name}.parquet", PIXELS, names=["a", "b"], label=[0, 1, -1])
    data, [finding] = read_parquet(tmp_path, ReadOptions())
    assert len(data) == 3 and (finding.action, finding.place) == (
        "left out",
        "'validation.parquet'",
    )


def test_no_other_column_stands_in_for_the_named_label(tmp_path):
    path = write(tmp_path / "a.parquet", PIXELS, species=[0, 0, 1], label=[1, 0, 0])
    misspelt = ReadOptions(label="specis")
    with pytest.raises(fedkin.InputError, match=r"data\.label is 'specis'.*'species'"):
        read_parquet(path, misspelt)
    bare = write(tmp_path / "b.parquet", PIXELS)
    for data, _ in (read_parquet(path, misspelt.for_new_examples()), read_parquet(bare, misspelt)):
        assert data.labels.tolist() == [-1] * 3
