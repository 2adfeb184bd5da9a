"""Training on the page's labels: a child run, or at a real or late site its own model alone.

It has a process of its own, so that labeling goes on meanwhile, and its memory is given back.
"""

import itertools
import shutil
import subprocess
import sys
import tomllib
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import tomli_w

from fedkin.config.checking import section
from fedkin.config.schema import STAGES
from fedkin.core.state import Values, flatten
from fedkin.data.names import name_key
from fedkin.data.readers.paths import site_paths
from fedkin.errors import InputError, RunError
from fedkin.runs.parent import REFIT
from fedkin.store.folder import joined_runs
from fedkin.store.reading import read_config, read_results


@dataclass(frozen=True)
class Series:
    """A run, and those that the page has trained from it. They lie beside it as RUN-2, RUN-3."""

    first: Path
    site: str
    data: Path
    latest: Path

    @classmethod
    def of(cls, run: Path, site: str | None, data: Path) -> "Series":
        """Finds the newest, so that a review goes on where it stopped."""
        run = run.resolve()
        first = run.with_name(_results(run).get(REFIT, {}).get("of", run.name))
        series, digests = cls(first, site or "", data, run), {_digest(run)}
        for folder in itertools.takewhile(Path.exists, series._folders()):
            if series._continues(folder, digests):
                series = replace(series, latest=folder)
                digests.add(_digest(folder))
        return series

    def train(self, say: Callable[[str], None]) -> "Series":
        """Trains the next, and hands each line that it prints to ``say``."""
        # Another site's review may have trained since, or be about to.
        arguments, out = (
            Series.of(self.first, self.site, self.data)._arguments(),
            self._new_folder(),
        )
        # With -P, no file of the working folder can pass for a module.
        command = [sys.executable, "-P", "-X", "utf8", "-m", "fedkin", *arguments, f"--out={out}"]
        lines: list[str] = []
        with subprocess.Popen(
            command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, encoding="utf-8"
        ) as process:
            try:
                for line in process.stderr or ():
                    lines.append(line.rstrip())
                    say(lines[-1])
            except BaseException:
                process.terminate()
                raise
            finally:
                if process.wait() and not (out / "results.json").exists():
                    shutil.rmtree(out, ignore_errors=True)
        if process.returncode:
            _, is_known, cause = "\n".join(lines).rpartition("Error: ")
            raise RunError(cause if is_known else f"It ended with status {process.returncode}.")
        return replace(self, latest=out)

    @cached_property
    def is_one_sites(self) -> bool:
        """Whether training fits only this site's model."""
        is_real = _results(self.first).get("deployment", {}).get("role") == "site"
        return is_real or name_key(self.site) in map(name_key, joined_runs(self.first))

    def _arguments(self) -> list[str]:
        """Returns the command that trains, or raises InputError if there can be none."""
        data = str(self.data.absolute())
        if self.is_one_sites:
            return ["refit", str(self.latest), data, f"--site={self.site}"]
        config = tomllib.loads(read_config(self.latest))
        # A run folder may come from anyone, so it never gets to name code.
        named = flatten({name: section(config, name) for name in ("model", *STAGES)}).items()
        if any(key.endswith(("name", "method", "objective")) and ":" in str(v) for key, v in named):
            raise InputError("This run has code of your own. Train it with `fedkin run --from`.")
        settings = [f"data.sites={_as_toml(str(self._sites(config)))}"]
        settings += [] if "personalize" in config else ["personalize.method=auto"]
        run = ["run", str(self.latest / "config.toml"), f"--from={self.latest}"]
        return run + [f"--set={each}" for each in settings]

    def _sites(self, config: Values) -> Path:
        """The folder of all the run's sites, which may have moved along with this one's data."""
        stated, names = section(config, "data"), _results(self.latest)["data"]["sites"]
        if "sites" not in stated:
            raise InputError("This run was not made from a folder of sites, so train it as before.")
        for root in (Path(stated["sites"]), self.data.absolute().parent):
            with suppress(InputError, OSError, KeyError):
                paths = site_paths(root, stated.get("masks"))
                if paths[self.site].samefile(self.data) and paths.keys() >= set(names):
                    return root
        raise InputError(
            f"This run's sites are in {stated['sites']}, and {self.data} is not the one named "
            f"{self.site} there, so a new run would not read these labels."
        )

    def _folders(self) -> Iterator[Path]:
        return (
            self.first.with_name(f"{self.first.name}-{number}") for number in itertools.count(2)
        )

    def _new_folder(self) -> Path:
        for folder in self._folders():
            try:
                folder.mkdir(mode=0o700)
            except FileExistsError:
                continue
            except OSError as error:
                raise RunError(f"Cannot make the folder {folder}: {error.strerror}.") from error
            break
        return folder

    def _continues(self, folder: Path, digests: Collection[str | None]) -> bool:
        results = _results(folder)
        if REFIT in results:
            is_this_sites = not self.site or name_key(results[REFIT]["site"]) == name_key(self.site)
            return is_this_sites and results[REFIT]["digest"] == _digest(self.first)
        is_simulated = "deployment" not in results and not self.is_one_sites
        parent = results.get("parent", {}).get("weights_digest", "")
        return is_simulated and parent in digests


def _results(folder: Path) -> Values:
    with suppress(OSError, ValueError):
        return read_results(folder)
    return {}


def _digest(folder: Path) -> str | None:
    return _results(folder).get("weights_digest")


def _as_toml(text: str) -> str:
    return tomli_w.dumps({"_": text}).removeprefix("_ = ").strip()
