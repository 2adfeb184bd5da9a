import functools
import shutil
from dataclasses import replace

import pytest

from fedkin.data.readers.built_in import data_roots
from hospitals import write_hospitals
from namespaces import Hosts
from wired import JOB, write_three_sites


@pytest.fixture
def sites(tmp_path, monkeypatch):
    """A folder with job.toml and three sites' images. The sites draw no report, which is slow."""
    from fedkin.deploy.protocol import job_config
    from fedkin.report.settings import Report

    accept = job_config.accept

    @functools.wraps(accept)
    def accept_quietly(*arguments):
        return replace(accept(*arguments), report=Report(html=False))

    monkeypatch.setattr(job_config, "accept", accept_quietly)
    write_three_sites(tmp_path / "sites")
    (tmp_path / "job.toml").write_text(JOB)
    return tmp_path


@pytest.fixture
def hosts(tmp_path):
    made = Hosts(tmp_path)
    yield made
    made.close()


@pytest.fixture
def three_hospitals(command, tmp_path):
    """Writes sites/ and the job.toml of `init`: of the heart data if it is there, else made up."""
    found = [root / "tables/heart" for root in data_roots() if (root / "tables/heart").exists()]
    if found:
        (tmp_path / "sites").mkdir()
        for name in ("cleveland", "hungarian", "va"):
            shutil.copy(found[0] / f"{name}.csv", tmp_path / "sites")
    else:
        write_hospitals(tmp_path)
    (tmp_path / "job.toml").unlink()
    assert command("init", "sites", "--out", "job.toml")[0] == 0
    return sorted(path.stem for path in (tmp_path / "sites").iterdir())
