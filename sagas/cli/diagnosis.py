"""The conditions that block a saga's progress, and the commands to suggest to an operator."""

from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any

from temporalio.api.enums.v1 import PendingActivityState, PendingWorkflowTaskState
from temporalio.client import Client

from sagas.cli.connection import ConnectionOptions
from sagas.cli.formatting import format_elapsed_time
from sagas.cli.pollers import ACTIVITY_QUEUE, WORKFLOW_QUEUE, format_no_pollers, list_pollers
from sagas.cli.ui_link import build_ui_url
from sagas.client.repair_targets import list_repair_targets
from sagas.definitions.errors import NeedsCodec
from sagas.definitions.report import Incident, Phase, RepairAction, Report, describe_lock_wait
from sagas.definitions.shell_commands import format_operator_command
from sagas.definitions.status import Status
from sagas.runtimes.temporal.history.child_problems import add_child_problems
from sagas.runtimes.temporal.history.exit_rules import get_recovery_error, may_have_pivoted
from sagas.runtimes.temporal.history.lookup import fetch_saga_snapshot
from sagas.runtimes.temporal.history.next_attempts import NextAttempt, read_next_attempts
from sagas.runtimes.temporal.history.snapshot import SagaSnapshot
from sagas.runtimes.temporal.history.values import add_recorded_values

_SCHEDULE_TO_START_THRESHOLD = timedelta(seconds=5)
_MAX_INCIDENTS_WITH_SUGGESTIONS = 3


@dataclass(frozen=True)
class Suggestion:
    """A shell command and when to run it. The field names are keys of the `--json` output."""

    when: str
    command: str


@dataclass(frozen=True)
class Diagnosis:
    report: Report
    task_queue: str
    url: str | None
    blockers: list[str]
    """A message for each condition that blocks progress, such as a task queue with no pollers."""
    suggestions: list[Suggestion]
    next_attempts: list[NextAttempt]
    retrying_calls: list[Incident]

    def to_dict(self) -> dict[str, Any]:
        """Return the object that `sagas show --json` prints."""
        return self.report.model_dump() | {
            "needs_person": self.report.needs_person,
            "acknowledged": self.report.acknowledged,
            "owed": [step.call for step in self.report.owed],
            "task_queue": self.task_queue,
            "url": self.url,
            "blocked_by": self.blockers,
            "next": self.suggestions,
            "next_attempts": self.next_attempts,
            "retrying": [call.model_dump() for call in self.retrying_calls],
        }


async def diagnose_saga(
    client: Client,
    connection: ConnectionOptions,
    saga_id: str,
    *,
    always_search: bool = False,
    include_values: bool = False,
) -> Diagnosis:
    """Read and diagnose saga `saga_id`. The suggested commands repeat `connection`'s options."""
    snapshot = await fetch_saga_snapshot(client, saga_id, always_search=always_search)
    if include_values:
        with suppress(NeedsCodec):  # A saga that has run no step is readable without its codec.
            await add_recorded_values(snapshot)
    unpolled_task_queues, delay_messages = await _inspect_task_queues(client, snapshot)
    blockers = [
        *map(format_no_pollers, unpolled_task_queues),
        *delay_messages,
        *_describe_paused_activities(snapshot),
        *await add_child_problems(client, snapshot),
        *(f"the saga awaits {describe_lock_wait(lock)}" for lock in snapshot.report.awaited_locks),
    ]
    is_interrupted = snapshot.report.status is Status.INTERRUPTED and snapshot.report.needs_person
    if is_interrupted and (refusal_reason := get_recovery_error(snapshot)):
        blockers.append(f"the saga cannot be recovered: {refusal_reason}")
    worker_suggestions = [
        Suggestion(
            f"Start a worker for task queue {task_queue!r}",
            format_operator_command("worker", "MODULE", *connection.to_arguments()),
        )
        for task_queue in unpolled_task_queues
    ]
    address, latest_run = client.service_client.config.target_host, snapshot.latest
    return Diagnosis(
        snapshot.report,
        latest_run.task_queue,
        build_ui_url(address, client.namespace, latest_run.workflow_id, latest_run.run_id),
        blockers,
        worker_suggestions + _suggest_commands(snapshot, connection),
        await read_next_attempts(snapshot),
        _list_retrying_calls(snapshot),
    )


def _list_retrying_calls(snapshot: SagaSnapshot) -> list[Incident]:
    targets = list_repair_targets(snapshot.report, snapshot.latest.events, snapshot.retrying_calls)
    return [target.incident for target in targets if target.retrying_call]


async def _inspect_task_queues(
    client: Client, snapshot: SagaSnapshot
) -> tuple[list[str], list[str]]:
    """Return the task queues with no pollers, and a message for each other one that is delayed."""
    if not snapshot.report.status.is_open or not snapshot.description:
        return [], []
    description, saga_task_queue = snapshot.description.raw_description, snapshot.latest.task_queue
    scheduled_times: dict[tuple[str, Any], datetime | None] = {
        (saga_task_queue, WORKFLOW_QUEUE): None
    }
    workflow_task = description.pending_workflow_task
    if (
        workflow_task.state == PendingWorkflowTaskState.PENDING_WORKFLOW_TASK_STATE_SCHEDULED
        and snapshot.report.status is not Status.BLOCKED
    ):
        scheduled_at = workflow_task.scheduled_time.ToDatetime(UTC)
        scheduled_times[saga_task_queue, WORKFLOW_QUEUE] = scheduled_at
    for activity in description.pending_activities:
        if activity.state == PendingActivityState.PENDING_ACTIVITY_STATE_SCHEDULED:
            task_queue = activity.activity_options.task_queue.name or saga_task_queue
            scheduled_at = activity.scheduled_time.ToDatetime(UTC)
            scheduled_times.setdefault((task_queue, ACTIVITY_QUEUE), scheduled_at)
    unpolled_task_queues, delay_messages = [], []
    for (task_queue, queue_type), scheduled_time in scheduled_times.items():
        if await list_pollers(client, task_queue, queue_type) == []:
            unpolled_task_queues.append(task_queue)
        elif scheduled_time and datetime.now(UTC) - scheduled_time > _SCHEDULE_TO_START_THRESHOLD:
            delay_messages.append(
                f"a task on task queue {task_queue!r} has not been started for "
                f"{format_elapsed_time(scheduled_time)}; "
                "the workers are busy, have just stopped, or run another version"
            )
    return list(dict.fromkeys(unpolled_task_queues)), delay_messages


def _describe_paused_activities(snapshot: SagaSnapshot) -> list[str]:
    if not snapshot.description:
        return []
    return [
        f"activity {activity.activity_type.name} is paused in Temporal"
        for activity in snapshot.description.raw_description.pending_activities
        if activity.paused
    ]


def _suggest_commands(snapshot: SagaSnapshot, connection: ConnectionOptions) -> list[Suggestion]:
    """Return the commands that apply to the status of the saga in `snapshot`."""
    report, connection_arguments = snapshot.report, connection.to_arguments()

    def format_command(verb: str, *options: str, arguments: tuple[str, ...] = ()) -> str:
        return format_operator_command(
            verb, report.id, *options, *connection_arguments, arguments=arguments
        )

    def suggest_repairs(incidents: list[Incident], *, has_retry: bool) -> list[Suggestion]:
        suggestions = []
        for incident in incidents[:_MAX_INCIDENTS_WITH_SUGGESTIONS]:
            call = str(incident.call or incident.name)
            call_option = ("--call", call) if len(incidents) > 1 else ()
            suggestions += [
                Suggestion(when, format_command(action, *options, *call_option))
                for action, when, options in _list_repairs(incident)
                if action in incident.actions and (has_retry or action is not RepairAction.RETRY)
            ]
        return suggestions

    match report.status:
        case Status.STUCK:
            suggestions = suggest_repairs(report.incidents, has_retry=True)
            when = "To close the saga without running more steps or compensations"
            return [*suggestions, Suggestion(when, format_command("abandon"))]
        case Status.BLOCKED:
            when = "The saga resumes when fixed code is deployed. To test a fix before deploying it"
            command = format_operator_command("replay", "MODULE", "--open", *connection_arguments)
            last_resort = Suggestion(
                "If the code cannot be fixed, to roll the saga back from its history",
                format_command("cancel", "--force"),
            )
            if may_have_pivoted(snapshot):
                last_resort = Suggestion(
                    "If the code cannot be fixed, to terminate the saga", format_command("abandon")
                )
            retry = Suggestion("To continue at once after the deploy", format_command("retry"))
            return [Suggestion(when, command), retry, last_resort]
        case Status.INTERRUPTED | Status.FAILED | Status.COMPENSATION_FAILED:
            conditions = {
                "recover": "To run the pending compensations",
                "resume": "To continue the saga from where it stopped",
                "acknowledge": "After you have corrected its side effects manually",
            }
            if report.status is not Status.INTERRUPTED or get_recovery_error(snapshot):
                del conditions["recover"]
            elif snapshot.has_recovery:
                del conditions["resume"]
            if snapshot.cause and snapshot.cause.type == "PartiallyApplied":
                conditions.pop("resume", None)
            exits = [Suggestion(when, format_command(verb)) for verb, when in conditions.items()]
            return [] if report.acknowledged else exits
    retry = Suggestion("To run the retrying calls now", format_command("retry"))
    repairs = [retry, *suggest_repairs(_list_retrying_calls(snapshot), has_retry=False)]
    holders = [
        Suggestion(
            "To inspect the lock's holder",
            format_operator_command("show", lock.holder, *connection_arguments),
        )
        for lock in report.awaited_locks
        if lock.holder
    ]
    return (
        repairs * bool(snapshot.retrying_calls)
        + holders
        + [
            Suggestion(
                f"The saga is waiting for signal {signal_name}",
                format_command("send", arguments=(signal_name, "JSON")),
            )
            for signal_name in dict.fromkeys(report.waiting_for)
        ]
    )


def _list_repairs(incident: Incident) -> list[tuple[RepairAction, str, tuple[str, ...]]]:
    """Return the action, the condition for using it and the options of each repair."""
    name = incident.name
    result_option = ("--result", "JSON") if incident.phase is Phase.STEP else ()
    resolve_condition = f"If {name} took effect, or you have completed it manually"
    if incident.phase is Phase.AUXILIARY:
        resolve_condition = "After you have reconciled the saga's side effects manually"
    return [
        (RepairAction.RETRY, f"To run {name} again after the cause is fixed", ()),
        (RepairAction.RESOLVE, resolve_condition, result_option),
        (RepairAction.REJECT, f"If {name} did not take effect", ()),
    ]
