"""The report in a browser, and at a real server."""

import numpy as np
import pandas as pd

import fedkin
from fedkin.report.run import write_report
from hospitals import write_hospitals
from wired import Consortium

JOB = 'data = { sites = "sites", label = "diagnosis" }\npersonalize.method = "auto"\n'
MARKUP = "<img src=x onerror=alert(1)>"
# Returns the cells that are out of sight or cut off, or that stand under no title.
FAULTY_CELLS = """
document.querySelectorAll("details").forEach(each => each.open = true);
return [...document.querySelectorAll("td, pre, p, h1")].filter(cell => {
  const box = cell.getBoundingClientRect();
  const head = cell.cellIndex > 0 && cell.colSpan == 1 && cell.closest("table").tHead;
  const title = head && head.rows[0].cells[cell.cellIndex].textContent;
  const own = getComputedStyle(cell, "::before").content;
  return cell.textContent.trim() && (
    !box.width || box.left < 0 || box.right > innerWidth || cell.scrollWidth > cell.clientWidth + 1
    || (head && !head.offsetHeight && own != JSON.stringify(title)));
}).map(cell => cell.outerHTML);
"""


def test_nothing_is_hidden_or_overflows_on_a_phone_and_names_stay_text(tmp_path, browser):
    rng, sites = np.random.default_rng(0), {}
    for name in ("north", "Teaching_Hospital_" * 7, "<b>&amp; $x^2$ {{7}}"):
        frame = pd.DataFrame(rng.normal(size=(80, 2)).round(2), columns=["age", "dose_" * 20])
        is_ill = frame.age + rng.normal(size=80) > 0
        sites[name] = frame.assign(label=np.where(is_ill, MARKUP, "W" * 90))
    overrides = {"privacy.exact": True, "personalize.method": "glm"}
    fedkin.fit(sites, label="label", out=tmp_path / "run", overrides=overrides, progress=False)
    browser.get((tmp_path / "run/report.html").as_uri())
    for width in (1280, 768, 390):
        screen = {"width": width, "height": 844, "deviceScaleFactor": 1, "mobile": False}
        browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
        assert browser.execute_script(FAULTY_CELLS) == []
        assert browser.execute_script("return document.documentElement.scrollWidth") <= width
        assert browser.find_element("css selector", ".bars").rect["y"] < 700
    text = browser.find_element("tag name", "body").text
    assert all(name in text for name in (*sites, MARKUP))
    browser.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})


def test_a_server_without_scores_says_where_they_are_and_shows_no_table_of_them(tmp_path):
    write_hospitals(tmp_path)
    (tmp_path / "job.toml").write_text(JOB)
    sites = Consortium(tmp_path)
    noisy = sites.run({"report.html": True}).report["personalize"]["shared_scores"]
    served = write_report(tmp_path / sites.served).read_text("utf-8")
    assert "<h1>The scores stayed at the sites" in served
    assert f"an accuracy of about {noisy['accuracy']:.1f}%" in served
    assert "<table" not in served.split("<h2>The sites' data")[0]
    own = fedkin.open_run(sites.out("north")).report["personalize"]
    page = write_report(sites.out("north")).read_text("utf-8")
    assert f"<h1>The model is right {own['accuracy']:.1f}%" in page and "Staying out" in page
