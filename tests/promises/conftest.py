import json
import shutil
import sys
from pathlib import Path

import pytest

from promises.inputs import WRITERS

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture
def restore(command, tmp_path):
    """Puts a fixture and its data in the working folder, and returns what the release gave."""

    def restore(name, format=1):
        shutil.copytree(FIXTURES / f"format-{format}" / name, tmp_path, dirs_exist_ok=True)
        for path in (*tmp_path.rglob("*.toml"), *tmp_path.rglob("*.json")):
            path.write_bytes(path.read_bytes().replace(b"<here>", tmp_path.as_posix().encode()))
        expected = json.loads(Path("expected.json").read_text())
        if expected["inputs"]:
            expected["new"] = WRITERS[expected["inputs"]](tmp_path)
        return expected

    yield restore
    sys.modules.pop("frozen_layer", None)
