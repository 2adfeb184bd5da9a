"""metrics.jsonl: one line a round."""

import json
import os
from contextlib import suppress
from pathlib import Path

from fedkin.core.state import Values
from fedkin.store import files


class MetricsLog:
    """The metrics are a run's log of its rounds, which a resumed run rewinds."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def append(self, line: Values, durably: bool) -> None:
        with files.writing(self.path), self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps({"format": files.FORMAT} | line) + "\n")
            if durably:
                file.flush()
                os.fsync(file.fileno())

    def lines(self, stage: str) -> list[Values]:
        """Returns the stage's lines, without any that a crash tore."""
        found = []
        for text in self.path.read_bytes().splitlines() if self.path.exists() else []:
            with suppress(ValueError, KeyError, TypeError):
                if (line := json.loads(text))["stage"] == stage:
                    found.append(line)
        return found

    def rewind(self, stage: str, round: int) -> None:
        """Drops the stage's lines after ``round``, which will be run again, and any torn line."""
        if not self.path.exists():
            return

        def stands(text: bytes) -> bool:
            try:
                line = json.loads(text)
                return text.endswith(b"\n") and (line["stage"] != stage or line["round"] <= round)
            except (ValueError, KeyError, TypeError):
                return False

        lines = self.path.read_bytes().splitlines(keepends=True)
        if len(kept := list(filter(stands, lines))) < len(lines):
            files.replace_file(self.path, b"".join(kept))
