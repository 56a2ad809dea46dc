"""The precondition check and the request of each operator command, for one saga."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from temporalio.client import Client

from sagas.cli.filters import Filters
from sagas.client.blocked import validate_blocked_abandon, validate_forced_cancel
from sagas.client.cancellation import request_cancellation, wait_for_cancellation
from sagas.client.find import Listed
from sagas.client.repair_targets import format_calls, match_targets
from sagas.client.repairs import list_snapshot_targets
from sagas.client.temporal_handle import TemporalHandle
from sagas.definitions.errors import Refused
from sagas.definitions.report import Incident, RepairAction, has_passed_own_pivot
from sagas.definitions.status import ROLLED_BACK, Status
from sagas.runtimes.temporal.exits.recover import select_runs_to_recover
from sagas.runtimes.temporal.exits.run_state import RunState
from sagas.runtimes.temporal.history.exit_rules import get_recovery_error
from sagas.runtimes.temporal.history.lookup import (
    fetch_latest_snapshot,
    fetch_saga_snapshot,
    fetch_saga_snapshots,
)
from sagas.runtimes.temporal.history.snapshot import SagaSnapshot

_CANCEL_OUTCOME_TIMEOUT = 3.0


class AlreadyApplied(Refused):
    """The requested operation has already finished or is in progress."""


class Command:
    """An operator command."""

    verb: str
    applicable_statuses: Collection[Status] = ()
    """The statuses that `--all` selects."""
    should_wait = False
    is_irreversible = True
    """Whether to prompt for confirmation before applying it to sagas that a filter selected."""
    is_always_confirmed = False
    """Whether to prompt for sagas that were selected by id too."""

    def complete_filters(self, filters: Filters) -> Filters:
        """Return `filters` with the operation's defaults."""
        return filters

    def needs_worker(self, snapshot: SagaSnapshot) -> bool:
        return False


class MetadataOperation(Command, ABC):
    """A command that decodes no payload, so it also applies to a saga that cannot be read."""

    @abstractmethod
    def select_runs(self, states: list[RunState], listed: Collection[Listed]) -> list[RunState]:
        """Return the runs to change, or raise `Refused`. `listed` is what a filter selected."""

    @abstractmethod
    async def change_run(self, client: Client, state: RunState, reason: str) -> None:
        """Apply the change. Raise `Refused` if the run has changed since `state`."""


class Operation(Command, ABC):
    """A command that reads the saga. `selected_by_id` is False if a filter selected that saga."""

    async def fetch_target(self, client: Client, saga_id: str) -> SagaSnapshot:
        """Return the snapshot of the run of `saga_id` that the operation applies to."""
        return await fetch_latest_snapshot(client, saga_id)

    @abstractmethod
    def plan_change(self, snapshot: SagaSnapshot, *, selected_by_id: bool) -> str:
        """Describe the change, such as "retry ship". Raise `Refused` if it does not apply."""

    @abstractmethod
    async def send_request(
        self,
        handle: TemporalHandle[Any],
        snapshot: SagaSnapshot,
        reason: str,
        *,
        selected_by_id: bool,
    ) -> None:
        """Apply the change. Raise `Refused` if the saga's state has changed since `snapshot`."""

    async def check_outcome(self, client: Client, snapshot: SagaSnapshot) -> None:
        """Raise `Refused` if a worker has refused the change. `snapshot` follows the wait."""


class RepairOperation(Operation):
    """`retry`, `resolve`, `reject` or `abandon`, of an incident, a retrying call or a block."""

    applicable_statuses: Collection[Status] = (Status.STUCK, Status.RUNNING, Status.COMPENSATING)

    def __init__(
        self, verb: str, call: str | None, should_wait: bool, args: tuple[Any, ...] = ()
    ) -> None:
        self.verb, self.should_wait = verb, should_wait
        self.is_irreversible = verb != RepairAction.RETRY
        self._call, self._args = call and call.strip(), args
        if verb in (RepairAction.RETRY, RepairAction.ABANDON) and not call:
            self.applicable_statuses = (*self.applicable_statuses, Status.BLOCKED)

    def complete_filters(self, filters: Filters) -> Filters:
        """An irreversible repair selects a saga that may still succeed only on request."""
        if filters.status or filters.overdue:
            return filters
        if self.is_irreversible:
            return replace(filters, status=[Status.STUCK])
        return replace(filters, needs_operator=True)

    async def fetch_target(self, client: Client, saga_id: str) -> SagaSnapshot:
        return await fetch_saga_snapshot(client, saga_id, always_search=True)

    def needs_worker(self, snapshot: SagaSnapshot) -> bool:
        return self.verb == RepairAction.RETRY or not self._is_for_workflow_task(snapshot)

    def plan_change(self, snapshot: SagaSnapshot, *, selected_by_id: bool) -> str:
        if not self._is_for_workflow_task(snapshot):
            incidents = self._select_incidents(snapshot, selected_by_id)
            return f"{self.verb} {', '.join(incident.name for incident in incidents)}"
        if self.verb == RepairAction.RETRY:
            return "retry the workflow task"
        validate_blocked_abandon(snapshot)
        return "terminate the workflow"

    async def send_request(
        self,
        handle: TemporalHandle[Any],
        snapshot: SagaSnapshot,
        reason: str,
        *,
        selected_by_id: bool,
    ) -> None:
        send_repair = getattr(handle, self.verb)
        if self._is_for_workflow_task(snapshot):
            await send_repair(reason=reason)
            return
        first_incident, *remaining_incidents = self._select_incidents(snapshot, selected_by_id)
        await send_repair(*self._args, reason=reason, incident=first_incident.id)
        for incident in remaining_incidents:
            with suppress(Refused):  # Another operator has repaired this incident.
                await send_repair(*self._args, reason=reason, incident=incident.id)

    def _is_for_workflow_task(self, snapshot: SagaSnapshot) -> bool:
        is_blocked = snapshot.report.status is Status.BLOCKED
        return is_blocked and Status.BLOCKED in self.applicable_statuses

    def _select_incidents(self, snapshot: SagaSnapshot, selected_by_id: bool) -> list[Incident]:
        """Return the incidents or the retrying calls that match `--call` and allow this repair."""
        targets, status = list_snapshot_targets(snapshot), snapshot.report.status
        if not targets:
            is_active = status in (Status.RUNNING, Status.COMPENSATING)
            requirement = "status STUCK or a call that is retrying" if is_active else "status STUCK"
            raise Refused(f"{self.verb} requires {requirement}, but the saga is {status}")
        calls, matches = format_calls(targets), match_targets(targets, self._call or None)
        if not matches:
            raise Refused(f"--call {self._call!r} is not a stuck call; pass one of {calls}")
        selected = [target.incident for target in matches]
        repairable = [incident for incident in selected if self.verb in incident.actions]
        if not repairable:
            allowed_actions = " or ".join(selected[0].actions)
            raise Refused(
                f"{self.verb} does not apply to {selected[0].name}; use {allowed_actions}"
            )
        if self.verb == RepairAction.ABANDON:
            return repairable[:1]
        state = "retrying" if matches[0].retrying_call else "stuck"
        if len(selected) > 1 and (self.is_irreversible or (selected_by_id and state == "stuck")):
            raise Refused(f"several calls are {state}; pass --call with one of {calls}")
        return repairable


class CancelOperation(Operation):
    verb = "cancel"
    applicable_statuses = (Status.PENDING, Status.RUNNING, Status.STUCK, Status.BLOCKED)
    _AFTER_PIVOT_MESSAGE = "the saga has passed its pivot, so it can only roll forward"

    def __init__(self, should_wait: bool) -> None:
        self.should_wait = should_wait

    def plan_change(self, snapshot: SagaSnapshot, *, selected_by_id: bool) -> str:
        report = snapshot.report
        if report.status in (Status.COMPENSATING, *ROLLED_BACK):
            raise AlreadyApplied(f"the saga is already {report.status}")
        if not report.status.is_open:
            raise Refused(f"cancel requires an open saga, but the saga is {report.status}")
        if has_passed_own_pivot(report):
            raise Refused(self._AFTER_PIVOT_MESSAGE)
        if report.undecided:
            return "cancel, unless its pivot step succeeds"
        if report.status is Status.BLOCKED:
            return "cancel once fixed code is deployed; --force rolls it back without that code"
        return "cancel"

    async def send_request(
        self,
        handle: TemporalHandle[Any],
        snapshot: SagaSnapshot,
        reason: str,
        *,
        selected_by_id: bool,
    ) -> None:
        client = handle.client
        await request_cancellation(client.get_workflow_handle(handle.id), snapshot, reason)
        # The request is durable, so it is accepted even if its outcome is not known yet.
        with suppress(TimeoutError):
            async with asyncio.timeout(None if self.should_wait else _CANCEL_OUTCOME_TIMEOUT):
                fetch_snapshot = partial(fetch_latest_snapshot, client, handle.id)
                if not await wait_for_cancellation(snapshot, fetch_snapshot):
                    raise Refused(
                        f"{self._AFTER_PIVOT_MESSAGE}, or an earlier run's steps stay applied"
                    )


class ForcedCancelOperation(Operation):
    verb = "cancel --force"
    applicable_statuses = (Status.BLOCKED,)
    is_always_confirmed = True

    def __init__(self, should_wait: bool) -> None:
        self.should_wait = should_wait

    def plan_change(self, snapshot: SagaSnapshot, *, selected_by_id: bool) -> str:
        report = snapshot.report
        has_recovery = snapshot.was_interrupted and not report.status.needs_person
        if has_recovery or report.status in ROLLED_BACK:
            raise AlreadyApplied(f"the saga is already {report.status}")
        validate_forced_cancel(snapshot)
        step_names = ", ".join(dict.fromkeys(step.name for step in report.owed))
        return f"terminate, compensating {step_names or 'no steps'}"

    async def send_request(
        self,
        handle: TemporalHandle[Any],
        snapshot: SagaSnapshot,
        reason: str,
        *,
        selected_by_id: bool,
    ) -> None:
        if not await handle.cancel(reason=reason, force=True):
            raise Refused("the saga has completed, or an earlier run's steps stay applied")


class RecoverOperation(Operation):
    verb = "recover"
    applicable_statuses = (Status.INTERRUPTED,)
    is_irreversible = False

    def __init__(self, should_wait: bool) -> None:
        self.should_wait = should_wait

    async def fetch_target(self, client: Client, saga_id: str) -> SagaSnapshot:
        snapshots = await fetch_saga_snapshots(client, saga_id, always_search=True)
        return select_runs_to_recover(snapshots)[0]

    def plan_change(self, snapshot: SagaSnapshot, *, selected_by_id: bool) -> str:
        report = snapshot.report
        if report.status is not Status.INTERRUPTED:
            if len(snapshot.histories) > 1 or report.status in ROLLED_BACK:
                raise AlreadyApplied(f"the saga is already {report.status}")
            raise Refused(f"recover requires status INTERRUPTED, but the saga is {report.status}")
        if refusal_reason := get_recovery_error(snapshot):
            raise Refused(f"the saga cannot be recovered: {refusal_reason}")
        step_names = ", ".join(dict.fromkeys(step.name for step in report.owed))
        return f"recover, compensating {step_names or 'no steps'}"

    async def send_request(
        self,
        handle: TemporalHandle[Any],
        snapshot: SagaSnapshot,
        reason: str,
        *,
        selected_by_id: bool,
    ) -> None:
        await handle.recover(reason=reason, wait=False)


class SignalOperation(Operation):
    verb = "send"

    def __init__(self, signal_name: str, value: object) -> None:
        self._signal_name, self._value = signal_name, value

    def plan_change(self, snapshot: SagaSnapshot, *, selected_by_id: bool) -> str:
        if snapshot.histories[0].closed_at is not None:
            raise Refused(f"the saga is {snapshot.report.status}, so it cannot receive a signal")
        return f"send {self._signal_name}"

    async def send_request(
        self,
        handle: TemporalHandle[Any],
        snapshot: SagaSnapshot,
        reason: str,
        *,
        selected_by_id: bool,
    ) -> None:
        await handle.send(self._signal_name, self._value)
