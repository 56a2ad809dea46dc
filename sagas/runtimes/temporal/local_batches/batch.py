"""The state of one batch, which its workflow instance and its local activity share."""

import asyncio
import threading
from collections.abc import Sequence
from itertools import count
from weakref import WeakValueDictionary

from temporalio.bridge.proto.workflow_activation import WorkflowActivation, WorkflowActivationJob
from temporalio.bridge.proto.workflow_commands import ScheduleLocalActivity, WorkflowCommand
from temporalio.bridge.proto.workflow_completion import WorkflowActivationCompletion
from temporalio.converter import SerializationContext
from temporalio.worker import WorkflowInstance

from sagas.definitions.serialization import Json
from sagas.runtimes.temporal.history.names import BATCHED_METADATA_KEY, RESERVED_PREFIX
from sagas.runtimes.temporal.history.schema import RECORD_PREFIX

type Group = Sequence[ScheduleLocalActivity]
type GroupTask = asyncio.Future[list[Json]]

open_batches: WeakValueDictionary[bytes, LocalBatch] = WeakValueDictionary()
"""By token. A local activity runs in the process of its workflow, so it finds its batch here."""

_tokens = count()


def is_local_step(command: WorkflowCommand) -> bool:
    if not command.HasField("schedule_local_activity"):
        return False
    scheduled = command.schedule_local_activity
    return (
        bool(scheduled.arguments)
        and not scheduled.activity_type.startswith(RESERVED_PREFIX)
        and scheduled.arguments[-1].data.startswith(RECORD_PREFIX)
    )


class LocalBatch:
    """`lock` guards `instance`, and every attribute that changes.

    Args:
        instance: The workflow.
        lock: The lock of `instance`.
        activation: The activation in which the workflow scheduled `group`.
        group: The first local steps.
        deadline: The `time.monotonic()` value after which the activity must not call `advance`.

    Attributes:
        group: The steps that the workflow is waiting for, if it has scheduled nothing else.
        group_task: Runs `group`, if it was started but its results are not in this batch.
        delivered_count: The number of results that the workflow has received.
        result_count: The number of results that the activity returned, or 0.
        completion: The workflow's response to the last results.
        context: The context in which a payload codec encodes the local activity's payloads.
    """

    def __init__(
        self,
        instance: WorkflowInstance,
        lock: threading.Lock,
        activation: WorkflowActivation,
        group: Group,
        deadline: float,
    ) -> None:
        self._instance, self._lock = instance, lock
        fields = activation.ListFields()
        self.template = WorkflowActivation(
            **{field.name: value for field, value in fields if field.name != "jobs"}
        )
        self.group, self.deadline = group, deadline
        self.timeout = max(step.start_to_close_timeout.seconds for step in group)
        self.group_task: GroupTask | None = None
        self.delivered_count = self.result_count = 0
        self.completion = WorkflowActivationCompletion()
        self.context: SerializationContext | None = None
        self.error: BaseException | None = None
        self.token = b"%d" % next(_tokens)
        open_batches[self.token] = self

    def advance(self, results: Sequence[Json], timestamp: float) -> bool:
        """Deliver the `results` of `group` from the activity. Return False if it is too late."""
        with self._lock:
            if not self.deadline:
                return False
            try:
                self.deliver_results(self.create_activation(timestamp), results)
            except BaseException as error:
                self.error, self.group = error, ()
            return True

    def create_activation(self, timestamp: float) -> WorkflowActivation:
        """Return an activation without jobs that is the same in a replay."""
        activation = WorkflowActivation()
        activation.CopyFrom(self.template)
        activation.timestamp.FromNanoseconds(int(timestamp * 1e9))
        return activation

    def deliver_results(self, activation: WorkflowActivation, results: Sequence[Json]) -> None:
        """Run `activation` with the `results` of `group`, and replace `group` with the next."""
        self.add_jobs(activation, results)
        used_flags = set(self.completion.successful.used_internal_flags)
        self.completion = completion = self._instance.activate(activation)
        self.group = ()
        if completion.HasField("successful"):
            flags, commands = (
                completion.successful.used_internal_flags,
                completion.successful.commands,
            )
            flags.extend(used_flags.difference(flags))
            if all(map(is_local_step, commands)):
                self.group = [command.schedule_local_activity for command in commands]

    def add_jobs(self, activation: WorkflowActivation, results: Sequence[Json]) -> None:
        for step, data in zip(self.group, results, strict=True):
            job: WorkflowActivationJob = activation.jobs.add()
            job.resolve_activity.seq, job.resolve_activity.is_local = step.seq, True
            payload = job.resolve_activity.result.completed.result
            payload.metadata["encoding"], payload.data = b"json/plain", data
            if self.delivered_count:
                payload.metadata[BATCHED_METADATA_KEY] = b"1"
            self.delivered_count += 1

    def close(self) -> None:
        """Stop the steps that no later batch has taken over."""
        self.deadline = 0
        open_batches.pop(self.token, None)
        task, self.group_task = self.group_task, None
        if task and not task.get_loop().is_closed():
            task.get_loop().call_soon_threadsafe(task.cancel)
