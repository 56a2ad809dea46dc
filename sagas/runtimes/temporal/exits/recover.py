"""Starts the recovery of an interrupted saga."""

from contextlib import suppress

from temporalio.client import Client
from temporalio.common import SearchAttributePair, TypedSearchAttributes, WorkflowIDReusePolicy
from temporalio.exceptions import WorkflowAlreadyStartedError

from sagas.definitions.errors import Refused
from sagas.definitions.saga_ids import get_recovery_id
from sagas.definitions.status import Status
from sagas.runtimes.temporal.context_propagation import create_client_with_saga_context
from sagas.runtimes.temporal.exits.lock import check_not_acknowledged, lock_run
from sagas.runtimes.temporal.history.exit_rules import get_recovery_error
from sagas.runtimes.temporal.history.names import RECOVERY_WORKFLOW
from sagas.runtimes.temporal.history.schema import RECOVERY_INPUT, RecoveryInput
from sagas.runtimes.temporal.history.search_attributes import SAGA_ATTRIBUTE
from sagas.runtimes.temporal.history.snapshot import SagaSnapshot
from sagas.runtimes.temporal.history.versions import fetch_versioning_override, unpin_if_unserved


def select_runs_to_recover(snapshots: list[SagaSnapshot]) -> list[SagaSnapshot]:
    """Return the runs that can be recovered or are being recovered, or else the closest match."""
    interrupted = [snapshot for snapshot in snapshots if snapshot.was_interrupted]
    recoverable = [
        snapshot
        for snapshot in interrupted
        if snapshot.report.status is Status.INTERRUPTED and not get_recovery_error(snapshot)
    ]
    in_progress = [snapshot for snapshot in interrupted if snapshot.report.status.is_open]
    return recoverable + in_progress or (interrupted or snapshots)[:1]


async def start_recovery(
    client: Client,
    snapshot: SagaSnapshot,
    operator: str,
    reason: str,
    *,
    is_resumption: bool = False,
) -> None:
    """Start a recovery of the run of `snapshot`, unless another operator has just done so."""
    saga_run, *recoveries = snapshot.histories
    if message := get_recovery_error(snapshot):
        raise Refused(f"saga {saga_run.workflow_id!r} cannot be recovered: {message}")
    request = RecoveryInput(
        saga_run.workflow_type,
        saga_run.workflow_id,
        saga_run.run_id,
        [recovery.run_id for recovery in recoveries],
        operator,
        reason,
        is_resumption,
    )
    recovery_id = get_recovery_id(request.saga_id, request.run_id)
    override = await fetch_versioning_override(client, request.saga_id, request.run_id)
    context_client = await create_client_with_saga_context(client, saga_run)
    async with lock_run(client, request.saga_id, request.run_id) as state:
        if state.run_id != request.run_id:
            raise Refused(f"another operator has just resumed saga {request.saga_id!r}")
        check_not_acknowledged(request.saga_id, "recover", is_acknowledged=state.is_acknowledged)
        # A compensation that the worker refused has left the saga completed.
        if state.latest.run_id != snapshot.latest.run_id and state.status is not Status.COMPLETED:
            return
        # Otherwise the namespace may lack the attribute, and the recovery sets it if it can.
        is_listed = state.latest.typed_search_attributes.get(SAGA_ATTRIBUTE) is not None
        pairs = [SearchAttributePair(SAGA_ATTRIBUTE, request.saga_name)] if is_listed else []
        # A successful recovery completes, so this reuse policy restarts only an unfinished one.
        with suppress(WorkflowAlreadyStartedError):
            await context_client.start_workflow(
                RECOVERY_WORKFLOW,
                RECOVERY_INPUT.to_payload(request),
                id=recovery_id,
                task_queue=state.latest.task_queue,
                id_reuse_policy=WorkflowIDReusePolicy.ALLOW_DUPLICATE_FAILED_ONLY,
                search_attributes=TypedSearchAttributes(pairs),
                versioning_override=override,
            )
    if override:
        await unpin_if_unserved(client, recovery_id)
