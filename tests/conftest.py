import gc
import logging
import os
import random
import shutil
import sys
from collections import Counter
from types import SimpleNamespace

import pytest
from hypothesis import settings

# Test workers share the cores, and child processes must compute as this one does.
os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"
os.environ["HF_HUB_OFFLINE"] = "1"

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.register_profile("long", deadline=None, max_examples=20_000, derandomize=False)
settings.load_profile("quick")

# No test cuts the power, so none waits for the disk. Child processes still do.
os.fsync = os.fstat


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    gc.disable()  # importing leaves little garbage, and much to search
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    cases = Counter()
    for item in items:
        if marker := item.get_closest_marker("mostly_slow"):
            if cases[item.function] % marker.kwargs["every"]:
                item.add_marker(pytest.mark.slow)
            cases[item.function] += 1


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol():
    """Keeps the collector off the objects of the libraries that a test has imported."""
    modules = len(sys.modules)
    result = yield
    if len(sys.modules) > modules + 50:
        gc.collect()
        gc.freeze()
    return result


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path_factory, request):
    """No test reads the user's cache, or downloads from a real address."""
    from dataclasses import replace

    from fedkin.data.readers import built_in

    # .ci/run has followed the tutorials already, and lends the features that it computed.
    lent = "tutorial" in request.node.name and os.environ.get("TUTORIAL_CACHE")
    monkeypatch.setenv("FEDKIN_CACHE", lent or str(tmp_path_factory.getbasetemp() / "cache"))
    for name, entry in built_in.CATALOG.items():
        monkeypatch.setitem(built_in.CATALOG, name, replace(entry, address="offline://"))


@pytest.fixture(autouse=True)
def repeatable_noise(monkeypatch, request):
    """Sites' secrets and keys differ from each other, but not between runs of a test."""
    draws = random.Random(request.node.nodeid)
    monkeypatch.setattr(
        "fedkin.privacy.account.secrets", SimpleNamespace(token_bytes=draws.randbytes)
    )
    monkeypatch.setattr("fedkin.privacy.masks.new_key", lambda: draws.randbytes(32))


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs fedkin in a scratch folder, and returns its status, output and errors."""
    from fedkin import cli
    from helpers import TINY_JOB

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(logging.getLogger("fedkin"), "handlers", [])
    (tmp_path / "job.toml").write_text(TINY_JOB)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["fedkin", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return stop.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def embedded_images(monkeypatch):
    """A list that gains each image that a transformers encoder is given, but for blank ones."""
    from fedkin.models.huggingface import HuggingFaceEncoder

    seen, forward = [], HuggingFaceEncoder.forward

    def watched(self, images):
        seen.extend(image for image in images if image[0].std() > 1e-4)
        return forward(self, images)

    monkeypatch.setattr(HuggingFaceEncoder, "forward", watched)
    return seen


@pytest.fixture(scope="module")
def browser():
    """A headless Chromium's WebDriver."""
    webdriver = pytest.importorskip("selenium.webdriver")
    program, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (program and driver):
        pytest.skip("It needs chromium and chromedriver on the PATH.")
    options = webdriver.ChromeOptions()
    options.binary_location = program
    for flag in ("gpu", "quic", "background-networking", "component-update", "sync"):
        options.add_argument(f"--disable-{flag}")
    options.add_argument("--headless")
    options.add_argument("--no-first-run")
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        options.add_argument("--no-sandbox")  # as root it does not start with one
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    # With the driver's path given, Selenium neither downloads nor reports anything.
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as chromium:
        yield chromium
