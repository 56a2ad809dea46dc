"""Restores the compensation stack of an interrupted saga in a new execution."""

import asyncio
from collections.abc import Mapping
from typing import Any

from sagas.definitions.report import Phase, RepairAction
from sagas.definitions.saga_options import SagaSettings
from sagas.definitions.step import Step
from sagas.engine.confirmation import resolve_confirmation
from sagas.engine.events import StackEntry
from sagas.engine.incidents import IncidentManager
from sagas.engine.recorded_options import apply_options
from sagas.engine.scope import StepRecord


def restore_record(
    entry: StackEntry, steps: Mapping[str, Step[..., Any]], settings: SagaSettings, ended_at: float
) -> StepRecord:
    """Return the record for `entry`, with the compensation's code if `steps` has it."""
    step = steps.get(entry.name)
    compensation = step.compensation_definition if step else None
    record = StepRecord(
        apply_options(settings, entry.compensation.options, steps),
        entry.call_number,
        entry.name,
        entry.key,
        [arg.encode() for arg in entry.args],
        entry.compensation,
        compensation if compensation and compensation.name == entry.compensation.name else None,
        asyncio.get_running_loop().create_future(),
        entry.start_order,
        entry.finish_order,
        finished_at=ended_at,
        result=None if entry.result is None else entry.result.encode(),
        is_outcome_unknown=entry.result is None,
        # The history does not say how the attempts before the last one ended.
        was_interrupted=not entry.compensation_key and (entry.result is None or entry.attempts > 1),
        attempts=entry.attempts,
        saved_stack=entry.saved_stack,
    )
    record.args_size, record.result_size = sum(map(len, record.args)), len(record.result or b"")
    confirmation, spec = step.confirmation_definition if step else None, entry.compensation
    if step and confirmation and confirmation.name == spec.confirmation:
        record.confirmation = resolve_confirmation(step, record.settings, spec.task_queue)
    record.compensation_key = entry.compensation_key or record.compensation_key
    return record


def must_confirm_outcome(entry: StackEntry) -> bool:
    """Return whether `on_doubt="hold"` requires an operator before `entry` is compensated."""
    is_unresolved = entry.result is None and not entry.compensation_key
    return is_unresolved and entry.compensation.holds_unknown_outcome


async def confirm_outcome(incidents: IncidentManager, record: StepRecord) -> None:
    """Open an incident for the unknown outcome of `record`, and apply its repair."""
    compensation = record.compensation
    repair = await incidents.open_incident(
        record,
        Phase.STEP,
        "its outcome is unknown, and on_doubt='hold' requires an operator to resolve or reject it",
        None,
        [RepairAction.RESOLVE, RepairAction.REJECT, RepairAction.ABANDON],
        result_type=compensation.step.signature.result_type if compensation else None,
    )
    record.is_outcome_unknown = False
    if repair.action is RepairAction.RESOLVE:
        record.result = repair.result.encode()
