"""The invariants that the trace and the report of every plan must satisfy.

Each `check_*` function takes a `Trace` and yields a message for each violation.
"""

import asyncio
import math

from sagas import Status, StepError, StepState

BLOCK_NODE_TYPES = ("savepoint", "nested", "pivot saga")
ROLLED_BACK_STATUSES = (Status.COMPENSATED, Status.EXPIRED)


def assert_invariants(run, report, *, has_exact_timing, may_repeat_calls=False):
    """Raise `AssertionError` for the first invariant that `run` and its final `report` violate.

    `has_exact_timing` is True if the saga body observes a cancellation or its deadline with no
    delay. `may_repeat_calls` is True if a lost workflow task may have run local activities, whose
    repetition makes the trace of the attempts ambiguous.
    """
    __tracebackhide__ = True
    trace = Trace(run, report, has_exact_timing)
    for check_invariant in FINAL_STATE_CHECKS if may_repeat_calls else INVARIANT_CHECKS:
        for violation in check_invariant(trace):
            log = "\n".join(run.log_lines)
            raise AssertionError(
                f"{check_invariant.__name__}: {violation}\n{run.plan!r}\n{log}\n"
                f"{report.status}: {report.cause}"
            )


class Trace:
    """Queries over the events of a `PlanRun`. An index is an event's sequence number."""

    def __init__(self, run, report, has_exact_timing):
        self.run, self.report, self.plan = run, report, run.plan
        self.has_exact_timing = has_exact_timing
        nodes = list(self.plan.root.iter_nodes())
        self.nodes = {node.id: node for node in nodes}
        self.step_ids = [node.id for node in nodes if node.node_type == "step"]
        self.pivot_ids = [node.id for node in nodes if node.node_type.startswith("pivot")]
        self.block_members = {
            block.id: {member.id for member in block.iter_nodes()}
            for block in nodes
            if block.node_type in BLOCK_NODE_TYPES
        }
        self.remaining_effect_ids = set(run.effects.values())
        self.pivot_index = min(
            (self.get_first_index("pivot returned", pivot_id) for pivot_id in self.pivot_ids),
            default=math.inf,
        )
        self.step_reports = {
            run.node_ids_by_key[step.key]: step
            for step in report.steps
            if step.key in run.node_ids_by_key
        }

    def get_events(self, name, node_id=0):
        return self.run.events.get((name, node_id), [])

    def get_indexes(self, name, node_id=0):
        return [event.sequence_number for event in self.get_events(name, node_id)]

    def get_first_index(self, name, node_id=0):
        """Return the index of the first `name` event of `node_id`, or infinity if there is none."""
        return next(iter(self.get_indexes(name, node_id)), math.inf)

    def has_event(self, name, node_id=0):
        return bool(self.get_events(name, node_id))

    def has_event_after(self, name, node_id, index):
        return any(event_index > index for event_index in self.get_indexes(name, node_id))

    def get_error(self, name, node_id=0):
        """Return the exception of the `<name> raised` event of `node_id`, or `None`."""
        return next((event.detail for event in self.get_events(f"{name} raised", node_id)), None)

    def has_effect_at(self, step_id, index):
        """Return whether the effect of `step_id` existed just before the event at `index`."""
        changes = [
            (event_index, name)
            for name in ("effect applied", "effect compensated", "effect deleted")
            for event_index in self.get_indexes(name, step_id)
            if event_index < index
        ]
        return max(changes, default=(0, ""))[1] == "effect applied"

    def is_running_at(self, step_id, index, prefix="attempt"):
        """Return whether `step_id` had a `<prefix> started` event with no end before `index`."""
        start_count, end_count = (
            sum(event_index < index for event_index in self.get_indexes(name, step_id))
            for name in (f"{prefix} started", f"{prefix} ended")
        )
        return start_count > end_count

    def is_in_flight_at(self, step_id, index):
        """Return whether `step_id` or its compensation was running just before `index`."""
        return self.is_running_at(step_id, index) or self.is_running_at(
            step_id, index, "compensation"
        )

    def is_committed(self, step_id):
        """Return whether `step_id` is the pivot step or ran after the pivot."""
        step = self.step_reports.get(step_id)
        return step is not None and (step.past_pivot or step.decides)

    def get_enclosing_blocks(self, step_id):
        """Return the ids of the savepoints and nested sagas around `step_id`, innermost first."""
        return [
            block_id
            for block_id, member_ids in reversed(self.block_members.items())
            if step_id in member_ids
        ]

    def get_failed_blocks(self, step_id):
        """Return the enclosing blocks of `step_id` that raised an exception, innermost first."""
        block_ids = self.get_enclosing_blocks(step_id)
        return [block_id for block_id in block_ids if self.has_event("block raised", block_id)]

    @property
    def is_abandoned(self):
        return any(self.has_event("operator abandon", step_id) for step_id in self.step_ids)


def check_final_status_has_valid_cause(trace):
    status = trace.report.status
    if status is Status.BLOCKED or (status is Status.FAILED and not trace.is_abandoned):
        has_body_exited = trace.has_event("body raised") or trace.has_event("body returned")
        # The history lacks a local pivot step for as long as its workflow task fails.
        is_pivoted = trace.report.pivoted or (
            status is Status.BLOCKED and trace.pivot_index < math.inf
        )
        if not (is_pivoted and has_body_exited):
            yield f"status {status} requires an exception after the pivot"
    elif status.is_open or (status.needs_person and not trace.is_abandoned):
        yield f"the saga must complete or roll back, but its status is {status}"


def check_rollback_leaves_no_effects(trace):
    if trace.report.status in ROLLED_BACK_STATUSES:
        if trace.remaining_effect_ids:
            yield f"the effects of steps {trace.remaining_effect_ids} remain"
        if trace.report.owed or trace.report.pivoted or trace.pivot_index < math.inf:
            yield "the saga passed the pivot or has a pending compensation"


def check_completed_saga_keeps_only_effects_of_returned_steps(trace):
    if trace.report.status is not Status.COMPLETED:
        return
    if not trace.has_event("body returned"):
        yield "the saga body did not return"
    for step_id in trace.step_ids:
        has_returned = trace.has_event("step returned", step_id)
        has_effect = step_id in trace.remaining_effect_ids
        failed_blocks = trace.get_failed_blocks(step_id)
        if trace.nodes[step_id].option == "read_only" or (failed_blocks and trace.report.pivoted):
            continue
        if has_effect != (has_returned and not failed_blocks) and not (
            trace.is_committed(step_id) and has_effect and trace.has_event("step raised", step_id)
        ):
            yield f"step {step_id}: {has_effect=}, {has_returned=}, {failed_blocks=}"
    for block_id, member_ids in trace.block_members.items():
        exit_index = min(
            trace.get_first_index("block returned", block_id),
            trace.get_first_index("block raised", block_id),
        )
        if exit_index > trace.get_first_index("closed") and member_ids & trace.remaining_effect_ids:
            yield f"block {block_id} was unfinished at close, and its effects remain"
    if len(trace.remaining_effect_ids) != len(trace.run.effects):
        yield "a step took effect under two idempotency keys"


def check_failed_step_leaves_no_effect(trace):
    for step_id in trace.step_ids:
        has_raised = (
            isinstance(trace.get_error("step", step_id), StepError) and not trace.is_abandoned
        )
        # Node ids are in pre-order, so the only child of a "pivot step" node has the next id.
        is_pivot_step = trace.nodes[step_id - 1].node_type == "pivot step"
        if is_pivot_step and not trace.has_event("attempt started", step_id):
            continue
        raise_index = trace.get_first_index("step raised", step_id)
        if has_raised and trace.has_effect_at(step_id, raise_index):
            yield f"the effect of step {step_id} existed when its exception reached the saga body"


def check_failed_block_leaves_no_effects(trace):
    for block_id, member_ids in trace.block_members.items():
        error = trace.get_error("block", block_id)
        if error is None or trace.report.pivoted or trace.is_abandoned:
            continue
        # When an outer scope rolls back, the block's steps are compensated in that scope's order.
        if isinstance(error, asyncio.CancelledError) or trace.report.status in ROLLED_BACK_STATUSES:
            continue
        raise_index = trace.get_first_index("block raised", block_id)
        if active_ids := [
            step_id
            for step_id in member_ids
            if trace.has_effect_at(step_id, raise_index)
            or trace.is_running_at(step_id, raise_index)
        ]:
            yield f"block {block_id} raised while steps {active_ids} had effects or were running"


def check_only_possible_effects_are_compensated_once(trace):
    for step_id in trace.step_ids:
        node, compensations = (
            trace.nodes[step_id],
            trace.get_events("compensation started", step_id),
        )
        is_definite_failure = node.fault == "reject" and isinstance(
            trace.get_error("step", step_id), StepError
        )
        if compensations and (
            is_definite_failure or node.option == "read_only" or trace.is_committed(step_id)
        ):
            yield f"step {step_id} was compensated, but needed no compensation"
        if len(trace.get_events("effect compensated", step_id)) > 1:
            yield f"step {step_id} was compensated twice"
        if trace.has_event("step returned", step_id) and any(
            event.detail != step_id for event in compensations
        ):
            yield f"the compensation of step {step_id} did not receive the step's result"
        if compensations and trace.has_event_after(
            "attempt ended", step_id, compensations[0].sequence_number
        ):
            yield f"the compensation of step {step_id} started before an attempt ended"


def check_steps_are_compensated_in_reverse_order(trace):
    for step_id in trace.step_ids:
        start_index = trace.get_first_index("compensation started", step_id)
        if start_index == math.inf or trace.plan.keep_compensating:
            continue
        block_ids = trace.get_enclosing_blocks(step_id)
        rollback_block_ids = [
            block_id
            for block_id in block_ids
            if trace.get_first_index("block body raised", block_id) < start_index
        ]
        # A nested saga that is passed to `pivot` can also fail after its body has returned.
        rollback_block_ids = rollback_block_ids or [
            block_id for block_id in block_ids if trace.nodes[block_id].node_type == "pivot saga"
        ]
        scope_ids = (
            trace.block_members[rollback_block_ids[0]] if rollback_block_ids else trace.step_ids
        )
        return_index = trace.get_first_index("step returned", step_id)
        for later_id in scope_ids:
            is_later = return_index < trace.get_first_index("step called", later_id) < math.inf
            if is_later and (
                trace.has_effect_at(later_id, start_index)
                or trace.is_in_flight_at(later_id, start_index)
            ):
                yield f"step {step_id} was compensated before the later step {later_id}"


def check_nothing_is_in_flight_at_close(trace):
    if trace.report.status.is_open:
        return
    close_index = trace.get_first_index("closed")
    for step_id in trace.step_ids:
        if any(
            trace.has_event_after(name, step_id, close_index)
            for name in ("attempt ended", "compensation ended")
        ):
            yield f"step {step_id} ran after the saga closed"
        if trace.is_in_flight_at(step_id, math.inf):
            yield f"step {step_id} never ended"


def check_pivot_waits_for_steps_and_ends_compensation(trace):
    pivot_step_indexes = [
        trace.get_first_index("attempt started", step_id)
        for step_id, step in trace.step_reports.items()
        if step.decides
    ]
    for step_id in trace.step_ids:
        if trace.has_event_after("compensation ended", step_id, trace.pivot_index):
            yield f"step {step_id} was compensated after the pivot"
        if trace.is_committed(step_id):
            continue
        for index in [trace.pivot_index, *pivot_step_indexes]:
            if index < math.inf and trace.is_in_flight_at(step_id, index):
                yield f"step {step_id} was in flight at the pivot"
    if trace.pivot_index < math.inf and not trace.report.pivoted:
        yield "the pivot was passed, but report.pivoted is False"


def check_committed_steps_have_known_outcomes(trace):
    for step_id, step in trace.step_reports.items():
        has_unknown_outcome = step.state in (StepState.IN_DOUBT, StepState.RUNNING)
        must_finish = trace.is_committed(step_id) and trace.nodes[step_id].option != "read_only"
        if must_finish and has_unknown_outcome and not trace.report.status.needs_person:
            yield f"step {step_id} was left with an unknown outcome"


def check_cancellation_and_deadline_are_not_lost(trace):
    # A saga can still roll back until it calls `pivot` or its body returns.
    commit_events = [
        *(trace.get_events("pivot called", pivot_id) for pivot_id in trace.pivot_ids),
        trace.get_events("body returned"),
    ]
    first_commit = min(
        (events[0] for events in commit_events if events),
        key=lambda event: event.sequence_number,
        default=None,
    )
    cancel_index, body_starts = trace.get_first_index("cancelled"), trace.get_events("body called")
    has_committed = trace.report.status is Status.COMPLETED or trace.report.pivoted
    if has_committed and first_commit and trace.has_exact_timing:
        has_expired = (
            trace.plan.deadline
            and body_starts
            and first_commit.time
            > body_starts[0].time + trace.plan.deadline * trace.run.seconds_per_unit
        )
        if has_expired or cancel_index < first_commit.sequence_number:
            yield "the saga completed or passed the pivot after a cancellation or its deadline"
    if trace.has_exact_timing and not trace.report.pivoted:
        started_ids = [
            step_id
            for step_id in trace.step_ids
            if cancel_index < trace.get_first_index("step called", step_id) < math.inf
            and trace.has_event("attempt started", step_id)
            and not trace.is_committed(step_id)
        ]
        if started_ids:
            yield f"steps {started_ids} started after the cancellation"
    if trace.report.status is Status.EXPIRED and not trace.plan.deadline:
        yield "the saga is EXPIRED, but has no deadline"


def check_compensations_are_not_interrupted(trace):
    if trace.is_abandoned:
        return
    for step_id in trace.step_ids:
        attempt_count = len(trace.get_events("compensation started", step_id))
        if trace.nodes[step_id].compensation_fault is None and attempt_count > 1:
            yield f"the compensation of step {step_id} was restarted"
        if attempt_count and not trace.has_event("effect compensated", step_id):
            yield f"the compensation of step {step_id} did not finish"


def check_report_matches_trace(trace):
    if trace.report.status.needs_person:
        return
    for step_id in trace.step_ids:
        step = trace.step_reports.get(step_id)
        if step is None:
            if trace.has_event("attempt started", step_id):
                yield f"step {step_id} is missing from the report"
        elif (step.state is StepState.UNDONE) != trace.has_event("effect compensated", step_id):
            yield f"step {step_id} is reported as {step.state}, which contradicts the trace"


FINAL_STATE_CHECKS = [
    check_final_status_has_valid_cause,
    check_rollback_leaves_no_effects,
    check_completed_saga_keeps_only_effects_of_returned_steps,
    check_committed_steps_have_known_outcomes,
    check_report_matches_trace,
]
INVARIANT_CHECKS = [
    *FINAL_STATE_CHECKS,
    check_failed_step_leaves_no_effect,
    check_failed_block_leaves_no_effects,
    check_only_possible_effects_are_compensated_once,
    check_steps_are_compensated_in_reverse_order,
    check_nothing_is_in_flight_at_close,
    check_pivot_waits_for_steps_and_ends_compensation,
    check_cancellation_and_deadline_are_not_lost,
    check_compensations_are_not_interrupted,
]
