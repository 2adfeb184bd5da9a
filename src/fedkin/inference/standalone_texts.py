"""Reading texts for an exported model, and making its inputs of them.

An export holds this file as texts.py, beside windows.py, words.py and tokenizer.json. They need
numpy and tokenizers.

model.onnx answers for one text at a time. It takes "tokens" and "mask", int64 of [windows, length];
"lengths", by which the windows are weighed; and, if it has that input, the hashed "words".
Its outputs for an empty text mean nothing.
"""

import csv
import importlib
import sys
import unicodedata
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np


def read(paths: list[str], column: str, heading: Callable[[str], str]) -> Iterator[tuple[str, str]]:
    """Yields each item with its text: a row of a CSV file, or a .txt file, also in a folder."""
    csv.field_size_limit(1 << 30)
    for given in paths:
        path = Path(given)
        if path.is_dir():
            files = {
                each.relative_to(path).as_posix(): each for each in path.rglob("*.[tT][xX][tT]")
            }
            shown = (name for name in sorted(files) if "/." not in f"/{name}")
            yield from ((name, files[name].read_text(encoding="utf-8-sig")) for name in shown)
        elif path.suffix.lower() == ".txt":
            yield given, path.read_text(encoding="utf-8-sig")
        else:
            cells = _cells(path, column, heading)
            yield from ((str(number), text) for number, text in enumerate(cells, 1))


def _cells(path: Path, column: str, heading: Callable[[str], str]) -> Iterator[str]:
    with path.open(encoding="utf-8-sig") as file:
        reader = csv.reader(file, skipinitialspace=True, strict=True)
        rows = (row for row in reader if "".join(row).strip())
        header = next(rows, [])
        if heading(column) not in (headings := list(map(heading, header))):
            raise ValueError(f"{path} has no column '{column}'")
        for row in rows:
            if len(row) != len(header):
                raise ValueError(f"row {reader.line_num} of {path} has {len(row)} cells")
            if row != header:
                yield row[headings.index(heading(column))]


class Inputs:
    """Makes the inputs of model.onnx. ``about`` is what preprocessing.json holds."""

    def __init__(self, folder: Path, about: dict[str, Any]) -> None:
        from tokenizers import Tokenizer

        saved = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self.tokenizer = saved.compile() if hasattr(saved, "compile") else saved  # from version 1
        self.about = about
        self.windows, self.words = map(importlib.import_module, ("windows", "words"))

    def of(self, item: str, text: str) -> dict[str, Any]:
        about = self.about
        raw = unicodedata.normalize("NFC", text.replace("\0", "").strip()).encode()
        if len(raw) > about["longest"]:
            print(f"Only the first {about['longest']:,} bytes of {item} are read.", file=sys.stderr)
        text = raw[: about["longest"]].decode(errors="ignore").rstrip()
        found = self.windows.windows_of(text, self.tokenizer, about["window"], about["prompt"])
        windows = found or [[about["padding"]]]  # which gets no weight
        tokens, mask = self.windows.padded(windows, max(map(len, windows)), about["padding"])
        lengths = (mask.sum(1) * bool(found)).astype(np.float32)
        inputs = {"tokens": tokens, "mask": mask, "lengths": lengths}
        return inputs | {"words": self.words.hashed_words([text])} if about["words"] else inputs
