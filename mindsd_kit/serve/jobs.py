"""Follows each job to its end. Ray Serve chooses the replica, and holds the jobs that wait."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Coroutine
from typing import Any

from mindsd_kit.serve.messages import Failure, Job, Made, ReplicaLost, Replicas
from mindsd_kit.serve.settings import Limits

logger = logging.getLogger("mindsd_kit.notes")


class Jobs:
    def __init__(self, replicas: Replicas, limits: Limits) -> None:
        self._replicas, self._patience = replicas, limits.outage_minutes * 60
        self._last_heard = 0.0
        self.tasks: dict[str, asyncio.Task[Any]] = {}  # those that wait or run

    def start(self, job_id: str, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        task = self.tasks[job_id] = asyncio.create_task(work)
        task.add_done_callback(lambda _: self.tasks.pop(job_id))
        return task

    async def cancel(self, *job_ids: str) -> None:
        tasks = [self.tasks[job_id] for job_id in job_ids if job_id in self.tasks]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def run(self, job: Job, on_progress: Callable[[float], None] = lambda _: None) -> Made | Failure:
        """A job whose replica dies runs once more. No more, since the job itself may be the cause."""
        for _ in range(2):
            attempt, began = asyncio.create_task(self._attempt(job, on_progress)), time.monotonic()
            try:
                while not attempt.done():
                    if (left := max(began, self._last_heard) + self._patience - time.monotonic()) <= 0:
                        return Failure("no_replica", "no replica has worked within the limit outage_minutes")
                    await asyncio.wait([attempt], timeout=left)
                return attempt.result()
            except ReplicaLost as error:
                logger.warning(f"job {job.id} lost its replica: {error}")
            except Exception:
                logger.exception(f"job {job.id} failed")
                return Failure("server_error", "the server failed; its log has the cause")
            finally:
                attempt.cancel()
        return Failure("replica_lost", "a process died twice while it ran this job; the server's log has the cause")

    async def _attempt(self, job: Job, on_progress: Callable[[float], None]) -> Made | Failure:
        async with contextlib.aclosing(self._replicas.run(job)) as messages:
            async for message in messages:
                self._last_heard = time.monotonic()
                if isinstance(message, float):
                    on_progress(message)
                else:
                    outcome = message
        return outcome
