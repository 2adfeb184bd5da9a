import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import fedkin
from fedkin.core import Key
from fedkin.data.splits.holdout import HoldOut, linked
from files import picture


@given(
    st.lists(st.tuples(st.integers(-1, 2), st.integers(0, 25), st.integers(0, 200)), max_size=80),
    st.sampled_from([0.1, 0.25, 0.9]),
)
def test_no_unit_is_split_and_every_class_keeps_a_training_label(examples, share):
    labels, groups, pictures = np.array(examples, dtype=np.int64).reshape(-1, 3).T
    rows, units = np.arange(len(labels)), linked(groups, pictures)
    site = HoldOut(test=share, validation=0.2).divide("a", rows, labels, units, Key())
    parts = site.train, site.validation, site.test
    for numbering in (rows, groups, pictures):
        own = [set(numbering[part]) for part in parts]
        assert sum(map(len, own)) == len(set().union(*own))
    used = np.concatenate([site.labeled, site.validation, site.test])
    assert sorted(used) == rows[labels >= 0].tolist()
    if units is not None:
        assert set(labels[site.labeled]) == set(labels[labels >= 0])


@given(st.integers(0, 99))
def test_a_grouped_split_is_stratified(seed):
    groups = np.arange(80).repeat(np.random.default_rng(seed).integers(1, 5, 80))
    labels = (groups >= 64).astype(np.int64)
    test = HoldOut(folds=0).divide("a", np.arange(len(groups)), labels, groups, Key(seed)).test
    assert np.bincount(labels[test]) == pytest.approx(0.25 * np.bincount(labels), abs=2)


class Pictures(torch.utils.data.Dataset):
    def __init__(self, form, classes):
        self.form, self.classes = form, classes

    def __len__(self):
        return 12

    def __getitem__(self, number):
        return self.form(picture(number, 100 * (number % 2), channels=(3,)), number % 2)


@pytest.mark.parametrize(
    "form",
    [
        lambda x, y: (Image.fromarray(x), y),
        lambda x, y: (torch.from_numpy(x).permute(2, 0, 1) / 64 - 2, torch.tensor(y)),
        lambda x, y: {"image": x, "label": np.int64(y)},
    ],
    ids=["pillow", "normalised", "dict"],
)
def test_torch_data_sets_are_sites_whose_classes_match_by_name(form):
    sites = fedkin.load_sites(
        {"a": Pictures(form, ["b", "c"]), "b": Pictures(form, ["a", "b"])}, folds=0
    )
    assert (sites.classes, sites.shape) == (("a", "b", "c"), (3, 12, 10))
    assert sites.labels.tolist() == [1, 2] * 6 + [0, 1] * 6
    result = fedkin.train(fedkin.FedSC(local_steps=1), sites, model="mlp", rounds=1, progress=False)
    assert result.report["pretrain"]["knn"] is not None
    assert len(fedkin.split(Pictures(form, None), sites=3)) == 3


@pytest.mark.parametrize(
    "names",
    [
        ("x_train", "y_train", "x_test", "y_test"),
        ("train_images", "train_labels", "test_images", "test_labels"),
    ],
)
def test_npz_files_load_and_never_unpickle(tmp_path, names):
    images, labels = picture(0, size=(6, 5, 5)), np.arange(6)[:, None] % 2
    np.savez(
        tmp_path / "a.npz",
        **dict(zip(names, (images[:4], labels[:4], images[4:], labels[4:]), strict=True)),
    )
    data = fedkin.load(tmp_path / "a.npz")
    assert np.array_equal(data.inputs[:, 0], images)
    assert (data.labels.tolist(), data.test_size) == ([0, 1] * 3, 2)
    np.savez(tmp_path / "b.npz", x=np.array([{}, {}]))
    with pytest.raises(fedkin.InputError, match="not safe to load"):
        fedkin.load(tmp_path / "b.npz")
