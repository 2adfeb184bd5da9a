"""The server's side of a run, as a FLARE workflow."""

import logging
import queue
import shutil
import time
from collections.abc import Mapping
from pathlib import Path

from nvflare.apis.controller_spec import ClientTask, Task
from nvflare.apis.event_type import EventType
from nvflare.apis.fl_context import FLContext
from nvflare.apis.impl.controller import Controller
from nvflare.apis.shareable import Shareable
from nvflare.apis.signal import Signal

from fedkin.config import read_config
from fedkin.deploy.flare import BYTES, TASK
from fedkin.deploy.flare.job import CONFIG, checked_name
from fedkin.deploy.server.coordinator import Coordinator
from fedkin.errors import InputError, RunError

LONGEST_WAIT = 0.2  # seconds
log = logging.getLogger("fedkin")


class FedkinController(Controller):  # type: ignore[misc]
    """Runs or resumes the config beside it, as the run `fedkin/runs/RUN` in the server's settings.

    FLARE deletes a job's workspace, so the run lies outside it, and the job gets only a copy.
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

    def start_controller(self, fl_ctx: FLContext) -> None:
        """Nothing has to start before `control_flow`."""

    def stop_controller(self, fl_ctx: FLContext) -> None:
        """Nothing outlasts `control_flow`."""

    def handle_event(self, event_type: str, fl_ctx: FLContext) -> None:
        if event_type == EventType.BEFORE_PROCESS_TASK_REQUEST and fl_ctx.get_peer_context():
            self._asked_for_work[fl_ctx.get_peer_context().get_identity_name()] = time.monotonic()

    def control_flow(self, abort_signal: Signal, fl_ctx: FLContext) -> None:
        workspace, job = fl_ctx.get_workspace(), fl_ctx.get_job_id()
        runs = Path(workspace.get_site_config_dir(), "fedkin/runs")
        try:
            out = runs / checked_name(self._run or job)
            coordinator = Coordinator(
                read_config(Path(workspace.get_app_config_dir(job), CONFIG), {}),
                out,
                lambda: self._sites,
                self._deadline,
                self._quorum,
                show_progress=False,
                parent=runs / checked_name(self._parent) if self._parent else None,
            )
            transport = FlareTransport(self, fl_ctx, abort_signal, self._asked_for_work)
            log.info("%s", coordinator.run(transport))
            results_only = shutil.ignore_patterns("checkpoints", "journal", ".lock")
            shutil.copytree(out, Path(workspace.get_run_dir(job), "fedkin"), ignore=results_only)
        except (InputError, RunError) as error:
            self.system_panic(str(error), fl_ctx)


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
