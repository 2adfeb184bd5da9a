import numpy as np
import pytest

import fedkin
from fedkin.data.readers.arrays import read_npz
from files import options_of

X = np.arange(8, dtype=np.float32).reshape(4, 2)
Y = np.array([0, 1, 0, 1])


def read(folder, format=2, **arrays):
    np.savez(folder / "a.npz", **arrays)
    return read_npz(folder / "a.npz", settings=options_of(format))


@pytest.mark.parametrize(
    "arrays",
    [
        {"X": X.astype(">f8"), "Y": Y.astype(">i2")},
        {"x": np.asfortranarray(X), "y": Y[:, None].astype(float)},
        {"features": X.astype(np.uint16), "label": Y.astype(bool)},
        {"x_train": X, "y_train": Y.astype("S1")},
    ],
)
def test_arrays_read_the_same_however_they_were_saved(tmp_path, arrays):
    data, account = read(tmp_path, **arrays)
    assert (data.inputs.tolist(), data.labels.tolist()) == (X.tolist(), Y.tolist())
    assert (data.classes, account) == (("0", "1"), [])


@pytest.mark.parametrize(
    ("arrays", "action", "unread"),
    [
        ({"x": X, "y": Y, "x_val": X, "y_val": Y}, "left out", "'x_val', 'y_val'"),
        ({"x": X, "diagnosis": Y}, "warning", "'diagnosis'"),
        ({"x_train": X, "y": Y}, "warning", "'y'"),
    ],
)
def test_an_array_that_is_not_read_is_named(tmp_path, arrays, action, unread):
    [finding] = read(tmp_path, **arrays)[1]
    assert (finding.action, finding.place) == (action, f"a.npz: {unread}")


@pytest.mark.parametrize("labels", [[1, -1, 1, -1], ["1", "nan", "1", "NA"], [1, np.nan, 1, -1]])
def test_labels_that_stand_for_none_are_counted(tmp_path, labels):
    data, [finding] = read(tmp_path, x=X, y=labels)
    assert (data.labels < 0).tolist() == [False, True, False, True] and finding.count == 2


def test_a_run_of_format_1_keeps_nan_as_a_class(tmp_path):
    assert read(tmp_path, format=1, x=X, y=["a", "nan"] * 2)[0].classes == ("a", "nan")


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": X, "y": Y.astype(object)}, r"'y' holds Python objects.*astype\(str\)"),
        ({"x": X + 1j}, "'x' is complex"),
        ({"arr_0": X}, r"only 'arr_0'.*savez\(path, x="),
    ],
)
def test_other_arrays_are_told_what_to_change(tmp_path, arrays, message):
    with pytest.raises(fedkin.InputError, match=message):
        read(tmp_path, **arrays)


def test_a_folder_of_npy_files_names_them(tmp_path):
    np.save(tmp_path / "x.npy", X)
    with pytest.raises(fedkin.InputError, match=r"no examples.*x\.npy"):
        fedkin.load(tmp_path)
