"""pyproject.toml declares exactly the packages that the source imports."""

import ast
import re
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = [listed for name, listed in PROJECT["optional-dependencies"].items() if name != "dev"]
REQUIREMENTS = [each for listed in (PROJECT["dependencies"], *EXTRAS) for each in listed]
# An export's predict.py is copied out, and runs without fedkin.
NOT_RUN_HERE = {"standalone.py"}
# PyTorch imports these on fedkin's behalf.
INDIRECT = {"onnx", "tensorboard"}


def normalised(name):
    return re.sub(r"[-_.]+", "-", name).lower()


def imported_distributions():
    modules = set()
    for path in (ROOT / "src").rglob("*.py"):
        for node in () if path.name in NOT_RUN_HERE else ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                modules |= {alias.name.split(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                modules.add(node.module.split(".")[0])
    providers = packages_distributions()
    third_party = modules - sys.stdlib_module_names - {"fedkin"}
    return {normalised(providers.get(module, [module])[0]) for module in third_party}


def test_what_is_imported_is_declared_and_nothing_else():
    declared = {normalised(re.match(r"[\w.-]+", each)[0]) for each in REQUIREMENTS}
    assert imported_distributions() | INDIRECT == declared


def test_every_dependency_has_a_lower_bound_for_ci_to_try():
    assert [each for each in REQUIREMENTS if not re.fullmatch(r".+?[>=]=[\d.]+(,<.+)?", each)] == []


def test_every_public_name_can_be_imported_without_an_extra():
    absent = ("cryptography", "nvflare", "onnx", "pydicom", "starlette", "uvicorn")
    program = f"import sys; sys.modules.update(dict.fromkeys({absent})); from fedkin import *"
    subprocess.run([sys.executable, "-c", program], check=True)
