"""Text tables: their encoding, their separator, and their rows."""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from fedkin.core.text import decode, encoding_of
from fedkin.data.findings import Finding
from fedkin.data.names import column_key
from fedkin.data.readers.options import ReadOptions
from fedkin.data.readers.tables.grid import CELLS_AT_ONCE, MOST_CHARACTERS, Grid, Row, require_size

SEPARATORS = ",;\t|"
SAMPLE_CHARACTERS = 1 << 14


@dataclass(frozen=True)
class Delimited:
    """A CSV or TSV file's text, with every line end made a line feed."""

    text: str
    separator: str
    findings: list[Finding]

    @classmethod
    def read(cls, path: Path, settings: ReadOptions) -> Self:
        raw = path.read_bytes()
        own = settings.decoder.encoding
        encoding = own(raw, settings.encoding) if own else settings.encoding or encoding_of(raw)
        try:
            text = decode(raw, encoding).lstrip("\ufeff").rstrip("\x1a")
        except UnicodeDecodeError as error:
            line = raw.count(b"\n", 0, error.start) + 1
            raise ValueError(
                f"row {line} is not text in {encoding}. Set data.encoding, or save it as UTF-8"
            ) from None
        if "\0" in text:
            raise ValueError("it is not text. Save it as CSV in UTF-8")
        text = text.replace("\n\ufeff", "\n")  # files that were joined end to end
        if "\r" in text:
            text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
        findings = [] if raw.isascii() else _about_encoding(path, text, raw, encoding, settings)
        if hint := re.match(r'"?sep=(.)"?\W*?\n', text, re.IGNORECASE):  # Excel's
            return cls("\n" + text[hint.end() :], hint[1], findings)
        sample = text[:SAMPLE_CHARACTERS]
        if separator := _beside_heading(sample, settings.text):
            return cls(text, separator, findings)
        if path.suffix.lower() == ".txt" and not any(mark in sample for mark in SEPARATORS):
            return cls(re.sub(r" +$", "", text, flags=re.MULTILINE), " ", findings)  # as R writes
        return cls(text, _separator(sample), findings)

    def rows(self) -> Iterator[Row]:
        csv.field_size_limit(max(csv.field_size_limit(), MOST_CHARACTERS))
        lines = (match[0] for match in re.finditer(r".*\n|.+", self.text))
        reader = csv.reader(lines, delimiter=self.separator, skipinitialspace=True, strict=True)
        line = 1
        try:
            for cells in reader:
                yield line, cells
                line = reader.line_num + 1
        except csv.Error as error:
            raise ValueError(f"row {line}: {_cause(error)}") from None

    def regular_grid(self, first_line: int, width: int) -> Grid | None:
        """Returns the rows from a line on, if each is one line of ``width`` well-quoted cells.

        pyarrow parses them many times faster than `rows` does, which takes every other file.
        """
        start = 0
        for _ in range(first_line - 1):
            start = self.text.index("\n", start) + 1
        body = self.text[start:].encode()
        require_size(body.count(b"\n"), width)
        is_sparse = body.count(b"\n\n") * width > CELLS_AT_ONCE  # pyarrow fills empty lines
        if self.separator not in SEPARATORS or is_sparse or not self._is_well_quoted(body):
            return None
        names = list(map(str, range(width)))
        try:
            table = pyarrow.csv.read_csv(
                pa.BufferReader(body),
                pyarrow.csv.ReadOptions(column_names=names, block_size=1 << 22),
                pyarrow.csv.ParseOptions(delimiter=self.separator, ignore_empty_lines=False),
                pyarrow.csv.ConvertOptions(
                    check_utf8=False, column_types=dict.fromkeys(names, pa.large_string())
                ),
            )
        except pa.ArrowInvalid:
            return None
        return Grid(table.columns, first_line + np.arange(table.num_rows))

    def _is_well_quoted(self, body: bytes) -> bool:
        if b'"' not in body:
            return True
        cell = rf'("([^"\n]|"")*"|[^"\n{self.separator}]*)'
        pattern = rf"\A({cell}[\n{self.separator}])*{cell}\z"
        return pc.match_substring_regex(pa.scalar(body, pa.large_binary()), pattern).as_py()


def _beside_heading(sample: str, heading: str | None) -> str | None:
    """Prose is full of marks, so the header of a table of texts alone says which one separates."""
    first = sample.partition("\n")[0]
    for separator in SEPARATORS if heading else ():
        if column_key(heading or "") in (column_key(c.strip('" ')) for c in first.split(separator)):
            return separator
    return None


def _separator(sample: str) -> str:
    found = [separator for separator in SEPARATORS if separator in sample]
    if len(found) == 1 and found[0] in sample.partition("\n")[0]:
        return found[0]

    import clevercsv  # slow to import, and to run

    dialect = clevercsv.Sniffer().sniff(sample.rpartition("\n")[0] or sample, SEPARATORS)
    return (dialect and dialect.delimiter) or ","  # a table of one column has none


def _about_encoding(
    path: Path, text: str, raw: bytes, encoding: str, settings: ReadOptions
) -> list[Finding]:
    """Announces a guess, and doubts a setting, with a word by which the user can judge it."""
    if encoding.lower().startswith("utf"):
        return []
    if settings.encoding is None:
        reason = f"its encoding is a guess, {encoding}. If that is wrong, set data.encoding"
    elif encoding_of(raw).lower().startswith("utf"):
        reason = f"data.encoding is {encoding}, but it looks like Unicode"
    else:
        return []
    word = re.search(r"\w{0,20}[^\x00-\x7f]\w{0,20}", text[:SAMPLE_CHARACTERS])
    place = f"{path.name}, which reads '{word[0]}'" if word else path.name
    return [Finding("warning", "file", reason, place)]


def _cause(error: csv.Error) -> str:
    if "field limit" in str(error):
        return f"a cell is over the limit of {MOST_CHARACTERS:,} characters, or its quote is open"
    if "end of data" in str(error):
        return "a quote is never closed"
    return "a quote is never closed, or text follows it. Double any quote inside a cell"
