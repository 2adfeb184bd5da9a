"""Masks: reading them, and keeping each with its image."""

import shutil

import numpy as np
import pytest
import tifffile
import torch
from PIL import ExifTags, Image, ImageOps

import fedkin
from fedkin.config import read_config
from fedkin.data.findings import with_places
from fedkin.data.readers.images.mask_files import whole_mask
from fedkin.data.readers.options import ReadOptions
from fedkin.data.readers.paths import read_paths
from fedkin.deploy.protocol import job_config
from fedkin.deploy.site.folder import SiteDirectory
from fedkin.deploy.site.own_files import read_own
from fedkin.errors import InputError, Refusal
from files import save
from marked_parts import part, write_parts

SITES = {"north": {"fine": 4, "spot": 4}, "south": {"fine": 4, "spot": 3}}
IMAGE, MASK = part(0, has_spot=True)
MARKED = MASK > 0


def read_one(folder, **settings):
    """Returns the records of the site "a", and its one image's mask at the image's size."""
    options = ReadOptions(masks=folder / "masks", **settings)
    [records] = read_paths([folder / "a"], folder / "a", options)
    return records, whole_mask(records.masks[0], folder / "a" / records.files[0], options)


def assert_masks_lie_on_the_spots(federation, count):
    assert len(federation.masks) == count
    for row, mask in federation.masks.items():
        # The noise is from 0 to 50, so it moves a pixel by less than a fifth.
        assert (federation.inputs[row, 0] / 255 - mask.shares()).abs().max() < 0.21


def with_palette(indices, colours, **info):
    image = Image.fromarray(indices.astype(np.uint8))
    image.putpalette([value for colour in colours for value in colour])
    image.info |= info
    return image


def layers(*planes):
    return np.stack([np.broadcast_to(plane, MASK.shape) for plane in planes], 2).astype(np.uint8)


FORMS = {
    "1 bit": Image.fromarray(MARKED),
    "0 and 1": MARKED.astype(np.uint8),
    "16 bits": MARKED.astype(np.uint16),
    "16 bits, high byte": MARKED.astype(np.uint16) * 256,
    "faint blue": layers(0, 0, MARKED),
    "opaque RGBA": layers(MASK, 0, 0, 255),
    "white, with the mark as opacity": layers(255, 255, 255, MASK),
    "black paint on a clear layer": layers(0, 0, 0, MASK),
    "grey and opacity": layers(MASK, 255),
    "palette": with_palette(MARKED, [(0, 0, 0), (128, 0, 0)]),
    "palette with white first": with_palette(~MARKED, [(255, 255, 255), (0, 0, 0)]),
    "palette without black": with_palette(MARKED, [(68, 1, 84), (253, 231, 37)]),
    "palette of blacks": with_palette(MARKED, [(0, 0, 0), (0, 0, 0)]),
    "palette with a clear entry": with_palette(~MARKED, [(0, 0, 0), (9, 9, 9)], transparency=1),
}


@pytest.mark.parametrize("form", [*FORMS, "16-bit colour"])
def test_a_pixel_that_is_not_0_is_marked(tmp_path, form):
    save(tmp_path / "a/spot/x.jpg", IMAGE)
    path = save(tmp_path / "masks/spot/x.png", FORMS.get(form, MASK))
    if form not in FORMS:
        import imagecodecs

        path.write_bytes(imagecodecs.png_encode(layers(0, MARKED, 0).astype(np.uint16)))
    assert np.array_equal(read_one(tmp_path)[1], MARKED)


@pytest.mark.parametrize("mode", ["1", "L", "P", "RGB", "RGBA"])
@pytest.mark.parametrize("value", [0, 255])
def test_a_mask_may_be_empty_or_full(tmp_path, mode, value):
    save(tmp_path / "a/spot/x.jpg", IMAGE)
    flat = Image.fromarray(np.full_like(MASK, value))
    save(tmp_path / "masks/spot/x.png", flat.quantize() if mode == "P" else flat.convert(mode))
    assert (read_one(tmp_path)[1] == bool(value)).all()


def save_turned(path, pixels, orientation):
    """Stores the pixels as they are, with a tag, and returns what a viewer shows."""
    image = Image.fromarray(pixels)
    image.getexif()[ExifTags.Base.Orientation] = orientation
    save(path, image, exif=image.getexif())
    return np.asarray(ImageOps.exif_transpose(image))


@pytest.mark.parametrize("orientation", range(2, 9))
@pytest.mark.parametrize("drawn", ["as shown", "as stored", "as stored, with the tag"])
def test_a_mask_is_turned_with_its_image(tmp_path, orientation, drawn):
    save_turned(tmp_path / "a/spot/x.jpg", IMAGE, orientation)
    shown = save_turned(path := tmp_path / "masks/spot/x.png", MASK, orientation)
    if "tag" not in drawn:
        save(path, shown if drawn == "as shown" else MASK)
    records, marked = read_one(tmp_path)
    is_doubtful = orientation < 5 and "tag" not in drawn
    assert is_doubtful == any("as a viewer shows" in each.reason for each in records.findings)
    assert np.array_equal(marked, MARKED if is_doubtful and drawn == "as stored" else shown > 0)


def test_masks_whose_sizes_tell_decide_for_those_whose_sizes_do_not(tmp_path):
    for orientation in (3, 6):
        save_turned(tmp_path / f"sites/a/spot/{orientation}.png", IMAGE, orientation)
        save(tmp_path / f"masks/a/spot/{orientation}.png", MASK)
    federation = fedkin.load_sites(tmp_path / "sites", masks=tmp_path / "masks")
    assert_masks_lie_on_the_spots(federation, 2)
    assert not with_places(federation.load_info.findings)


def test_a_turned_tiff_of_16_bits_has_its_mask_turned(tmp_path):
    (tmp_path / "sites/a/spot").mkdir(parents=True)
    tag = (ExifTags.Base.Orientation, "H", 1, 8)
    tifffile.imwrite(tmp_path / "sites/a/spot/x.tif", IMAGE * np.uint16(257), extratags=[tag])
    save(tmp_path / "masks/a/spot/x.png", MASK)
    federation = fedkin.load_sites(tmp_path / "sites", masks=tmp_path / "masks")
    assert_masks_lie_on_the_spots(federation, 1)


@pytest.mark.parametrize("framing", [{"size": 48}, {"size": 10}, {"size": 20, "crop": 0.8}])
def test_masks_are_framed_like_their_images_in_sites_and_in_one_data_set(tmp_path, framing):
    masks = tmp_path / "masks"
    sites = write_parts(tmp_path / "sites", SITES, masks)
    assert_masks_lie_on_the_spots(fedkin.load_sites(sites, masks=masks, test=0.3, **framing), 7)
    north = fedkin.load(sites / "north", masks=masks, **framing)
    assert_masks_lie_on_the_spots(fedkin.split(north, sites=2), 4)
    assert_masks_lie_on_the_spots(fedkin.split(north.resized(14), sites=2), 4)
    again = fedkin.load_sites({"a": north, "b": north}, size=12, crop=0.9)
    assert_masks_lie_on_the_spots(again, 8)


def test_a_thin_line_keeps_its_area_when_it_is_scaled_down(tmp_path):
    line = np.zeros((320, 320), np.uint8)
    line[101] = 1
    save(tmp_path / "a/spot/x.jpg", part(0, size=line.shape)[0])
    save(tmp_path / "masks/spot/x.png", line)
    [mask] = read_one(tmp_path, size=32)[0].masks
    assert float(mask.shares().mean()) == pytest.approx(line.mean(), rel=0.05)
    assert len(mask.packed) < 100


@pytest.mark.parametrize(
    ("written", "named"),
    [
        ("masks/sites", "masks/sites"),
        ("masks/sites", "masks"),
        ("sites/outlines", "sites/outlines"),
        ("sites/drawn/masks", "sites/drawn/masks"),
    ],
)
def test_the_folder_may_mirror_one_further_up_or_lie_inside(tmp_path, written, named):
    sites = write_parts(tmp_path / "sites", SITES, tmp_path / written)
    save(tmp_path / "masks/test/north/spot/000.png", MASK)
    federation = fedkin.load_sites(sites, masks=tmp_path / named)
    assert (federation.names, federation.classes) == (["north", "south"], ("fine", "spot"))
    assert_masks_lie_on_the_spots(federation, 7)


def test_masks_may_lie_in_each_site_or_beside_their_images(tmp_path):
    sites = write_parts(tmp_path / "sites", SITES, tmp_path / "masks")
    shutil.copytree(tmp_path / "masks/north", sites / "north/masks")
    federation = fedkin.load_sites(sites, masks=True)
    assert federation.classes == ("fine", "spot")
    assert_masks_lie_on_the_spots(federation, 4)
    shutil.rmtree(sites / "north/masks")
    for path in (tmp_path / "masks/south/spot").iterdir():
        shutil.copy(path, sites / "south/spot" / f"{path.stem}_mask.png")
    federation = fedkin.load_sites(sites, masks=sites)
    assert len(federation.rows("train")) == 15
    assert_masks_lie_on_the_spots(federation, 3)


def test_a_folder_of_masks_is_no_site_even_if_no_setting_names_it(tmp_path):
    sites = write_parts(tmp_path, SITES, tmp_path / "masks")
    federation = fedkin.load_sites(sites)
    assert (federation.names, federation.masks) == (["north", "south"], {})


def test_an_image_without_a_label_has_no_mask(tmp_path):
    masks = tmp_path / "masks"
    sites = write_parts(tmp_path / "sites", SITES, masks)
    for root in (sites, masks):
        (root / "south/spot").rename(root / "south/unlabeled")
    federation = fedkin.load_sites(sites, masks=masks, labels_per_site=4)
    assert_masks_lie_on_the_spots(federation, 2)
    assert set(federation.masks) <= set(federation.sites[0].labeled)
    assert "their masks are not used" in with_places(federation.load_info.findings)[0][1]


def test_the_digest_follows_the_pixels_of_masks_and_not_their_place(tmp_path):
    sites = write_parts(tmp_path / "sites", SITES, tmp_path / "masks")
    first = fedkin.load_sites(sites, masks=tmp_path / "masks")
    moved = (tmp_path / "masks").rename(tmp_path / "moved")
    assert fedkin.load_sites(sites, masks=moved).digest() == first.digest()
    save(moved / "south/spot/001.png", MASK[::-1])
    changed = fedkin.load_sites(sites, masks=moved)
    assert torch.equal(changed.inputs, first.inputs) and changed.digest() != first.digest()


@pytest.mark.parametrize(
    ("name", "pixels", "message"),
    [
        ("north/spot/000.png", MASK[:12], "000.png is 12 pixels high and 32 wide, but its image"),
        ("north/spot/000.png", MASK.T, "is 32 pixels high and 24 wide"),
        ("north/spot/009.png", MASK, "009.png has no image.*Remove it"),
        ("north/dent/001.png", MASK, "has no image.*If it belongs to 'fine/001.png'"),
        ("west/spot/000.png", MASK, "has no image.*The sites are 'north', 'south'"),
        ("north/spot/000_mask.png", MASK, "are masks of one image"),
        ("north/fine/000.jpg", MASK, "is no PNG file"),
        ("north/spot/000.png", None, "Cannot read .*000.png as a mask"),
    ],
)
def test_a_mask_that_fits_no_image_is_an_error(tmp_path, name, pixels, message):
    sites = write_parts(tmp_path / "sites", SITES, tmp_path / "masks")
    path = save(tmp_path / "masks" / name, MASK if pixels is None else pixels)
    if pixels is None:
        path.write_bytes(path.read_bytes()[:60])
    with pytest.raises(InputError, match=message):
        fedkin.load_sites(sites, masks=tmp_path / "masks")


def test_two_images_of_one_stem_need_the_whole_name(tmp_path):
    save(tmp_path / "sites/a/spot/x.bmp", IMAGE)
    save(tmp_path / "sites/a/spot/x.jpg", part(1)[0])
    path = save(tmp_path / "masks/a/spot/x.png", MASK)
    with pytest.raises(InputError, match=r"could belong to any.*x\.bmp\.png"):
        fedkin.load_sites(tmp_path / "sites", masks=tmp_path / "masks")
    path.rename(path.with_name("x.bmp.png"))
    federation = fedkin.load_sites(tmp_path / "sites", masks=tmp_path / "masks")
    assert_masks_lie_on_the_spots(federation, 1)


def test_a_real_site_reads_only_the_folder_that_it_names(tmp_path):
    sites = write_parts(tmp_path / "sites", SITES, tmp_path / "drawn")
    job = 'data = { sites = "sites", masks = "drawn" }\npersonalize.method = "fedavg"\n'
    (tmp_path / "job.toml").write_text(job)
    offered = job_config.offer(read_config(tmp_path / "job.toml", {}))
    assert offered["data"]["masks"] is True and str(tmp_path) not in str(offered)
    (tmp_path / "kit/local").mkdir(parents=True)
    home = SiteDirectory.create_for_flare(tmp_path / "kit", sites / "north")

    def count(offer):
        own = SiteDirectory(home).conditions(sites / "north")
        records = read_own("north", job_config.accept(offer, own), own)
        return sum(mask is not None for mask in records.masks or ())

    assert count(offered) == 0
    with pytest.raises(Refusal, match="names a folder at the site"):
        count(offered | {"data": {"masks": str(tmp_path / "drawn")}})
    with (home / "site.toml").open("a") as file:
        file.write('masks = "../../../drawn"\n')
    assert (count(offered), count(offered | {"data": {}})) == (4, 0)
