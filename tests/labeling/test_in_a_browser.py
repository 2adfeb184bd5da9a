"""The page, as `fedkin review` serves it to a real browser."""

import shutil
import subprocess
import sys
from collections import Counter
from contextlib import contextmanager

import numpy as np
import pytest
from waves import write_waves

import fedkin
from fedkin.data.readers.options import ReadOptions
from fedkin.data.readers.paths import read_paths
from notes import write_job, write_rows
from pages import truth, until, users_files, write_colours

webdriver = pytest.importorskip("selenium.webdriver")
ENTER = webdriver.Keys.ENTER
MARKUP = "<img src=x onerror=alert(1)>"
QUIET = {"overrides": {"report.html": False}, "progress": False}


class Tab:
    def __init__(self, browser, address):
        self.browser = browser
        browser.get_log("browser")
        browser.get(address)
        self.settle()

    def settle(self):
        until(lambda: self.script("document.body.ariaBusy") == "false")

    def script(self, expression):
        return self.browser.execute_script(f"return {expression}")

    def press(self, *keys):
        for key in keys:
            webdriver.ActionChains(self.browser).send_keys(key).perform()
            self.settle()

    def click(self, selector):
        self.browser.find_element("css selector", selector).click()
        self.settle()

    def texts(self, selector):
        """In one call, since the page may be drawn again between two."""
        shown = "each => each.checkVisibility() ? each.innerText : ''"
        found = self.script(f"[...document.querySelectorAll({selector!r})].map({shown})")
        return [" ".join(text.split()) for text in found]

    def reload(self):
        self.browser.refresh()
        self.settle()

    @property
    def item(self):
        return self.script("document.body.dataset.item")

    def label_truly(self):
        item = self.item
        self.press(str(1 + self.texts("#classes span").index(truth(item))))
        return item

    def assert_sound(self):
        """No script failed, the policy blocked nothing, and all fits a phone."""
        assert [e for e in self.browser.get_log("browser") if e["source"] != "network"] == []
        phone = {"width": 390, "height": 800, "deviceScaleFactor": 1, "mobile": False}
        self.browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", phone)
        width = self.script("document.documentElement.scrollWidth")
        self.browser.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})
        assert width <= 390


@contextmanager
def started(folder, *arguments):
    command = [sys.executable, "-m", "fedkin", "review", *arguments]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield next(line.strip() for line in process.stdout if "http://" in line)
        finally:
            process.kill()


def labels_at(path, **settings):
    [records] = read_paths([path], path, ReadOptions(**settings))
    return dict(zip(records.items, records.labels, strict=True))


@pytest.mark.slow
def test_label_undo_reload_kill_and_train(browser, tmp_path):
    north = write_colours(tmp_path) / "sites/north"
    fedkin.run(tmp_path / "job.toml", tmp_path / "run", **QUIET)
    before, command = users_files(tmp_path / "sites"), ("run", "sites/north", "--site", "north")

    with started(tmp_path, *command) as address:
        tab = Tab(browser, address)
        until(lambda: tab.script("document.querySelector('#heat img').naturalWidth") == 16)
        first, second = tab.label_truly(), tab.item
        tab.press(ENTER)
        assert labels_at(north)[second] == truth(second)  # the model's guess
        tab.press("u")
        assert (tab.item, labels_at(north)[second]) == (second, None)
        tab.press("s")
        third = tab.item
        tab.press("n", MARKUP + ENTER)
        tab.reload()
        assert tab.texts("#classes span") == ["blue", "green", MARKUP]
        assert tab.texts("#counts") == ["10 of 24 have a label, 2 from this page."]
        assert tab.item not in (first, second, third)
        tab.assert_sound()

    unsaved = tab.item
    tab.press("1")
    assert "not saved" in tab.texts("#message")[0] and labels_at(north)[unsaved] is None

    with started(tmp_path, *command) as address:
        tab = Tab(browser, address)
        tab.press("u")  # of a step from before the kill
        assert tab.item == third
        for _ in range(5):
            tab.label_truly()
        tab.click("#train")
        assert tab.texts("#train") == ["Training…"]
        until(lambda: any(tab.texts("#change td")))
        assert tab.texts("#change tbody tr") == ["Earlier labels 8 8 8", "New labels 6 6 6"]
        tab.assert_sound()

    child = fedkin.open_run(tmp_path / "run-2").report
    assert (
        child["parent"]["weights_digest"]
        == fedkin.open_run(tmp_path / "run").report["weights_digest"]
    )
    assert [own["train"] for own in child["personalize"]["sites"].values()] == [14, 8, 8]
    assert users_files(tmp_path / "sites") == before


def test_a_wrong_label_is_listed_first_and_corrected(browser, reviewing, tmp_path):
    north = write_colours(tmp_path, labeled=10, unlabeled=1) / "sites/north"
    shutil.move(north / "blue/3-blue.png", north / "green")
    fedkin.run(tmp_path / "job.toml", tmp_path / "run", **QUIET)
    with reviewing(tmp_path / "run", north, "north") as client:
        tab = Tab(browser, client.address)
        tab.click("[data-view=model]")
        assert tab.texts("#mistakes tbody td")[:3] == ["green", "1 of 11", "blue (1)"]
        tab.click("[data-view=check]")
        assert (tab.item, tab.texts("#doubtful")) == ("green/3-blue.png", ["1"])
        tab.assert_sound()
        tab.press(ENTER)
        kept = tab.item
        tab.press("k")
        tab.reload()
        assert tab.item not in ("green/3-blue.png", kept) and tab.texts("#doubtful") == [""]
    assert Counter(labels_at(north).values()) == {"blue": 10, "green": 10, None: 2}


def test_texts_stay_text_and_take_several_labels(browser, reviewing, tmp_path):
    def with_markup(site, rows):
        marked = [{"note": f"{MARKUP} {row['note']}", "label": ""} for row in rows[:4]]
        return [row | {MARKUP: MARKUP} for row in marked + rows[4:]]

    write_job(tmp_path, with_markup)
    [data, *_] = sorted((tmp_path / "sites").iterdir())
    settings = {"report.html": False, "data.task": "labels"}
    fedkin.run(tmp_path / "job.toml", tmp_path / "run", overrides=settings, progress=False)
    with reviewing(tmp_path / "run", data, data.stem) as client:
        tab = Tab(browser, client.address)
        row, names = int(tab.item.removeprefix("Row ")) - 1, tab.texts("#classes span")
        assert tab.texts("#text")[0].startswith(MARKUP)
        assert tab.texts("#cells dt, #cells dd") == [MARKUP, MARKUP]
        assert tab.script("document.querySelectorAll('img[src=x]').length") == 0
        tab.assert_sound()
        ticked = tab.texts("#classes [aria-pressed=true] span")
        tab.press(*(str(at) for at, name in enumerate(names, 1) if name not in ticked), ENTER)
    [records] = read_paths([data], data, ReadOptions(task="labels", text="note"))
    assert records.targets[row - 1].tolist() == [1, 1]


def test_a_number_is_typed(browser, reviewing, tmp_path):
    for seed in range(3):
        heats = np.random.default_rng(seed).normal(size=40).round(3).tolist()
        rows = [{"heat": x, "label": 2 * x + 0.5 if at > 3 else ""} for at, x in enumerate(heats)]
        data = write_rows(tmp_path / f"sites/{seed}.csv", rows)
    fedkin.fit(tmp_path / "sites", tmp_path / "run", task="number", **QUIET)
    with reviewing(tmp_path / "run", data, "2") as client:
        tab = Tab(browser, client.address)
        row = int(tab.item.removeprefix("Row ")) - 1
        assert tab.texts("#cells dd") == [str(heats[row - 1])]
        tab.press("1e" + ENTER)
        assert "is not one finite number" in tab.texts("#message")[0]
        tab.press(webdriver.Keys.BACKSPACE, ".25" + ENTER, "s")
        assert tab.texts("#unskip") == ["Bring back the 1 skipped"]
    assert read_paths([data], data, ReadOptions(task="number"))[0].targets[row - 1] == 1.25


def test_a_signal_is_drawn(browser, reviewing, tmp_path):
    sites = write_waves(tmp_path)
    with np.load(sites / "a.npz") as arrays:
        x, y = arrays["x"], arrays["y"].astype(str)
    np.savez(sites / "a.npz", x=x, y=np.where(np.arange(len(y)) == 5, "", y))
    fedkin.fit(sites, tmp_path / "run", **QUIET)
    with reviewing(tmp_path / "run", sites / "a.npz", "a") as client:
        tab = Tab(browser, client.address)
        lines = tab.script(
            "[...document.querySelectorAll('polyline')].map(l => [...l.points].map(p => p.y))"
        )
        low, high = x[5].min(1, keepdims=True), x[5].max(1, keepdims=True)
        np.testing.assert_allclose(lines, (high - x[5]) / (high - low), atol=1e-5)
        tab.assert_sound()
        tab.press(ENTER)
        assert tab.texts("#nothing") == ["Every example has a label."]
