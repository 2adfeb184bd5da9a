"""Times the labeling page in a browser, at a site with many images whose features are cached.

    python benchmarks/review.py FOLDER SOURCE [--images N] [OPTIONS OF INIT...]

SOURCE is a data set of images, such as cifar10. FOLDER keeps the sites, the run and the cache, so
that only the first use has to embed. It needs Selenium, and chromium and chromedriver on the PATH.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from PIL import Image
from selenium import webdriver

import fedkin
from common import seconds, show

LABELED, KEYS, STARTS = 200, 100, 3
# From a key to the frame that has the next image, by the browser's own clock.
PRESS = """
const [key, done] = arguments, started = performance.now();
new MutationObserver((_, observer) => {
  if (document.body.ariaBusy !== "false") return;
  observer.disconnect();
  requestAnimationFrame(() => done(performance.now() - started));
}).observe(document.body, { attributeFilter: ["aria-busy"] });
document.body.dispatchEvent(new KeyboardEvent("keydown", { key, bubbles: true }));
"""


def prepare(folder: Path, source: str, count: int, options: list[str]) -> None:
    """Runs on three small sites, and then gives the first its unlabeled images."""
    data = fedkin.load(source)

    def write(site: str, rows: range, is_labeled: bool) -> None:
        for row in rows:
            name = data.classes[data.labels[row]] if is_labeled else "unlabeled"
            (place := folder / "sites" / site / name).mkdir(parents=True, exist_ok=True)
            pixels = data.inputs[row].permute(1, 2, 0).squeeze().numpy()
            Image.fromarray(pixels).save(place / f"{row}.jpg", quality=95)

    for number, site in enumerate("abc"):
        write(site, range(number, 3 * LABELED, 3), is_labeled=True)
    for command in (["init", "sites", *options], ["run", "fedkin.toml", "--out", "run"]):
        subprocess.run([sys.executable, "-m", "fedkin", *command], cwd=folder, check=True)
    write("a", range(3 * LABELED, 2 * LABELED + count), is_labeled=False)


def chromium() -> webdriver.Chrome:
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium") or sys.exit("chromium is not on the PATH.")
    for flag in ("headless", "disable-background-networking", "disable-component-update"):
        options.add_argument(f"--{flag}")
    if os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    return webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver")))


def wait_for(browser: webdriver.Chrome, condition: str) -> None:
    while not browser.execute_script(f"return {condition}"):
        time.sleep(0.02)


@contextmanager
def reviewing(browser: webdriver.Chrome, folder: Path) -> Iterator[float]:
    """Yields the seconds from the command to the first image."""
    (folder / "sites/a/fedkin-labels.json").unlink(missing_ok=True)
    command = [sys.executable, "-m", "fedkin", "review", "run", "sites/a", "--site", "a"]
    started = time.perf_counter()
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True) as process:
        try:
            browser.get(next(line for line in process.stdout if "http://" in line).strip())
            wait_for(browser, "document.querySelector('#plain img')?.naturalWidth")
            yield time.perf_counter() - started
        finally:
            process.terminate()


def until_all_are_answered(browser: webdriver.Chrome) -> None:
    wait_for(browser, "/^This trains/.test(document.querySelector('#progress').textContent)")


def press(browser: webdriver.Chrome, what: str, count: int = KEYS) -> None:
    """Accepts the guesses, a second apart, so that the heat maps are made as for a person."""
    times = []
    for _ in range(count):
        times.append(browser.execute_async_script(PRESS, "Enter"))
        time.sleep(1)
    show(what, f"{statistics.median(times):.0f} ms", f"at most {max(times):.0f}, of {count} keys")


def main(folder: Path) -> None:
    with chromium() as browser:
        with reviewing(browser, folder):
            until_all_are_answered(browser)
        shutil.rmtree(folder / "cache/images")  # a run leaves none for the site's folder alone
        with reviewing(browser, folder) as first:
            show("The first image, in a first review", f"{first:.1f} s")
            press(browser, "The next, while the others are being read", 10)
            until_all_are_answered(browser)
        for _ in range(STARTS):
            with reviewing(browser, folder) as first:
                rest = seconds(lambda: until_all_are_answered(browser))
                show("The first image", f"{first:.1f} s", f"all answered in {first + rest:.0f} s")
        with reviewing(browser, folder):
            until_all_are_answered(browser)
            press(browser, "The next image")
            hunted = fedkin.open_run(folder / "run").classes[0]
            browser.get(f"{browser.current_url}#name={hunted}")
            browser.refresh()
            wait_for(browser, "document.querySelector('#plain img')?.naturalWidth")
            press(browser, "The next image, in a hunt", 30)
    command = [sys.executable, "-m", "fedkin", "suggest", "run", "sites/a", "--site", "a"]
    whole = seconds(lambda: subprocess.run(command, cwd=folder, check=True, capture_output=True))
    show(
        "`fedkin suggest`, for comparison", f"{whole:.1f} s", f"{whole / first:.1f} times the first"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("folder", type=Path)
    parser.add_argument("source")
    parser.add_argument("--images", type=int, default=20_000)
    arguments, for_init = parser.parse_known_args()
    os.environ["FEDKIN_CACHE"] = str(arguments.folder.resolve() / "cache")
    if not (arguments.folder / "run").exists():
        prepare(arguments.folder, arguments.source, arguments.images, for_init)
    main(arguments.folder)
