"""The causes that `sagas list` prints. They are read from histories, so no index stores them."""

import asyncio
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime

from temporalio.client import Client
from temporalio.service import RPCError

from sagas.cli.errors import to_command_error
from sagas.client.find import Listed
from sagas.definitions.errors import NeedsCodec, NotFound, Refused, Unreachable
from sagas.definitions.report import Report, StepState
from sagas.definitions.status import ROLLED_BACK, Status
from sagas.engine.events import to_datetime
from sagas.engine.failures import Failure
from sagas.runtimes.temporal.history.lookup import (
    fetch_latest_snapshot,
    fetch_run_snapshot,
    fetch_saga_snapshot,
)
from sagas.runtimes.temporal.history.reader import fetch_run_history
from sagas.runtimes.temporal.history.rollback_details import fetch_rollback_details
from sagas.runtimes.temporal.history.runs import CONCURRENT_HISTORY_READS
from sagas.runtimes.temporal.history.snapshot import SagaSnapshot, build_snapshot

MAX_OTHER_CAUSES = 100
_STATUSES_WITH_CAUSE = {Status.PENDING, Status.COMPENSATING, *ROLLED_BACK}
_STATUSES_IN_HISTORY = {
    Status.STUCK,
    Status.INTERRUPTED,
    Status.FAILED,
    Status.COMPENSATION_FAILED,
    *ROLLED_BACK,
}
"""The statuses whose cause does not depend on the workflow's description."""
_ERROR_TYPE = re.compile(r"[\w.]+(?=:|;|$)")


@dataclass(frozen=True)
class Cause:
    """Why a saga rolled back or makes no progress."""

    step: str | None = None
    """The step or compensation that failed."""
    error: str | None = None
    """The exception class, or a condition such as `no worker`. It has no exception message."""
    message: str | None = None
    may_have_pending_compensations: bool = False
    interrupted_at: datetime | None = None
    """When the saga's own run closed. With a recovery, its row has a later close time."""

    def __str__(self) -> str:
        return ": ".join(filter(None, [self.step, self.error]))


@dataclass
class CauseReader:
    """Reads causes with bounded concurrency. It reads the cause of a closed saga only once."""

    client: Client
    _closed_causes: dict[Listed, Cause] = field(default_factory=dict)

    async def read_causes(
        self, sagas: Sequence[Listed], max_other_count: int | None = MAX_OTHER_CAUSES
    ) -> list[Cause]:
        """Return a cause for each of `sagas`.

        Of the sagas that need no operator, only the first `max_other_count` that are pending or
        rolled back have one that is not empty.
        """
        others = [saga for saga in sagas if saga.status in _STATUSES_WITH_CAUSE]
        troubled = [saga for saga in sagas if saga.needs_person]
        causes = dict.fromkeys([*troubled, *others[:max_other_count]], Cause())
        remaining = iter(list(causes))

        async def read_remaining_causes() -> None:
            for saga in remaining:
                causes[saga] = self._closed_causes.get(saga) or await self._read_cause(saga)

        await asyncio.gather(*(read_remaining_causes() for _ in range(CONCURRENT_HISTORY_READS)))
        return [causes.get(saga, Cause()) for saga in sagas]

    async def _read_cause(self, saga: Listed) -> Cause:
        try:
            cause = await self._fetch_cause(saga)
        except (NotFound, Refused, Unreachable, RPCError) as error:
            # One unreadable history must not hide the list.
            label = "needs --codec" if isinstance(error, NeedsCodec) else "unreadable history"
            message = str(to_command_error(error))
            return Cause(None, label, message, may_have_pending_compensations=True)
        if saga.closed_at:
            self._closed_causes[saga] = cause
        return cause

    async def _fetch_cause(self, saga: Listed) -> Cause:
        if saga.status in ROLLED_BACK and not saga.earlier_run_id:
            with suppress(RPCError):  # A recovery may have outlived the saga's history.
                if details := await fetch_rollback_details(self.client, saga.id):
                    return _build_cause(details.report, details.cause, saga.closed_at)
        return _extract_cause(await self._fetch_snapshot(saga))

    async def _fetch_snapshot(self, saga: Listed) -> SagaSnapshot:
        if saga.earlier_run_id:
            return await fetch_run_snapshot(self.client, saga.id, saga.earlier_run_id)
        if saga.status in _STATUSES_IN_HISTORY:
            with suppress(NotFound):  # A recovery may have outlived the saga's history.
                snapshot = build_snapshot([await fetch_run_history(self.client, saga.id, "")])
                if _is_explained_by_own_history(saga, snapshot):
                    return snapshot
        snapshot = await fetch_latest_snapshot(self.client, saga.id)
        if saga.needs_person and not saga.closed_at and snapshot.latest.closed_at:
            # The row is the open recovery of an earlier run.
            return await fetch_saga_snapshot(self.client, saga.id, always_search=True)
        return snapshot


def _is_explained_by_own_history(saga: Listed, snapshot: SagaSnapshot) -> bool:
    """Return whether the row is of the run in `snapshot`, and no other workflow affects it."""
    run, report = snapshot.latest, snapshot.report
    # The row of a recovery or of another run has another start time.
    is_same_run = abs(saga.started_at.timestamp() - run.requested_at) < 0.001
    return (
        is_same_run
        and report.status is saga.status
        and not run.reset_base_run_ids
        and not any(incident.child for incident in report.incidents)
    )


def _extract_cause(snapshot: SagaSnapshot) -> Cause:
    report, closed_at = snapshot.report, snapshot.histories[0].closed_at
    if report.status.is_open and not snapshot.latest.events and not snapshot.latest.task_failure:
        due_at = snapshot.description.execution_time if snapshot.description else None
        if due_at and due_at > datetime.now(UTC):
            return Cause(None, "start delay", f"the saga starts at {due_at:%Y-%m-%d %H:%M:%S} UTC")
        reason = f"no worker on task queue {snapshot.latest.task_queue!r} has started the saga"
        return Cause(None, "no worker", reason)
    if report.status is Status.STUCK and report.incidents and not report.incidents[0].call:
        reason = report.incidents[0].reason
        return Cause(None, "unaccounted side effects", reason, bool(report.owed))
    return _build_cause(report, snapshot.cause, to_datetime(closed_at) if closed_at else None)


def _build_cause(report: Report, failure: Failure | None, closed_at: datetime | None) -> Cause:
    step, message = _find_failed_call(report)
    match = _ERROR_TYPE.match(message or "")
    error_type: str | None = match[0] if match else None
    if not error_type and failure:
        error_type = failure.type
    return Cause(
        step,
        error_type,
        message or report.cause,
        may_have_pending_compensations=bool(report.owed),
        interrupted_at=closed_at,
    )


def _find_failed_call(report: Report) -> tuple[str | None, str | None]:
    """Return the name and the error of the call that an operator should inspect first."""
    if report.status is Status.BLOCKED:
        return None, None
    if report.status is Status.INTERRUPTED:
        in_flight = (StepState.IN_DOUBT, StepState.UNDOING)
        for step in reversed(report.steps):
            if step.state in in_flight and (not step.finished_at or step.undo_started_at):
                return step.undo if step.state is StepState.UNDOING else step.name, None
        return None, None
    for incident in report.incidents:
        return incident.name, incident.reason
    for step in reversed(report.steps):
        if step.undo_error and step.state in (StepState.UNDOING, StepState.UNDO_FAILED):
            return step.undo, step.undo_error
    for step in reversed(report.steps):
        # The saga body may have handled a step's error, and failed later for another reason.
        must_succeed = (step.past_pivot or step.decides) and not report.cause
        is_retrying = step.state is StepState.RUNNING or must_succeed
        if step.error and (is_retrying or step.error in (report.cause or "")):
            return step.name, step.error
    return None, None
