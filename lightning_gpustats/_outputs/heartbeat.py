"""Builds the heartbeat, which shows other processes that this run is alive."""

import socket

import psutil

from lightning_gpustats._core.context import Context
from lightning_gpustats._records.endings import Heartbeat, Process
from lightning_gpustats._records.labels import VALIDATION, line_of
from lightning_gpustats._util import clock, limits, processes

ON_DISK_S = 2.0
ON_REMOTE_STORE_S = 30.0
_LEAST_CLIMB_MIB = 32.0


class HeartbeatMaker:
    """Builds each heartbeat. For the thread that writes files."""

    def __init__(self, context: Context, every_s: float) -> None:
        self.every_s = every_s
        self._context = context
        own = psutil.Process()
        self._process = Process(
            socket.gethostname(), processes.machine(), own.pid, *processes.start_times(own)
        )

    def take(self, run_id: str) -> Heartbeat:
        tape = self._context.tape
        standstill = self._context.shared.standstill
        limit = limits.of_memory()
        resources = self._context.resources
        framework = self._context.job.framework
        return Heartbeat(
            run_id=run_id,
            updated=clock.utc_now(),
            every_s=self.every_s,
            process=self._process,
            steps=tape.steps,
            step=tape.step,
            last_step_s=None if tape.step is None else round(clock.now() - tape.stepped_at, 3),
            phase=line_of(tape.label),
            still_s=round(standstill.still_s, 1) if standstill else None,
            unsaved=self._context.shared.unsaved(),
            host_mib=round(limit.used_mib),
            host_limit_mib=round(limit.limit_mib),
            is_memory_climbing=resources.host_memory_mib.has_lately_risen_by(_LEAST_CLIMB_MIB),
            cure_for_memory=framework.keep_less_in_validation if line_of(tape.label) == VALIDATION else "",
            resources=resources.records(),
        )
