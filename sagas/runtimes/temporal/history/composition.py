"""The JSON that relates runs: a child saga to its parent, and a run to the next one."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from sagas.definitions.serialization import Json
from sagas.engine.carried_state import ContinuedState
from sagas.engine.events import IncidentOpened, SavedStack
from sagas.engine.runtime import ChildState
from sagas.runtimes.temporal.history.schema import StoredType

_STATE_PREFIX = b'{"sagas.continued":'
_CHILD_STATE_PREFIX = b'{"sagas.state":'
_STACK_PREFIX, _RESULT_SEPARATOR = b'{"sagas.stack":', b',"sagas.result":'


@dataclass(slots=True)
class ChildIncident:
    """The signal by which the child `workflow_id` reports its first open incident to its parent."""

    workflow_id: str
    incident: IncidentOpened | None = None


@dataclass(slots=True)
class ChildQuery:
    """Asks for the state of the workflow `workflow_id`, on behalf of the call that has `key`."""

    workflow_id: str
    key: str | None = None
    """`None` if the workflow is not a saga."""
    should_cancel: bool = False
    saga_name: str | None = None
    digest: str | None = None
    """`saga_name` and the `digest` of the arguments are the call's, to detect a conflict."""


SAVED_STACK = StoredType(SavedStack)
CONTINUED_STATE = StoredType(ContinuedState)
CHILD_INCIDENT = StoredType(ChildIncident)
CHILD_QUERY = StoredType(ChildQuery)
CHILD_STATE = StoredType(ChildState)


def write_continued_input(args: Sequence[Json], state: ContinuedState) -> list[Json]:
    """Return the input of the run that continues with `args`."""
    return [*args, b"%b%b}" % (_STATE_PREFIX, CONTINUED_STATE.serialize(state))]


def read_continued_input(
    values: Sequence[Json], previous_run_id: str | None
) -> tuple[Sequence[Json], ContinuedState | None]:
    """Split the input of a run that follows `previous_run_id` into its arguments and its state."""
    if not (previous_run_id and values and values[-1].startswith(_STATE_PREFIX)):
        return values, None
    state = CONTINUED_STATE.deserialize(values[-1][len(_STATE_PREFIX) : -1])
    if state.stack.run_id == previous_run_id:
        return values[:-1], state
    # A workflow retry or a cron run repeats the input of the run before it, but is a new saga.
    return values[:-1] if state.args is None else [arg.encode() for arg in state.args], None


def add_cancellation(value: Json) -> Json:
    """Return the last input `value` of the next run with a cancellation, if it is the state."""
    if not value.startswith(_STATE_PREFIX):
        return value
    state = CONTINUED_STATE.deserialize(value[len(_STATE_PREFIX) : -1])
    return write_continued_input((), replace(state, is_cancel_requested=True))[0]


def write_child_state(state: ChildState) -> Json:
    """The result is not escaped, because that could double its size."""
    data, result = CHILD_STATE.serialize(replace(state, result=None)), state.result
    if result is None:
        return data
    return b"%b%b%b%b}" % (_CHILD_STATE_PREFIX, data, _RESULT_SEPARATOR, result.encode())


def read_child_state(data: Json) -> ChildState:
    if not data.startswith(_CHILD_STATE_PREFIX):
        return CHILD_STATE.deserialize(data)
    state, _, result = data[len(_CHILD_STATE_PREFIX) : -1].partition(_RESULT_SEPARATOR)
    return replace(CHILD_STATE.deserialize(state), result=result.decode())


def write_child_result(result: Json, stack: SavedStack | None) -> Json:
    """Return the workflow result of a saga, which includes `stack` if its parent needs it."""
    if stack is None:
        return result
    return b"%b%b%b%b}" % (_STACK_PREFIX, SAVED_STACK.serialize(stack), _RESULT_SEPARATOR, result)


def read_child_result(data: Json) -> tuple[Json, SavedStack | None]:
    """Reverse `write_child_result`, for a saga whose parent requested its stack."""
    if not data.startswith(_STACK_PREFIX):
        return data, None
    # The values in a stack are strings, so the quotes of a separator in one are escaped.
    stack, _, result = data[len(_STACK_PREFIX) : -1].partition(_RESULT_SEPARATOR)
    return result, SAVED_STACK.deserialize(stack)
