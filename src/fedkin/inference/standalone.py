"""Runs the model in this folder. It needs numpy and onnxruntime, and Pillow for images.

    python predict.py IMAGE...        8-bit images
    python predict.py IMAGE... --heatmaps DIR
    python predict.py TABLE.csv       UTF-8, with commas between cells and points in numbers
    python predict.py VECTORS.npy     or signals, laid out as in training
    python predict.py TEXT.txt...     or a folder of them, or a table: see texts.py

model.onnx takes "inputs", float32 of shape [examples, *shape], and gives "probabilities", one for
each of the classes in preprocessing.json. For a number it gives "outputs": a mean, a deviation, the
ends of a 90% interval, and what float32 rounded off the mean and those ends. For survival it gives
a risk, and for anomaly a score, where above 1 is an anomaly. The functions below make those inputs.
A large model needs model.onnx.data beside it.

A model of images or texts whose preprocessing.json has "columns" also takes "covariates", which
`row_input` makes. They come from the texts' table, or from a labels.csv in each file's folder or up
to two above it, whose column "file" has the path from there.

Of several labels, each applies once its probability reaches its entry in "thresholds".

With --heatmaps, each image gets DIR/IMAGE.png and DIR/IMAGE.npy. Those come from heatmaps.onnx,
which is the same model with a second output, "heatmaps", that overlays.py enlarges and draws.
"""

import argparse
import contextlib
import csv
import functools
import importlib
import json
import re
import sys
import unicodedata
from collections.abc import Callable, Iterator
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

HERE = Path(__file__).parent
ABOUT = json.loads((HERE / "preprocessing.json").read_text(encoding="utf-8"))


def opened(path: str) -> Any:
    """Upright and opaque."""
    from PIL import Image, ImageOps

    image = ImageOps.exif_transpose(Image.open(path))
    if image.mode.startswith(("I", "F")):
        sys.exit(f"{path} has over 8 bits. Scale it to 8 first, or use fedkin predict.")
    return Image.alpha_composite(Image.new("RGBA", image.size, "black"), image.convert("RGBA"))


def kept_box(size: tuple[int, int]) -> tuple[float, ...]:
    """With a crop, the shorter side goes to the model's size / crop, and the centre is kept."""
    if not ABOUT["crop"]:
        return 0, 0, *size
    _, height, width = ABOUT["shape"]
    short = int(max(height, width) / ABOUT["crop"])
    scaled = np.array([short * side // min(size) for side in size])
    corner = np.round((scaled - (width, height)) / 2)
    edges = np.array([corner, np.add(corner, (width, height))]) * size / scaled
    return tuple(edges.clip(0, size).ravel())


def image_input(path: str) -> Any:
    """Scaled to the model's size, and from 0 to 1."""
    from PIL import Image

    image, (channels, height, width) = opened(path), ABOUT["shape"]
    box = kept_box(image.size)
    method = Image.Resampling[ABOUT["interpolation"].upper()]
    pixels = np.asarray(image.convert("RGB").resize((width, height), method, box), np.float32)
    if ABOUT["grey"]:
        pixels = (pixels @ np.array([[0.299], [0.587], [0.114]], np.float32)).round()
        pixels = pixels.repeat(channels, axis=2)
    return pixels.transpose(2, 0, 1) / 255


def row_input(row: dict[str, str]) -> list[float]:
    """Scales each number, with any mark for "empty", and gives each category a feature."""
    cells = {_heading(name): cell for name, cell in row.items()}
    features: list[float] = []
    for column in ABOUT["columns"]:
        cell = cells.get(_heading(column["name"]), None if column["at_every_site"] else "")
        if cell is None:
            raise ValueError(f"there is no cell for the column '{column['name']}'")
        cell = _filled(cell, column)
        if "categories" in column:
            name = cell and _category(cell)
            if name and name not in column["categories"]:
                print(f"'{cell}' in '{column['name']}' is new or rare.", file=sys.stderr)
                name = "(Rare)"
            features += [name == category for category in column["categories"]]
            continue
        value = _value(cell, column)
        scaled = 0 if value is None else (value - column["mean"]) / column["deviation"]
        features.append(np.clip(scaled, -column["clip"], column["clip"]))
        if column["marks_empty"]:
            features.append(value is None)
    return features


def table_inputs(path: str | Path, read: Callable[[dict[str, str]], Any] = row_input) -> list[Any]:
    inputs, header = [], list[str]()
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        reader = csv.reader(file, skipinitialspace=True, strict=True)
        try:
            for row in (row for row in reader if "".join(row).strip()):
                if header and len(row) != len(header):
                    raise ValueError(f"it has {len(row)} cells, and the header has {len(header)}")
                if header and row != header:
                    inputs.append(read(dict(zip(header, row, strict=True))))
                header = header or row
        except (ValueError, csv.Error) as error:
            sys.exit(f"{path}, row {reader.line_num}: {error}. Correct it, or use fedkin predict.")
    return inputs


def covariates(files: list[Path]) -> list[dict[str, Any]]:
    """Returns the further inputs for each image or text file. Most models take none."""
    if "columns" not in ABOUT:
        return [{} for _ in files]
    inputs = []
    for file in (file.parent.resolve() / file.name for file in files):
        tables = (folder / "labels.csv" for folder in list(file.parents)[:3])
        if (table := next(filter(Path.exists, tables), None)) is None:
            sys.exit(f"The model needs a labels.csv beside {file}, with the columns that it reads.")
        if len(rows := _by_file(table).get(file, [])) != 1:
            sys.exit(f"{table} needs one row whose 'file' is {file.relative_to(table.parent)}.")
        inputs.append({"covariates": np.array(rows, np.float32)})
    return inputs


@functools.cache
def _by_file(table: Path) -> dict[Path, list[list[float]]]:
    def named(row: dict[str, str]) -> tuple[str, list[float]]:
        return next((row[name] for name in row if _heading(name) == "file"), ""), row_input(row)

    rows: dict[Path, list[list[float]]] = {}
    for file, features in table_inputs(table, named):
        rows.setdefault(table.parent / file, []).append(features)
    return rows


def vector_inputs(path: str) -> Any:
    """Shifts and clips the features that held large offsets or wild values in training."""
    inputs = np.load(path, allow_pickle=False).astype(np.float64)
    for each in ABOUT["ranges"]:
        shifted = inputs[:, each["feature"]] - each["offset"]
        inputs[:, each["feature"]] = shifted.clip(
            each.get("low", -np.inf), each.get("high", np.inf)
        )
    return inputs


def signal_inputs(path: str) -> Any:
    """As [windows, channels, time]."""
    windows = np.load(path, allow_pickle=False)
    if windows.ndim == 3 and ABOUT["channels_last"]:
        windows = windows.transpose(0, 2, 1)
    windows = windows[:, None] if windows.ndim == 2 else windows
    if list(windows.shape[1:]) != ABOUT["shape"] or not np.isfinite(windows).all():
        sys.exit(f"{path} must hold windows of {ABOUT['shape']} channels and steps, without gaps.")
    return windows


def probabilities(inputs: Any, **more: Any) -> Any:
    session = onnxruntime.InferenceSession(HERE / "model.onnx")
    return session.run(None, {"inputs": np.asarray(inputs, np.float32)} | more)[0]


def with_heatmaps(paths: list[str], folder: Path) -> Iterator[Any]:
    """Writes each image's heat map, and yields its probabilities."""
    sys.path.insert(0, str(HERE))
    overlays = importlib.import_module("overlays")
    writer, scale = overlays.Folder(folder), overlays.Scale(**ABOUT["heatmaps"])
    session = onnxruntime.InferenceSession(HERE / "heatmaps.onnx")
    for path, more in zip(paths, covariates(list(map(Path, paths))), strict=True):
        [outputs], [grid] = session.run(None, {"inputs": image_input(path)[None]} | more)
        image = opened(path)
        box = overlays.in_pixels(kept_box(image.size))
        values = overlays.enlarged(grid, image.size, box, scale)
        writer.write(path, values, overlays.overlay(image, values, box, scale))
        yield outputs


def of_texts(paths: list[str]) -> dict[str, Any]:
    """Returns each item's probabilities, or None for an empty text."""
    sys.path.insert(0, str(HERE))
    texts = importlib.import_module("texts")
    inputs, session = texts.Inputs(HERE, ABOUT), onnxruntime.InferenceSession(HERE / "model.onnx")
    try:
        found = list(texts.read(paths, ABOUT["column"], _heading))
        if not 0 < len(found) == len(dict(found)):
            raise ValueError("Give one table or one folder of texts, or .txt files")
    except (ValueError, OSError, csv.Error) as error:
        sys.exit(f"{error}. Correct that, or use fedkin predict.")
    if "columns" in ABOUT and Path(paths[0]).is_file() and paths[0].lower()[-4:] != ".txt":
        more = [{"covariates": np.array([row], np.float32)} for row in table_inputs(paths[0])]
    else:
        folder = Path(paths[0]) if Path(paths[0]).is_dir() else Path()
        more = covariates([folder / item for item, _ in found])
    if "columns" in ABOUT and len(paths) > 1 and [item for item, _ in found] != paths:
        sys.exit("Give one table or one folder of texts, or .txt files.")
    outputs = {}
    for (item, text), own in zip(found, more, strict=True):
        given = inputs.of(item, text) | own
        outputs[item] = session.run(None, given)[0][0] if given["lengths"].any() else None
    return outputs


def _key(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).replace("\u200b", "").split()).casefold()


def _heading(text: str) -> str:
    return _key(re.sub(r"_|(?<=\w)-(?=\w)", " ", text))


def _filled(cell: str, column: dict[str, Any]) -> str:
    """Returns a cell after any recoding, or "" if it stands for nothing."""
    name = _category(cell)
    if name in column["recode"]:
        return _key(column["recode"][name])
    is_empty = name in ABOUT["empty"] and name not in column.get("categories", ())
    return "" if is_empty else _key(cell)


def _category(cell: str) -> str:
    """Gives one name to one value, however it is spelt. Floats would round long codes."""
    number = _number(_key(cell))
    if number is not None and ABOUT["decoder"]:
        return f"{number:.15g}"
    if number is None or abs(number) >= 1e15:
        return _key(cell)
    return f"{number + 0.0:.15g}"


def _number(cell: str) -> float | None:
    if not ABOUT["decoder"] and cell in ("false", "true"):
        return float(cell == "true")
    signs = "".join(sign for sign in cell[:2] + cell[-1:] if unicodedata.category(sign) == "Sc")
    bare = re.sub(rf"^([+-]?)[${signs}] ?| ?[%${signs}]$", r"\1", cell.replace("\u2212", "-"))
    if not re.fullmatch(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)(e[+-]?[0-9]{1,2})?", bare):
        return None
    return float(bare) / (100 if cell.endswith("%") else 1)


def _value(cell: str, column: dict[str, Any]) -> float | None:
    """Reads a cell in a column of numbers. None is for an empty one."""
    limit = re.fullmatch(r"[<>≤≥]=? ?(.*)", cell) if ABOUT["censored"] else None
    if cell in ("", "none") or (limit and ABOUT["censored"] == "empty"):
        return None
    if column["is_date"]:
        return _days(cell.upper())
    number = _number(limit[1] if limit else cell)
    is_doubtful = ABOUT["decimal"] == "," and re.search(r"\d\.\d{3}\b", cell)
    if number is None or is_doubtful:
        raise ValueError(f"'{cell}' in column '{column['name']}' is not a plain number")
    return number


def _days(cell: str) -> float:
    """Counts the days since 1970."""
    moment = None
    if ABOUT["date_format"]:
        with contextlib.suppress(ValueError):
            moment = datetime.strptime(cell, ABOUT["date_format"])
    moment = moment or datetime.fromisoformat(cell)
    return moment.replace(tzinfo=moment.tzinfo or timezone.utc).timestamp() / 86_400  # noqa: UP017


def _as_text(cell: str) -> str:
    """Quotes a cell that a spreadsheet would run as a formula."""
    return f"'{cell}" if re.match(r"\s*[=+\-@]", cell) and not cell[1:].isdecimal() else cell


def _answer(outputs: Any) -> dict[str, Any]:
    if ABOUT["task"] == "anomaly":
        return {"label": _as_text(ABOUT["classes"][int(outputs[0] > 1)]), "score": outputs[0]}
    if ABOUT["thresholds"]:
        applies = outputs >= np.array(ABOUT["thresholds"], outputs.dtype)
        label = "|".join(np.array(ABOUT["classes"])[applies])
        return {
            "label": _as_text(label),
            "confidence": np.where(applies, outputs, 1 - outputs).prod(),
        }
    if ABOUT["answers"]:
        return {name: outputs.astype(float) @ weights for name, weights in ABOUT["answers"].items()}
    # A class that is rare at the site is the answer before it is the most probable.
    answer = (outputs / np.exp(ABOUT["offsets"])).argmax()
    return {"label": _as_text(ABOUT["classes"][answer]), "confidence": outputs[answer]}


def _outputs(paths: list[str], heatmaps: Path | None) -> Any:
    if ABOUT["kind"] != "images":
        if heatmaps:
            sys.exit("Heat maps need a model of images. Leave --heatmaps out.")
        readers = {"table": table_inputs, "signals": signal_inputs}
        read = readers.get(ABOUT["kind"], vector_inputs)
        return probabilities(read(paths[0]))
    if not heatmaps:
        each = covariates(list(map(Path, paths)))
        more = {name: np.concatenate([own[name] for own in each]) for name in each[0]}
        return probabilities(list(map(image_input, paths)), **more)
    try:
        return list(with_heatmaps(paths, heatmaps))
    except (ValueError, OSError) as error:
        sys.exit(str(error))


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("paths", nargs="+")
    parser.add_argument("--heatmaps", type=Path, metavar="DIR")
    given = parser.parse_intermixed_args(arguments)
    if ABOUT["kind"] == "text" and not given.heatmaps:
        items, outputs = zip(*of_texts(given.paths).items(), strict=True)
    else:
        outputs = _outputs(given.paths, given.heatmaps)
        numbers = tuple(map(str, range(1, len(outputs) + 1)))
        items = given.paths if ABOUT["kind"] == "images" else numbers
    answers = [{} if own is None else _answer(own) for own in outputs]
    if not any(answers):
        sys.exit("Every text is empty.")
    writer = csv.DictWriter(sys.stdout, ["item", *max(answers, key=len)], lineterminator="\n")
    writer.writeheader()
    for item, answer in zip(items, answers, strict=True):
        writer.writerow({"item": _as_text(item)} | answer)


if __name__ == "__main__":
    main(sys.argv[1:]) if sys.argv[1:] else sys.exit(__doc__)
