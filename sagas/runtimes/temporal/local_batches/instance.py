"""The workflow's side of a batch: translates between SDK Core and the workflow instance."""

import threading
import time
from collections.abc import Sequence
from contextlib import closing
from copy import deepcopy
from itertools import groupby
from typing import Any

from temporalio import workflow
from temporalio.api.enums.v1 import CommandType
from temporalio.bridge.proto.workflow_activation import WorkflowActivation, WorkflowActivationJob
from temporalio.bridge.proto.workflow_completion import WorkflowActivationCompletion
from temporalio.converter import SerializationContext
from temporalio.worker import WorkflowInstance

from sagas.definitions.serialization import Json
from sagas.runtimes.temporal.history.local_batch import BatchEntry, read_local_batch
from sagas.runtimes.temporal.history.names import BATCH_HEADER
from sagas.runtimes.temporal.local_batches.batch import (
    Group,
    GroupTask,
    LocalBatch,
    is_local_step,
)

type _Response = tuple[WorkflowActivationCompletion, GroupTask | None]
"""A completion, and the task that is already running its local steps, if there is one."""

# Core renews a workflow task at 80% of its timeout, and may then deliver signals and timers.
_TASK_TIMEOUT_FRACTION = 0.25
_SCHEDULE_ACTIVITY = CommandType.COMMAND_TYPE_SCHEDULE_ACTIVITY_TASK


class BatchingInstance:
    """Presents each batch to Core as the local activity of its first step."""

    def __init__(self, instance: WorkflowInstance, info: workflow.Info) -> None:
        self._instance, self._lock = instance, threading.Lock()
        self._max_seconds = info.task_timeout.total_seconds() * _TASK_TIMEOUT_FRACTION
        self._task_id, self._deadline = -1, 0.0
        # Both are keyed by the sequence number of the local activity that Core has.
        self._batches: dict[int, LocalBatch] = {}
        self._other_local_activities: set[int] = set()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._instance, name)

    def get_serialization_context(self, command_info: Any) -> SerializationContext | None:
        """The instance forgets a step once it has the result, before the batch is decoded."""
        is_activity = command_info and command_info.command_type == _SCHEDULE_ACTIVITY
        batch = self._batches.get(command_info.command_seq) if is_activity else None
        if batch is None:
            return self._instance.get_serialization_context(command_info)
        batch.context = batch.context or self._instance.get_serialization_context(command_info)
        return batch.context

    def activate(self, activation: WorkflowActivation) -> WorkflowActivationCompletion:
        with self._lock:
            if activation.history_length != self._task_id:
                self._task_id = activation.history_length
                self._deadline = time.monotonic() + self._max_seconds
            if self._other_local_activities:
                self._other_local_activities -= {
                    job.resolve_activity.seq for job in activation.jobs
                }
            group_task = None
            if self._batches:
                completion, group_task = self._activate_during_batch(activation)
            else:
                completion = self._instance.activate(activation)
            self._open_batch(activation, completion, group_task)
            return completion

    def _activate_during_batch(self, activation: WorkflowActivation) -> _Response:
        variants = {job.WhichOneof("variant") for job in activation.jobs}
        if "remove_from_cache" in variants:
            while self._batches:
                self._batches.popitem()[1].close()
        if not self._batches or variants == {"query_workflow"}:
            return self._instance.activate(activation), None
        jobs = activation.jobs
        for seq, batch in self._batches.items():
            batch.deadline = 0
            if batch.delivered_count and not (
                len(jobs) == 1
                and jobs[0].resolve_activity.seq == seq
                and jobs[0].resolve_activity.result.HasField("completed")
            ):
                # A replay would apply this activation before the results that are delivered.
                raise RuntimeError(
                    "a sequence of local steps was interrupted before it was recorded; the retry "
                    "of this workflow task repeats it under the same idempotency keys"
                )
        for job in list(jobs):
            if (seq := job.resolve_activity.seq) not in self._batches:
                continue
            with closing(self._batches.pop(seq)) as batch:
                if response := self._resolve_batch(batch, activation, job):
                    return response
        return self._instance.activate(activation), None

    def _resolve_batch(
        self, batch: LocalBatch, activation: WorkflowActivation, job: WorkflowActivationJob
    ) -> _Response | None:
        """Run the activations of `batch`, or replace `job` in `activation` with its results."""
        if batch.error:
            raise batch.error
        if not job.resolve_activity.result.HasField("completed"):
            for step in batch.group[1:]:
                activation.jobs.append(job)
                activation.jobs[-1].resolve_activity.seq = step.seq
            return None
        if batch.delivered_count and batch.delivered_count == batch.result_count:
            group_task, batch.group_task = batch.group_task, None
            return batch.completion, group_task
        entries = read_local_batch(job.resolve_activity.result.completed.result.data)
        groups = [
            (timestamp, list(group))
            for timestamp, group in groupby(
                entries[batch.delivered_count :], lambda entry: entry.result.timestamp
            )
        ]
        if len(entries) <= 1 == len(batch.group) and not (groups and groups[0][0]):
            return None
        activation.jobs.remove(job)
        for timestamp, group in groups:
            if batch.completion.HasField("failed"):
                break
            results = _match_results(batch.group, group)
            if timestamp is None:
                batch.add_jobs(activation, results)
                return None
            derived = batch.create_activation(timestamp)
            derived.is_replaying = activation.is_replaying
            derived.available_internal_flags[:] = activation.available_internal_flags
            derived.jobs.extend(activation.jobs)
            del activation.jobs[:]
            batch.deliver_results(derived, results)
        return batch.completion, None

    def _open_batch(
        self,
        activation: WorkflowActivation,
        completion: WorkflowActivationCompletion,
        group_task: GroupTask | None,
    ) -> None:
        """Replace the local steps in `completion` with the first, which runs them all."""
        commands = completion.successful.commands
        indexes = []
        for index, command in enumerate(commands):
            if is_local_step(command):
                indexes.append(index)
            elif command.HasField("schedule_local_activity"):
                self._other_local_activities.add(command.schedule_local_activity.seq)
        if not indexes:
            return
        # The SDK encodes the payloads of `completion` in place.
        original_commands = deepcopy(completion).successful.commands
        group = [original_commands[index].schedule_local_activity for index in indexes]
        first_index, *other_indexes = indexes
        for index in reversed(other_indexes):
            del commands[index]
        # After a replayed activation, a local activity belongs to a later workflow task.
        can_advance = not (activation.is_replaying or self._batches or self._other_local_activities)
        deadline = self._deadline if can_advance else 0
        batch = LocalBatch(self._instance, self._lock, activation, group, deadline)
        batch.group_task = group_task
        first = commands[first_index].schedule_local_activity
        first.start_to_close_timeout.seconds = batch.timeout
        header = first.headers[BATCH_HEADER]
        header.metadata["encoding"], header.data = b"json/plain", batch.token
        self._batches[first.seq] = batch


def _match_results(group: Group, entries: Sequence[BatchEntry]) -> list[Json]:
    """Return the JSON of `entries`. Raise if they are not the results of the steps in `group`."""
    scheduled = [step.activity_type for step in group]
    recorded = [entry.call.name for entry in entries]
    if scheduled != recorded:
        raise workflow.NondeterminismError(
            f"call {entries[0].call.call_number} is {_describe_steps(recorded)} in the history, "
            f"but {_describe_steps(scheduled)} in this code; deploy the previous code, or put the "
            "change behind patched()"
        )
    return [entry.data for entry in entries]


def _describe_steps(names: Sequence[str]) -> str:
    if len(names) <= 1:
        return names[0] if names else "missing or not local"
    return (
        f"one of {len(names)} parallel local steps ({', '.join(list(dict.fromkeys(names))[:10])})"
    )
