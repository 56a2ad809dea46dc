"""Compares a replay with its history.

Temporal's replay compares only the type and id of each activity. It does not detect different
arguments, a removed compensation, a renamed signal, or a pivot that moved across a local step or a
signal wait.
"""

import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from inspect import Parameter

from sagas.definitions.errors import InvalidValue
from sagas.definitions.report import Phase
from sagas.definitions.serialization import Json, Signature
from sagas.engine.events import CallStarted, Event, PivotPassed, SignalWait
from sagas.engine.state import SagaState


@dataclass(slots=True)
class TracedCall:
    """The first request of a step call."""

    event: CallStarted
    is_after_pivot: bool
    args: Sequence[Json] | None = None
    """`None` if the arguments are not recorded, or are already known to match."""
    signature: Signature | None = None
    """Set in the trace of a replay."""

    @property
    def position(self) -> str:
        if self.event.is_pivot_step:
            return "as the pivot step"
        return _describe_position(self.is_after_pivot)


@dataclass(slots=True)
class ExecutionTrace:
    """The calls, signal waits and pivots of one workflow run, over all of its transactions."""

    calls: dict[int, TracedCall] = field(default_factory=dict)
    waits: Counter[tuple[str, bool]] = field(default_factory=Counter)
    """The number of waits, by signal name and whether the wait began after the pivot."""
    pivot_count: int = 0
    is_format_1: bool = False
    """Whether the run began in format 1, in which a difference blocks only a rollback."""

    def add_event(self, event: Event, *, is_after_pivot: bool) -> None:
        match event:
            case CallStarted(phase=Phase.STEP) if event.call_number not in self.calls:
                self.calls[event.call_number] = TracedCall(event, is_after_pivot)
            case SignalWait(is_finished=False):
                # Concurrent tasks may store their events out of order, so format 2 records this.
                if event.is_after_pivot is not None:
                    is_after_pivot = event.is_after_pivot
                self.waits[event.signal, is_after_pivot] += 1
            case PivotPassed():
                self.pivot_count += 1


def build_trace(events: Iterable[Event]) -> ExecutionTrace:
    trace, state = ExecutionTrace(), SagaState()
    for event in events:
        trace.add_event(event, is_after_pivot=state.pivoted_at is not None)
        state.apply_event(event)
    return trace


def compute_call_digest(event: CallStarted, args: Iterable[Json]) -> str:
    """Hash a call. Equal digests prove that it is unchanged; different ones prove nothing."""
    parts = [event.key.encode(), b"%d" % (event.compensation is not None), *args]
    if event.confirmation:
        parts.append(event.confirmation.encode())
    return hashlib.blake2b(b"\0".join(parts), digest_size=8).hexdigest()


def find_divergence(recorded: ExecutionTrace, replayed: ExecutionTrace) -> str | None:
    """Describe the first difference, without values. `replayed` may continue past `recorded`."""
    return next(_iterate_divergences(recorded, replayed), None)


def _iterate_divergences(recorded: ExecutionTrace, replayed: ExecutionTrace) -> Iterator[str]:
    for number, call in sorted(recorded.calls.items()):
        yield from _compare_calls(
            call, replayed.calls.get(number), is_format_1=recorded.is_format_1
        )
    if recorded.pivot_count > replayed.pivot_count:
        yield "the pivot is passed in the history, but not in this code, which could roll back"
    # A renamed signal changes no side effect, so only the positions of the waits must match.
    missing_positions = _count_positions(recorded) - _count_positions(replayed)
    for signal, is_after_pivot in recorded.waits - replayed.waits:
        if missing_positions[is_after_pivot]:
            is_moved = _count_positions(replayed).total() >= _count_positions(recorded).total()
            replayed_position = _describe_position(not is_after_pivot) if is_moved else "not"
            yield (
                f"the saga waits for signal {signal} {_describe_position(is_after_pivot)} in the "
                f"history, but {replayed_position} in this code"
            )


def find_renamed_signals(recorded: ExecutionTrace, replayed: ExecutionTrace) -> dict[str, str]:
    """Describe, by recorded name, each signal wait that `replayed` has under another name."""
    return {
        old_name: f"the saga waits for signal {old_name} in the history, "
        f"but for {new_name} in this code"
        for (old_name, _), (new_name, _) in zip(
            recorded.waits - replayed.waits, replayed.waits - recorded.waits, strict=False
        )
    }


def _count_positions(trace: ExecutionTrace) -> Counter[bool]:
    return Counter(is_after_pivot for _, is_after_pivot in trace.waits.elements())


def _compare_calls(
    recorded: TracedCall, replayed: TracedCall | None, *, is_format_1: bool
) -> Iterator[str]:
    number, name, spec = (
        recorded.event.call_number,
        recorded.event.name,
        recorded.event.compensation,
    )
    label = f"call {number}, {name},"
    if replayed is None:
        yield f"call {number} is {name} in the history, but this code omits that call"
    elif replayed.event.name != name:
        yield f"call {number} is {name} in the history, but {replayed.event.name} in this code"
    elif replayed.event.key != recorded.event.key and replayed.position != recorded.position:
        # Concurrent events may be stored out of order, so the key, which hashes it, must agree.
        positions = f"{recorded.position} in the history, but {replayed.position} in this code"
        yield f"{label} runs {positions}"
    elif spec and not replayed.event.compensation:
        yield f"{label} has compensation {spec.name} in the history, but none in this code"
    elif not spec and (added := replayed.event.compensation):
        yield f"{label} has no compensation in the history, but has {added.name} in this code"
    elif recorded.event.confirmation != replayed.event.confirmation:
        old, new = (call.event.confirmation or "none" for call in (recorded, replayed))
        yield f"{label} has confirmation {old} in the history, but {new} in this code"
    elif recorded.args is not None and replayed.args is not None and replayed.signature:
        for parameter in find_changed_parameters(
            replayed.signature, recorded.args, replayed.args, has_format_1=is_format_1
        ):
            yield f"{label} has a different value for {parameter} in this code than in the history"


def find_changed_parameters(
    signature: Signature,
    recorded_args: Sequence[Json],
    args: Sequence[Json],
    *,
    has_format_1: bool | None = None,
) -> Iterator[str]:
    """Yield the parameters whose values differ. A new parameter that has its default does not."""
    for index, (parameter, value_type) in enumerate(
        zip(signature.parameters, signature.parameter_types, strict=True)
    ):
        try:
            if index < len(recorded_args):
                recorded = recorded_args[index]
            else:
                recorded = value_type.serialize(_get_default(parameter))
            is_same = value_type.are_equivalent(recorded, args[index], has_format_1=has_format_1)
        except InvalidValue:
            is_same = False
        if not is_same:
            yield f"argument {parameter.name}"
    if len(recorded_args) > len(args):
        yield f"argument {len(args) + 1}, which the step no longer takes,"


def _get_default(parameter: Parameter) -> object:
    if parameter.kind is Parameter.VAR_POSITIONAL:
        return ()
    if parameter.kind is Parameter.VAR_KEYWORD:
        return {}
    if parameter.default is Parameter.empty:
        raise InvalidValue(f"{parameter.name} has no default")
    return parameter.default


def _describe_position(is_after_pivot: bool) -> str:
    return "after the pivot" if is_after_pivot else "before the pivot"
