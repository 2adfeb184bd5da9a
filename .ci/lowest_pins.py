"""Prints fedkin's dependencies, each pinned to the lower bound that pyproject.toml declares.

It covers every extra but `deploy` and `flare`, or the extras that its arguments name: those
need newer versions of some packages than fedkin does. PyTorch is left to constraints.txt.
"""

import re
import sys
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
groups = {"required": project["dependencies"]} | project["optional-dependencies"]
for group in sys.argv[1:] or sorted(groups.keys() - {"dev", "deploy", "flare"}):
    for requirement in groups[group]:
        name, version = re.match(r"(.+?)[>=]=([\d.]+)", requirement).groups()
        print(name if name == "torch" else f"{name}=={version}")
