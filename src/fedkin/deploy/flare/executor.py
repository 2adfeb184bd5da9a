"""A site's side of a run, as a FLARE executor."""

import functools
import logging
import sys
from pathlib import Path

from nvflare.apis.executor import Executor
from nvflare.apis.fl_context import FLContext
from nvflare.apis.shareable import Shareable
from nvflare.apis.signal import Signal

from fedkin.deploy.flare import BYTES
from fedkin.deploy.protocol.messages import Reply, ReplyStatus
from fedkin.deploy.site.standing import standing_worker
from fedkin.deploy.site.worker import Worker

log = logging.getLogger("fedkin")


class FedkinExecutor(Executor):  # type: ignore[misc]
    """This executor answers from the folder `fedkin` among the site's local FLARE settings.

    It takes no argument, so that a job has no say in the site's data or policy.
    """

    def __init__(self) -> None:
        super().__init__()
        self._worker: Worker | None = None

    def execute(
        self, task_name: str, shareable: Shareable, fl_ctx: FLContext, abort_signal: Signal
    ) -> Shareable:
        folder = Path(fl_ctx.get_workspace().get_site_config_dir(), "fedkin")
        try:
            keep_the_log_in(folder)
            self._worker = self._worker or standing_worker(folder)
        except Exception as error:  # FLARE would log it, where the server can read it
            print(f"fedkin cannot use {folder}: {error}", file=sys.stderr)
            reason = "its fedkin folder is not set up. Its FLARE client's terminal says why"
            refusal = Reply(ReplyStatus(request=None, outcome="refused", reason=reason))
            return Shareable({BYTES: refusal.to_bytes()})
        return Shareable({BYTES: self._worker.answer(bytes(shareable[BYTES]))})


def keep_the_log_in(folder: Path) -> None:
    """Sends all but FLARE's own messages to site.log, and none of them to FLARE's log.

    A job can fetch FLARE's log, and a message about a file may quote its cells. This is done
    before every request, since FLARE's admin can reconfigure logging while a job runs.
    """
    root = logging.getLogger()
    log.handlers, log.propagate = [_site_log(folder)], False
    log.setLevel(logging.INFO)
    for handler in root.handlers:
        if handler is not _site_log(folder):
            handler.addFilter(_is_flares)
    root.addHandler(_site_log(folder))


@functools.cache
def _site_log(folder: Path) -> logging.Handler:
    (folder / "site.log").touch(mode=0o600)
    handler = logging.FileHandler(folder / "site.log", encoding="utf-8")
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
    handler.addFilter(lambda record: not _is_flares(record))
    return handler


def _is_flares(record: logging.LogRecord) -> bool:
    return record.name.startswith("nvflare")
