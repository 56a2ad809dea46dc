"""Selection of sagas by id or by filter, and concurrent application of an operation to them."""

import asyncio
import sys
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import typer
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from temporalio.client import Client, WorkflowExecutionStatus

from sagas.cli.bulk.exits import RequestRecoveryOperation
from sagas.cli.bulk.operations import (
    AlreadyApplied,
    MetadataOperation,
    Operation,
    RecoverOperation,
    SignalOperation,
)
from sagas.cli.bulk.options import BatchOptions
from sagas.cli.bulk.results import OperationResult, print_single_result, print_summary
from sagas.cli.connection import ConnectionOptions
from sagas.cli.errors import BadInputError, CommandError, to_command_error
from sagas.cli.exit_codes import ExitCode
from sagas.cli.filters import Filters
from sagas.cli.formatting import format_count
from sagas.cli.output import build_line, get_console, print_json
from sagas.cli.pollers import PollerCache
from sagas.client.find import Listed
from sagas.client.handle import UNTYPED, get_operator
from sagas.client.pollers import build_no_worker_error
from sagas.client.temporal_handle import TemporalHandle
from sagas.definitions.errors import NeedsCodec, NotFound, Refused, SagaError, Unreachable
from sagas.definitions.report import RepairAction
from sagas.runtimes.temporal.exits.run_state import RunState, fetch_run_state, fetch_run_states
from sagas.runtimes.temporal.history.names import get_recovery_request_id
from sagas.runtimes.temporal.history.runs import describe_workflow
from sagas.runtimes.temporal.history.snapshot import SagaSnapshot

# A repair waits for a running attempt, and `cancel --wait` for the pivot step,
# so each request needs a timeout.
_MIN_REQUEST_TIMEOUT = 45.0


async def run_batch(
    operation: Operation | MetadataOperation,
    batch: BatchOptions,
    filters: Filters,
    connection: ConnectionOptions,
    timeout: float,
) -> ExitCode:
    """Apply `operation` to `batch.ids` or to the sagas that match `filters`, and print the results.

    `timeout` is the total number of seconds to wait for the sagas to close.
    """
    uses_filters = batch.all or filters != Filters()
    if uses_filters == bool(batch.ids):
        problem = "takes ids or filters, not both" if uses_filters else "requires a saga selection"
        raise BadInputError(
            f"{operation.verb} {problem}; pass ids, --all, or a filter such as --saga"
        )
    # A signal has no reason field, so its reason is recorded in the client identity.
    signal_reason = batch.reason[:200] if isinstance(operation, SignalOperation) else ""
    identity = build_line(f"{get_operator()}: {signal_reason}".removesuffix(": ")).plain
    client = await connection.connect_client(identity=identity)
    listed: defaultdict[str, list[Listed]] = defaultdict(list)
    if uses_filters:
        selection = operation.complete_filters(filters)
        async for saga in selection.find_sagas(client, operation.applicable_statuses):
            if not saga.acknowledged:
                listed[saga.id].append(saga)
    saga_ids = batch.ids or list(listed)
    is_confirmed = (uses_filters and operation.is_irreversible) or operation.is_always_confirmed
    if saga_ids and is_confirmed and not (batch.dry_run or batch.yes):
        _confirm_change(f"{operation.verb} {format_count(len(saga_ids), 'saga')}")
    runner = _BatchRunner(client, operation, batch, timeout, listed)
    results = [OperationResult(saga_id) for saga_id in dict.fromkeys(saga_ids)]
    await runner.process_sagas(results)
    if batch.as_json:
        print_json(results)
    if uses_filters or len(results) > 1:
        print_summary(results, batch)
    else:
        was_awaited = bool(runner.awaited_results)
        await print_single_result(
            client, connection, results[0], was_awaited=was_awaited, as_json=batch.as_json
        )
    return runner.get_exit_code(results)


class _BatchRunner:
    """Applies one operation to many sagas, and updates each saga's `OperationResult` in place."""

    def __init__(
        self,
        client: Client,
        operation: Operation | MetadataOperation,
        batch: BatchOptions,
        timeout: float,
        listed: dict[str, list[Listed]],
    ) -> None:
        self._client, self._operation, self._batch = client, operation, batch
        self._selected_by_id = bool(batch.ids)
        self._pollers = PollerCache(client)
        self._deadline = time.monotonic() + timeout
        self._earlier_run_ids: dict[str, str] = {}
        self._listed = listed
        self._undecoded_runs: dict[str, RunState] = {}
        self.awaited_results: list[OperationResult] = []

    async def process_sagas(self, results: list[OperationResult]) -> None:
        """Send every request before waiting for any saga, so that a slow saga delays no request."""
        await self._run_concurrently(self._operation.verb, self._apply_operation, results)
        await self._run_concurrently("waiting", self._wait_for_saga, self.awaited_results)

    def get_exit_code(self, results: list[OperationResult]) -> ExitCode:
        if any(result.outcome == "failed" for result in results):
            return ExitCode.ERROR
        exit_codes = {
            ExitCode.from_status(result.status)
            for result in self.awaited_results
            if result.status and (self._selected_by_id or result.outcome != "skipped")
        }
        if ExitCode.NEEDS_OPERATOR in exit_codes and self._operation.verb != RepairAction.ABANDON:
            return ExitCode.NEEDS_OPERATOR
        return ExitCode.STILL_OPEN if ExitCode.STILL_OPEN in exit_codes else ExitCode.OK

    async def _run_concurrently(
        self,
        label: str,
        process_saga: Callable[[OperationResult], Awaitable[None]],
        results: list[OperationResult],
    ) -> None:
        """Call `process_saga` for each of `results`, under a progress bar titled `label`."""
        remaining = iter(results)
        columns = TextColumn(label), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
        stderr = get_console(is_stderr=True)
        is_hidden = not (results and stderr.is_interactive)

        async def process_remaining_sagas() -> None:
            for result in remaining:
                try:
                    await process_saga(result)
                except Exception as error:
                    # One unreadable saga must not prevent the repair of the others.
                    result.outcome = "failed"
                    result.detail = str(to_command_error(error) or repr(error))
                progress.advance(progress_task)

        with Progress(*columns, console=stderr, transient=True, disable=is_hidden) as progress:
            progress_task = progress.add_task(label, total=len(results))
            await asyncio.gather(
                *(process_remaining_sagas() for _ in range(self._batch.concurrency))
            )

    async def _apply_operation(self, result: OperationResult) -> None:
        if isinstance(self._operation, MetadataOperation):
            await self._apply_to_metadata(self._operation, result)
            return
        try:
            await self._apply_to_snapshot(self._operation, result)
        except NeedsCodec:
            if self._selected_by_id or not isinstance(self._operation, RecoverOperation):
                raise
            await self._apply_to_metadata(RequestRecoveryOperation(), result)

    async def _apply_to_metadata(
        self, operation: MetadataOperation, result: OperationResult
    ) -> None:
        try:
            states = await fetch_run_states(self._client, result.id)
            result.status = states[0].status
            runs = operation.select_runs(states, self._listed.get(result.id, ()))
            result.status, result.detail = runs[0].status, operation.verb
            if self._batch.dry_run:
                return
            for run in runs:
                await operation.change_run(self._client, run, self._batch.reason)
        except (Refused, NotFound) as error:
            if self._selected_by_id and not isinstance(error, AlreadyApplied):
                raise
            result.outcome, result.detail = "skipped", str(error)
            return
        result.outcome = "accepted"
        if self._operation.should_wait:
            self._undecoded_runs[result.id] = runs[0]
            self.awaited_results.append(result)

    async def _wait_for_undecoded_recovery(self, run: RunState, result: OperationResult) -> None:
        if not await self._pollers.has_worker(task_queue := run.latest.task_queue):
            result.detail += f"; the recovery starts when a worker polls task queue {task_queue!r}"
            return
        request_id, interval = get_recovery_request_id(run.saga_id, run.run_id), 0.1
        while True:
            request = await describe_workflow(self._client, request_id)
            if request and request.status is WorkflowExecutionStatus.FAILED:
                result.outcome = "skipped"
                result.detail = "its worker refused the recovery; pass --codec to see the reason"
                return
            result.status = (await fetch_run_state(self._client, run.saga_id, run.run_id)).status
            is_running = result.status.is_open and not result.status.needs_person
            is_starting = request is not None and request.close_time is None
            if not ((is_running or is_starting) and self._get_remaining_seconds()):
                return
            await asyncio.sleep(interval := min(interval * 2, 3))

    async def _apply_to_snapshot(self, operation: Operation, result: OperationResult) -> None:
        snapshot = await self._plan_operation(operation, result)
        if snapshot is None or self._batch.dry_run:
            return
        task_queue = snapshot.latest.task_queue
        if operation.needs_worker(snapshot) and not await self._pollers.has_worker(task_queue):
            raise build_no_worker_error(task_queue)
        handle = TemporalHandle[Any](self._client, result.id, UNTYPED)
        try:
            async with asyncio.timeout(max(self._get_remaining_seconds(), _MIN_REQUEST_TIMEOUT)):
                await operation.send_request(
                    handle, snapshot, self._batch.reason, selected_by_id=self._selected_by_id
                )
        except TimeoutError:
            raise Unreachable(
                f"the {operation.verb} request was sent, but timed out without a response"
            ) from None
        except Unreachable:
            self._pollers.unresponsive_task_queues.add(task_queue)
            raise
        except Refused:
            # Another operator may have applied the operation since it was planned.
            if await self._plan_operation(operation, result):
                raise
            return
        result.outcome = "accepted"
        await self._track_status(result)

    async def _plan_operation(
        self, operation: Operation, result: OperationResult
    ) -> SagaSnapshot | None:
        """Return the saga's snapshot if the operation applies to it, or None if it is skipped.

        A saga that the operation does not apply to is skipped if a filter selected it or the
        operation was already applied. Otherwise the error is raised.
        """
        snapshot = None
        try:
            snapshot = await operation.fetch_target(self._client, result.id)
            if snapshot.is_earlier_run:
                self._earlier_run_ids[result.id] = snapshot.histories[0].run_id
            result.status = snapshot.report.status
            result.detail = operation.plan_change(snapshot, selected_by_id=self._selected_by_id)
        except (Refused, NotFound) as error:
            is_unreadable = snapshot is None and isinstance(error, Refused)
            if is_unreadable or (self._selected_by_id and not isinstance(error, AlreadyApplied)):
                raise
            result.outcome, result.detail = "skipped", str(error)
            if self._selected_by_id and not self._batch.dry_run:
                await self._track_status(result)
            return None
        return snapshot

    async def _track_status(self, result: OperationResult) -> None:
        """Queue `result` for the waiting phase or, if there is none, refresh its status."""
        if self._operation.should_wait:
            self.awaited_results.append(result)
        else:
            result.status = (await self._get_target_handle(result.id).report()).status

    async def _wait_for_saga(self, result: OperationResult) -> None:
        if run := self._undecoded_runs.get(result.id):
            await self._wait_for_undecoded_recovery(run, result)
            return
        handle = self._get_target_handle(result.id)
        snapshot = await handle.fetch_snapshot()
        if snapshot.report.status.is_open:
            if await self._pollers.has_worker(task_queue := snapshot.latest.task_queue):
                with suppress(SagaError, TimeoutError):
                    await handle.result(self._get_remaining_seconds())
            else:
                result.detail += f"; the saga resumes when a worker polls task queue {task_queue!r}"
            snapshot = await handle.fetch_snapshot()
        result.status = snapshot.report.status
        try:
            if isinstance(self._operation, Operation):
                await self._operation.check_outcome(self._client, snapshot)
        except Refused as error:
            if self._selected_by_id:
                raise
            result.outcome, result.detail = "skipped", str(error)

    def _get_target_handle(self, saga_id: str) -> TemporalHandle[Any]:
        """Return a handle that does not wait for a later run than the one that was changed."""
        return TemporalHandle(self._client, saga_id, UNTYPED, self._earlier_run_ids.get(saga_id))

    def _get_remaining_seconds(self) -> float:
        return max(self._deadline - time.monotonic(), 0)


def _confirm_change(description: str) -> None:
    """Prompt for confirmation of the change in `description`, such as "abandon 3 sagas"."""
    if not sys.stdin.isatty():
        raise BadInputError(
            f"this command would irreversibly {description}; "
            "preview it with --dry-run, then confirm it with --yes"
        )
    if not typer.confirm(f"This command will irreversibly {description}. Continue?", err=True):
        raise CommandError("the change was not confirmed, so nothing was changed")
