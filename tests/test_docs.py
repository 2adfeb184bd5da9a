import re
import runpy
from pathlib import Path

import pytest

from fedkin.config import read_config

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(language):
    return [
        pytest.param(code, id=page.name)
        for page in PAGES
        for code in re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.S)
    ]


@pytest.mark.parametrize("code", examples("python"))
def test_python_examples_run(code, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec(code, {"__name__": "__main__"})
    assert "pooled" in capsys.readouterr().out


@pytest.mark.parametrize("text", examples("toml"))
def test_settings_examples_are_valid(text, tmp_path):
    (tmp_path / "example.toml").write_text(text)
    assert read_config(tmp_path / "example.toml", {}).personalize is not None


def test_the_settings_page_is_current():
    script = runpy.run_path(str(ROOT / "docs/make_settings.py"))
    assert script["PAGE"].read_text("utf-8") == script["page"](), "run docs/make_settings.py"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
