"""The data behind the stored fixtures, written again for each test.

Stored runs know their data by its digest, so nothing here may change. The bytes come from
SHAKE-128 and the images are BMP, so that no random generator or compressor has a say in them.
"""

import hashlib
import io
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

SHADES = {"dark": 10, "light": 150, "unlabeled": 80}
# The user's own module. Its first weights are exact in binary, and so the same on every CPU.
FROZEN_MODULE = """\
import torch
from torch import nn


def encoder():
    module = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 5), nn.Tanh())
    with torch.no_grad():
        for values in module.parameters():
            values.copy_((torch.arange(values.numel()) * 5 % 13 - 6).view_as(values) / 16)
    module[0].requires_grad_(False)
    return module
"""


def noise(name, *shape):
    """Integers from 0 to 255."""
    raw = hashlib.shake_128(name.encode()).digest(int(np.prod(shape)))
    return np.frombuffer(raw, np.uint8).reshape(shape).astype(int)


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)


def table(name, rows=36, labeled=28):
    """Numbers with gaps, a category, a patient for every two rows, and a label."""
    lines = ["patient,age,marker,ward,outcome"]
    for row, (age, marker, ward, flip) in enumerate(noise(name, rows, 4)):
        is_ill = (marker + age // 2 > 190) != (flip < 20)
        cells = [
            f"{name}-{row // 2}",
            str(30 + age // 5),
            "" if row % 9 == 4 else f"{marker / 40:.2f}",
            ("east", "west", "day unit")[ward % 3],
            ("well", "ill")[int(is_ill)] if row < labeled else "",
        ]
        lines.append(",".join(cells))
    return ("\n".join(lines) + "\n").encode()


def bitmap(pixels):
    content = io.BytesIO()
    Image.fromarray(pixels.astype(np.uint8)).save(content, "BMP")
    return content.getvalue()


def image(name, shade):
    return bitmap(shade + noise(name, 12, 10, 3) // 3)


def framed_image(name, shade):
    """Its border has the other class's shade, so a model that saw only centres needs the crop."""
    pixels = 160 - shade + noise(name, 16, 16, 3) // 3
    pixels[3:13, 3:13] += 2 * shade - 160
    return bitmap(pixels)


def tables(root):
    for site in ("graz", "lyon", "oslo"):
        write(root / f"sites/{site}.csv", table(site))
    write(root / "late.csv", table("late"))
    write(root / "new.csv", table("new", rows=6, labeled=0))
    return root / "new.csv"


def images(root, sites=("north", "south")):
    for site in sites:
        for label, shade in SHADES.items():
            for number in range(7):
                name = f"sites/{site}/{label}/{number}.bmp"
                write(root / name, image(name, shade))
    for number, shade in enumerate((10, 150, 50, 120)):
        write(root / f"new/{number}.bmp", image(f"new {number}", shade))
    return root / "new"


def parquet(root):
    labels = ["dark", "light"] * 20
    cells = [
        {"bytes": framed_image(str(row), SHADES[label]), "path": None}
        for row, label in enumerate(labels)
    ]
    pq.write_table(pa.table({"image": cells, "label": labels}), root / "train.parquet")
    for row in range(4):
        write(root / f"new/{row}.bmp", cells[row]["bytes"])
    return root / "new"


def vectors(root):
    (root / "sites").mkdir()
    for site in ("north", "south"):
        values = (noise(site, 32, 4) / 64).astype(np.float32)
        labels = (values[:, 0] > values[:, 1]).astype(int)
        np.savez(root / f"sites/{site}.npz", inputs=values, labels=labels)
    np.savez(root / "new.npz", inputs=(noise("new", 6, 4) / 64).astype(np.float32))
    write(root / "frozen_layer.py", FROZEN_MODULE.encode())
    return root / "new.npz"


def three_sites(root):
    return images(root, ("east", "north", "south"))


def with_identities(writer, root):
    """Also gives each site the key by which its peers know it, so that none has to be stored."""
    from cryptography.hazmat.primitives import serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    new = writer(root)
    for site in (root / "sites").iterdir():
        secret = int.from_bytes(hashlib.shake_128(site.stem.encode()).digest(40))
        pem = ec.derive_private_key(secret, ec.SECP384R1()).private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.PKCS8,
            serialization.NoEncryption(),
        )
        write(root / site.stem / "site.key", pem)
        (root / site.stem / "site.key").chmod(0o600)
    return new


WRITERS = {each.__name__: each for each in (tables, images, three_sites, parquet, vectors)} | {
    "keyed_tables": partial(with_identities, tables),
    "keyed_images": partial(with_identities, three_sites),
}
