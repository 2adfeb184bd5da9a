"""The server's side of a run, as a FLARE workflow."""

import logging
import queue
import shutil
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import filelock
from nvflare.apis.controller_spec import ClientTask, Task
from nvflare.apis.event_type import EventType
from nvflare.apis.fl_context import FLContext
from nvflare.apis.impl.controller import Controller
from nvflare.apis.shareable import Shareable
from nvflare.apis.signal import Signal

from fedkin.config import read_config
from fedkin.config.text import read_table
from fedkin.core.state import Values
from fedkin.deploy.flare import BYTES, JOBS, TASK
from fedkin.deploy.flare.job import ASKED, CONFIG, checked_name
from fedkin.deploy.server.coordinator import Coordinator
from fedkin.deploy.server.dispatcher import Dispatcher, Transport
from fedkin.deploy.server.drafting import draft
from fedkin.deploy.server.status import write_status
from fedkin.errors import InputError, RunError
from fedkin.planning.description import Asked

LONGEST_WAIT = 0.2  # seconds
log = logging.getLogger("fedkin")


class FedkinController(Controller):  # type: ignore[misc]
    """Runs or resumes the config beside it, as the run `fedkin/runs/RUN` in the server's settings.

    FLARE deletes a job's workspace, so the run lies outside it, and the job gets only a copy.
    A job without a config drafts one, as `fedkin/drafts/RUN.toml`.
    """

    def __init__(
        self,
        sites: list[str],
        deadline: float,
        quorum: int | None = None,
        run: str | None = None,
        parent: str | None = None,
    ) -> None:
        super().__init__(task_check_period=0.02)
        self._sites, self._deadline, self._quorum = sites, deadline, quorum
        self._run, self._parent = run, parent
        self._asked_for_work: dict[str, float] = {}
        self._dispatcher: Callable[[], Dispatcher | None] = lambda: None

    def start_controller(self, fl_ctx: FLContext) -> None:
        """Nothing has to start before `control_flow`."""

    def stop_controller(self, fl_ctx: FLContext) -> None:
        """Nothing outlasts `control_flow`."""

    def handle_event(self, event_type: str, fl_ctx: FLContext) -> None:
        if event_type == EventType.BEFORE_PROCESS_TASK_REQUEST and fl_ctx.get_peer_context():
            self._asked_for_work[fl_ctx.get_peer_context().get_identity_name()] = time.monotonic()

    def control_flow(self, abort_signal: Signal, fl_ctx: FLContext) -> None:
        workspace, job = fl_ctx.get_workspace(), fl_ctx.get_job_id()
        local, given = (
            Path(workspace.get_site_config_dir()),
            Path(workspace.get_app_config_dir(job)),
        )
        to_download = Path(workspace.get_run_dir(job), "fedkin")
        transport = FlareTransport(self, fl_ctx, abort_signal, self._asked_for_work)

        def status() -> Values:
            connected = list(filter(transport.is_registered, self._sites))
            position = dispatcher.position if (dispatcher := self._dispatcher()) else {}
            return {
                "out": self._run or job,
                "sites": self._sites,
                "connected": connected,
                **position,
            }

        try:
            name = checked_name(self._run or job)
            with _reporting(local / JOBS / job, status):
                if (given / ASKED).exists():
                    drafted = self._draft(given / ASKED, local / "fedkin/drafts", name, transport)
                    to_download.mkdir()
                    shutil.copy(drafted, to_download / CONFIG)
                else:
                    out = self._lead(given / CONFIG, local / "fedkin/runs", name, transport)
                    results_only = shutil.ignore_patterns("checkpoints", "journal", ".lock")
                    shutil.copytree(out, to_download, ignore=results_only)
        except (InputError, RunError) as error:
            self.system_panic(str(error), fl_ctx)

    def _lead(self, config: Path, runs: Path, name: str, transport: Transport) -> Path:
        coordinator = Coordinator(
            read_config(config, {}),
            runs / name,
            lambda: self._sites,
            self._deadline,
            self._quorum,
            show_progress=False,
            parent=runs / checked_name(self._parent) if self._parent else None,
        )
        self._dispatcher = lambda: coordinator.dispatcher
        log.info("%s", coordinator.run(transport))
        return runs / name

    def _draft(self, given: Path, drafts: Path, name: str, transport: Transport) -> Path:
        def watch(dispatcher: Dispatcher) -> None:
            self._dispatcher = lambda: dispatcher

        asked = Asked.of(drafts / f"{name}.toml", {}, None, False, read_table(given))
        return draft(transport, self._sites, asked, self._deadline, self._quorum, watch)


@contextmanager
def _reporting(folder: Path, status: Callable[[], Values]) -> Iterator[None]:
    """Keeps a job's status current, for `fedkin flare status`."""
    stop = threading.Event()

    def tend() -> None:
        while not stop.wait(1):
            write_status(folder, status())

    folder.mkdir(parents=True, exist_ok=True)
    (thread := threading.Thread(target=tend, daemon=True)).start()
    try:
        with filelock.FileLock(folder / ".lock"):
            yield
    finally:
        stop.set()
        thread.join()
        shutil.rmtree(folder)


class FlareTransport:
    """This transport gives each request to a site as a task. FLARE has verified the site's name."""

    def __init__(
        self,
        controller: Controller,
        context: FLContext,
        abort: Signal,
        asked_for_work: Mapping[str, float],
    ) -> None:
        self._controller, self._context, self._abort = controller, context, abort
        self._asked_for_work = asked_for_work
        self._arrived: queue.SimpleQueue[tuple[str, bytes | None]] = queue.SimpleQueue()
        self._open: dict[str, Task] = {}

    def send(self, site: str, request: bytes, largest_reply: int) -> None:
        def take(client_task: ClientTask, fl_ctx: FLContext) -> None:
            reply = client_task.result.get(BYTES)
            is_bytes = isinstance(reply, bytes | bytearray | memoryview)
            self._arrived.put((site, bytes(reply) if is_bytes else b""))

        if (earlier := self._open.get(site)) and earlier.completion_status is None:
            self._controller.cancel_task(earlier)
        self._open[site] = Task(TASK, Shareable({BYTES: request}), result_received_cb=take)
        self._controller.send(self._open[site], self._context, [site])

    def receive(self) -> list[tuple[str, bytes | None]]:
        if self._abort.triggered:
            raise RunError("FLARE has aborted the job.")
        try:
            return [self._arrived.get(timeout=LONGEST_WAIT)]
        except queue.Empty:
            return []

    def was_idle(self, site: str, since: float) -> bool:
        return self._asked_for_work.get(site, since) > since

    def is_registered(self, site: str) -> bool:
        return any(client.name == site for client in self._context.get_engine().get_clients())

    def now(self) -> float:
        return time.monotonic()
