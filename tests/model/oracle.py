"""The guarantee, as a check of one saga's status against the ledger."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from sagas import Report, Status
from tests.model.ledger import Request, compute_effects
from tests.model.plans import Behavior, Case, Effect, Fault, NodeType, ValueType
from tests.model.values import create_argument, format_value

_ROLLED_BACK = (Status.COMPENSATED, Status.EXPIRED)


@dataclass
class Observation:
    """What the driver has done to a saga and read from it."""

    report: Report
    injected_faults: list[Fault] = field(default_factory=list)
    """Excludes the requests that were refused, or came after the saga had closed."""
    believed_effects: list[Effect] | None = None
    """The saga's result, if it has completed."""
    has_pivoted: bool = False
    """Whether any report since the last start of the saga id was after the pivot."""
    has_lost_task: bool = False
    """Whether a workflow task of the latest run failed or timed out."""


def find_violations(
    case: Case, observation: Observation, requests: Sequence[Request], *, is_listed: bool
) -> Iterator[str]:
    """Yield a message for each violation. `is_listed` is from `find(needs_person=True)`."""
    report, status = observation.report, observation.report.status
    yield from _check_arguments(case, requests)
    if is_listed:
        if not may_need_operator(case, observation):
            reasons = [report.cause, *(incident.reason for incident in report.incidents)]
            yield f"{status} and listed, without a harmful fault: {reasons}"
        # An earlier run of a reused id stays listed, whatever the status of the latest run.
        if status.needs_person or Fault.REUSE_ID in observation.injected_faults:
            return
    effects = Counter(compute_effects(requests))
    if status is Status.COMPLETED:
        if observation.injected_faults[-1:] == [Fault.COMPENSATE] and not report.pivoted:
            yield "COMPLETED, although compensate() was accepted"
        believed_effects = Counter(observation.believed_effects)
        if effects != believed_effects:
            yield (
                f"COMPLETED, but the ledger lacks {_format_effects(believed_effects - effects)} "
                f"and also has {_format_effects(effects - believed_effects)}"
            )
    elif status in _ROLLED_BACK:
        if effects:
            yield f"{status}, but the ledger has {_format_effects(effects)}"
        if observation.has_pivoted:
            yield f"{status}, but it had passed its pivot"
    else:
        yield f"{status} and not listed; waiting_for={report.waiting_for}"


def find_lock_overlaps(
    requests: Sequence[Request], other_requests: Iterable[Sequence[Request]]
) -> Iterator[str]:
    """Yield a message for each other holder of the lock whose requests overlap `requests`."""
    for others in filter(None, other_requests if requests else ()):
        (start, end), (other_start, other_end) = _get_interval(requests), _get_interval(others)
        if start < other_end and other_start < end:
            yield f"its requests overlap those of {others[0].saga_id}, under the same lock"


def _get_interval(requests: Sequence[Request]) -> tuple[float, float]:
    """A repeated request has no effect, and may come from an attempt that had timed out."""
    latest_first = sorted(requests, key=lambda request: -request.effective_at)
    times = {(item.key, item.is_compensation): item.effective_at for item in latest_first}
    return min(times.values()), max(times.values())


def _check_arguments(case: Case, requests: Sequence[Request]) -> Iterator[str]:
    arguments_by_key = defaultdict(set)
    for request in requests:
        arguments_by_key[request.key, request.node_id].add(request.argument)
    nodes_by_id = {node.id: node for node in case.plan.walk_nodes()}
    for (_, node_id), arguments in arguments_by_key.items():
        node = nodes_by_id[node_id]
        if len(arguments) > 1:
            yield f"the idempotency key of #{node_id} had several arguments: {sorted(arguments)}"
        elif node.value_type is not ValueType.DEFAULT_FACTORY:
            sent_value, (argument,) = format_value(create_argument(node)), arguments
            if sent_value not in argument:
                yield f"#{node_id} was sent {sent_value}, but received {argument}"


def may_need_operator(case: Case, observation: Observation) -> bool:
    """Return whether the plan or an injected fault justifies listing the saga."""
    report, faults = observation.report, observation.injected_faults
    if may_block(case, observation) or Fault.RESET in faults or Fault.REUSE_ID in faults:
        return True
    if report.status is Status.INTERRUPTED:
        return Fault.TERMINATE in faults and faults[-1] is not Fault.RECOVER
    if report.status is Status.BLOCKED:
        return False
    _, nodes_after_pivot = case.plan.split_at_pivot()
    if report.status is Status.FAILED:
        # A new run starts before its pivot, and its rollback leaves the earlier run's effects.
        return any(node.type is NodeType.CONTINUE_AS_NEW for node in nodes_after_pivot)
    is_rejected = any(node.behavior is Behavior.REJECT for node in nodes_after_pivot)
    return (is_rejected and report.pivoted) or _has_unavoidable_incident(case, observation)


def may_block(case: Case, observation: Observation) -> bool:
    """Return whether the saga's code is non-deterministic, invalid or changed incompatibly."""
    is_deployed = Fault.DEPLOY in observation.injected_faults
    nodes_before_pivot, _ = case.plan.split_at_pivot()
    return any(
        (node.code_change and is_deployed)
        or node.type is NodeType.RAW_ACTIVITY
        or node.value_type is ValueType.DEFAULT_FACTORY
        or (node.value_type is ValueType.TIMESTAMP and Fault.RESET in observation.injected_faults)
        for node in nodes_before_pivot
    )


def _has_unavoidable_incident(case: Case, observation: Observation) -> bool:
    """Return whether the saga is stuck in a way that any crash or a slow machine can cause."""
    report = observation.report
    if any(incident.call is None for incident in report.incidents):
        may_have_lost_task = (
            observation.has_lost_task or Fault.TERMINATE in observation.injected_faults
        )
        return case.schedule.is_local and may_have_lost_task
    # A rejection of the pivot step is not definite after a lost or timed-out attempt.
    is_pivot_step_rejected = any(
        node.type is NodeType.PIVOT and child.behavior is Behavior.REJECT
        for node in case.plan.nodes
        for child in node.children
    )
    is_retried = any(step.decides and step.attempts > 1 for step in report.steps)
    return is_pivot_step_rejected and (is_retried or observation.has_lost_task)


def _format_effects(effects: Counter[Effect]) -> str:
    return f"[{', '.join(map(str, effects.elements()))}]"
