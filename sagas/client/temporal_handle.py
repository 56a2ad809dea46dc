"""The handle of a saga that runs on Temporal."""

import asyncio
import time
from contextlib import suppress
from typing import Any

from temporalio.client import (
    Client,
    WorkflowExecutionStatus,
    WorkflowFailureError,
    WorkflowHandle,
)
from temporalio.common import RawValue
from temporalio.exceptions import CancelledError

from sagas.client.blocked import force_rollback
from sagas.client.cancellation import request_cancellation, wait_for_cancellation
from sagas.client.compensate import raise_refusal, start_compensation
from sagas.client.event_waiter import follow_run, get_event_value
from sagas.client.handle import MAX_REASON_LENGTH, UNTYPED, Handle, get_operator
from sagas.client.repair_targets import RepairRequest, is_waiting_for_operator
from sagas.client.repairs import send_repair
from sagas.client.requests import WorkflowClosedError, send_request
from sagas.client.saga_errors import build_saga_error, check_has_result
from sagas.client.signal_check import fetch_signal_error
from sagas.client.update_sender import UpdateSender
from sagas.client.waiting import WorkflowWaiter
from sagas.definitions.errors import NotFound, Refused, RolledBack
from sagas.definitions.report import Report
from sagas.definitions.saga_ids import get_recovery_id
from sagas.definitions.serialization import Json, ValueType
from sagas.definitions.status import ROLLED_BACK, Status
from sagas.engine.update_messages import UpdateReply, UpdateRequest
from sagas.runtimes.temporal.exits.acknowledge import acknowledge_run, select_runs_to_acknowledge
from sagas.runtimes.temporal.exits.recover import select_runs_to_recover, start_recovery
from sagas.runtimes.temporal.exits.resume import resume_run, select_run_to_resume
from sagas.runtimes.temporal.exits.run_state import fetch_run_state, fetch_run_states
from sagas.runtimes.temporal.history.child_problems import add_child_problems
from sagas.runtimes.temporal.history.lookup import (
    fetch_latest_snapshot,
    fetch_rollback_snapshot,
    fetch_run_snapshot,
    fetch_saga_snapshots,
)
from sagas.runtimes.temporal.history.names import (
    FIRST_RUN_METADATA_KEY,
)
from sagas.runtimes.temporal.history.payloads import extract_json, wrap_json
from sagas.runtimes.temporal.history.rollback_details import get_rollback_details
from sagas.runtimes.temporal.history.runs import describe_workflow
from sagas.runtimes.temporal.history.snapshot import SagaSnapshot
from sagas.runtimes.temporal.history.values import add_recorded_values
from sagas.runtimes.temporal.history.versions import unpin_if_unserved
from sagas.runtimes.temporal.payload_sizes import measure_stored_size
from sagas.runtimes.temporal.polling import PollBackoff
from sagas.runtimes.temporal.throttling import get_retrying_client


def attach(client: Client, id: str) -> Handle[Any]:
    """Return a handle on any saga, without its code. This makes no request.

    Args:
        client: A Temporal client.
        id: The saga id.

    Returns:
        A handle whose result is untyped JSON data.
    """
    return TemporalHandle(client, id, UNTYPED)


class TemporalHandle[R](Handle[R]):
    """A handle on every run of `id`, or only on run `run_id` and the resets of that run."""

    def __init__(
        self, client: Client, id: str, result_type: ValueType, run_id: str | None = None
    ) -> None:
        self.id, self.client = id, get_retrying_client(client)
        self._result_type, self._run_id = result_type, run_id
        self.started_at: float | None = None
        """When this process started the saga, as a `time.monotonic()` value, if it did."""

    async def report(self, *, include_values: bool = False) -> Report:
        snapshot = await self.fetch_snapshot()
        await add_child_problems(self.client, snapshot)
        if include_values:
            await add_recorded_values(snapshot)
        return snapshot.report

    async def fetch_snapshot(self) -> SagaSnapshot:
        """Return the report together with the histories that it was built from."""
        return (await self._fetch_snapshots())[0]

    async def cancel(self, *, reason: str = "", force: bool = False) -> bool:
        snapshot = await self._fetch_latest_snapshot()
        if force:
            return await force_rollback(self.client, snapshot, reason)
        await request_cancellation(self._get_workflow(self.id), snapshot, reason)
        return await wait_for_cancellation(snapshot, self._fetch_latest_snapshot)

    async def recover(self, *, reason: str = "", wait: bool = True) -> Report:
        snapshots = select_runs_to_recover(await self._fetch_snapshots(always_search=True))
        for snapshot in snapshots:
            if snapshot.report.status is Status.INTERRUPTED:
                await start_recovery(
                    self.client, snapshot, get_operator(), reason[:MAX_REASON_LENGTH]
                )
            elif not snapshot.was_interrupted and snapshot.report.status not in ROLLED_BACK:
                status = snapshot.report.status
                raise Refused(f"recover requires status INTERRUPTED; saga {self.id!r} is {status}")
            elif not snapshot.latest.events:  # The call that started it may have been interrupted.
                await unpin_if_unserved(self.client, snapshot.latest.workflow_id)
        handles = [
            TemporalHandle[R](self.client, self.id, self._result_type, snapshot.histories[0].run_id)
            for snapshot in snapshots
        ]
        reports = [await handle._fetch_recovery_report(wait) for handle in handles]
        return reports[0]

    async def resume(self, *, reason: str = "") -> Report:
        snapshots = await self._fetch_snapshots(always_search=True)
        if (snapshot := select_run_to_resume(snapshots)) is None:
            return snapshots[0].report
        await resume_run(self.client, snapshot, get_operator(), reason[:MAX_REASON_LENGTH])
        return (await fetch_run_snapshot(self.client, self.id, snapshot.histories[0].run_id)).report

    async def acknowledge(self, *, reason: str = "") -> None:
        if self._run_id:
            states = [await fetch_run_state(self.client, self.id, self._run_id)]
        else:
            states = await fetch_run_states(self.client, self.id)
        for state in select_runs_to_acknowledge(states):
            await acknowledge_run(self.client, state, get_operator(), reason[:MAX_REASON_LENGTH])

    async def compensate(self, *, reason: str = "", wait: bool = True) -> Report:
        snapshot, self.started_at = await self.fetch_snapshot(), None
        await start_compensation(self.client, snapshot, reason)
        run_id = snapshot.histories[0].run_id  # Its history may expire before the recovery closes.
        handle = TemporalHandle[R](self.client, self.id, self._result_type, run_id)
        report = await handle._fetch_recovery_report(wait)
        if report.status is Status.COMPLETED:
            await raise_refusal(self.client, snapshot.histories[0])
        return report

    async def _fetch_recovery_report(self, wait: bool) -> Report:
        snapshot = await self.fetch_snapshot()
        if wait and snapshot.report.status.is_open:
            with suppress(WorkflowFailureError):
                await self._wait_for_workflow(snapshot.latest.workflow_id, wait_for_repair=False)
            snapshot = await self.fetch_snapshot()
        if wait and snapshot.report.status.needs_person:
            raise _build_error(snapshot)
        return snapshot.report

    async def _fetch_snapshots(self, *, always_search: bool = False) -> list[SagaSnapshot]:
        if self._run_id:
            return [await self._fetch_latest_snapshot()]
        return await fetch_saga_snapshots(self.client, self.id, always_search=always_search)

    async def _fetch_latest_snapshot(self) -> SagaSnapshot:
        if not self._run_id:
            return await fetch_latest_snapshot(self.client, self.id)
        snapshot = await fetch_run_snapshot(self.client, self.id, self._run_id)
        self._run_id = snapshot.histories[0].run_id
        return snapshot

    async def _wait_for_result(self, wait_for_repair: bool) -> R:
        workflow_id, started_at, self.started_at = self.id, self.started_at, None
        # A caller who waits from the start sees the completion before any `compensate()`.
        is_waiting_from_start = started_at is not None and time.monotonic() - started_at < 1
        while True:
            try:
                result = await self._wait_for_workflow(workflow_id, wait_for_repair)
            except WorkflowFailureError as error:
                details = None if self._run_id else get_rollback_details(error.cause)
                if details and details.report.id == self.id:
                    break
                snapshot = await self._fetch_failure_snapshot(error)
                if snapshot.report.status is Status.COMPLETED and snapshot.latest.close_failure:
                    raise  # An application's workflow failed after its transaction had completed.
            else:
                if _is_result_of_first_run(result) and (
                    is_waiting_from_start or await self._is_still_completed()
                ):
                    return self._deserialize_result(result)
                snapshot = await self.fetch_snapshot()
                is_unresolved = snapshot.is_earlier_run or snapshot.report.status.needs_person
                if workflow_id == self.id and not (is_unresolved or snapshot.was_interrupted):
                    check_has_result(snapshot.report)
                    run = snapshot.histories[0]
                    if run.parent_call and run.result:
                        result = wrap_json((await run.decode_result())[0])
                    return self._deserialize_result(result)
            # A reset or a recovery may have replaced the run that closed.
            is_closed = snapshot.latest.closed_at is not None
            if is_closed and snapshot.report.status is not Status.COMPLETED:
                raise _build_error(snapshot)
            workflow_id = snapshot.latest.workflow_id
        raise build_saga_error(details.report, details.cause.to_exception())

    async def _is_still_completed(self) -> bool:
        """Return whether no `compensate()` followed the completion. This reads no history."""
        run = None if self._run_id else await describe_workflow(self.client, self.id)
        # A reset or a reuse of the id may have followed the completion.
        if run is None or run.status is not WorkflowExecutionStatus.COMPLETED:
            return False
        return not await describe_workflow(self.client, get_recovery_id(self.id, run.run_id))

    async def _fetch_failure_snapshot(self, error: WorkflowFailureError) -> SagaSnapshot:
        may_be_rolled_back = getattr(error.cause, "type", None) == RolledBack.__name__
        if (
            (may_be_rolled_back or isinstance(error.cause, CancelledError))
            and not self._run_id
            and (snapshot := await fetch_rollback_snapshot(self.client, self.id))
        ):
            return snapshot
        return await self.fetch_snapshot()

    def _deserialize_result(self, result: object) -> R:
        value: R = self._result_type.deserialize(extract_json(result))
        return value

    async def _wait_for_workflow(self, workflow_id: str, wait_for_repair: bool) -> object:
        """Return the workflow's raw result. Unless `wait_for_repair`, raise if it is stuck."""
        run_id = self._run_id if workflow_id == self.id else None
        return await WorkflowWaiter(self.client, workflow_id, run_id).wait_for_result(
            None if wait_for_repair else self._raise_if_operator_is_needed
        )

    async def _raise_if_operator_is_needed(self) -> None:
        snapshot = await self.fetch_snapshot()
        report = snapshot.report
        if report.status.needs_person and (
            report.status is not Status.STUCK or is_waiting_for_operator(report)
        ):
            raise _build_error(snapshot)

    async def _measure_stored_size(self, data: Json) -> int:
        return await measure_stored_size(self.client.data_converter, [data])

    async def _wait_for_event(self, name: str) -> Json | None:
        while True:
            check_status = self._raise_if_operator_is_needed
            if data := await follow_run(self.client, self.id, self._run_id, name, check_status):
                return data
            # The run has closed. A new run, a reset or a recovery may have replaced it.
            snapshot = await self.fetch_snapshot()
            if data := get_event_value(snapshot, name):
                return data
            if snapshot.latest.closed_at is not None:
                if snapshot.report.status is Status.COMPLETED:
                    return None
                raise _build_error(snapshot)
            if snapshot.was_interrupted or snapshot.is_earlier_run:
                with suppress(WorkflowFailureError):
                    await self._wait_for_workflow(snapshot.latest.workflow_id, False)

    async def _send_update(self, request: UpdateRequest) -> UpdateReply:
        sender = UpdateSender(self.client, self.id, request)
        return await sender.fetch_reply(lambda: self._wait_for_workflow(self.id, False))

    async def _wait_for_start(self, timeout: float) -> None:
        # The server has no long poll for a workflow that does not exist.
        get_time, backoff = asyncio.get_running_loop().time, PollBackoff()
        deadline = get_time() + timeout
        while not await describe_workflow(self.client, self.id):
            if (remaining := deadline - get_time()) <= 0:
                raise NotFound(f"saga {self.id!r} was not started within {timeout:g} s")
            await backoff.sleep(remaining)

    async def _send_signal(self, name: str, data: Json, *, is_typed: bool) -> None:
        workflow = self._get_workflow(self.id)
        if message := await fetch_signal_error(self.client, self.id, name, data, is_typed=is_typed):
            raise Refused(message)
        try:
            await send_request(workflow.signal(name, wrap_json(data)))
        except WorkflowClosedError:
            status = (await self._fetch_latest_snapshot()).report.status
            raise Refused(
                f"saga {self.id!r} is {status}, so signal {name} was not delivered"
            ) from None

    async def _send_repair(self, request: RepairRequest) -> None:
        snapshot = (await self._fetch_snapshots(always_search=True))[0]
        await send_repair(self.client, snapshot, request)

    def _get_workflow(self, workflow_id: str) -> WorkflowHandle[Any, Any]:
        run_id = self._run_id if workflow_id == self.id else None
        return self.client.get_workflow_handle(workflow_id, run_id=run_id, result_type=RawValue)


def _is_result_of_first_run(result: object) -> bool:
    return isinstance(result, RawValue) and FIRST_RUN_METADATA_KEY in result.payload.metadata


def _build_error(snapshot: SagaSnapshot) -> Exception:
    cause = snapshot.cause.to_exception() if snapshot.cause else None
    return build_saga_error(snapshot.report, cause)
