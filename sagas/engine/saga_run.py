"""One run of a `@saga`: what it restores from the previous run, and passes to its successor.

The successor is the next run after `continue_as_new`, or the parent of a child saga.
"""

import hashlib
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic_core import to_json

from sagas.definitions.context_var import context_values
from sagas.definitions.errors import InvalidValue
from sagas.definitions.saga import SagaDefinition
from sagas.definitions.serialization import NULL, Json
from sagas.engine import limits
from sagas.engine.carried_state import ContinuedState
from sagas.engine.events import LockOwner, SavedStack, StackEntry
from sagas.engine.execution import SagaExecution
from sagas.engine.failures import unwrap_group
from sagas.engine.lifecycle import SagaResult
from sagas.engine.runtime import Runtime
from sagas.engine.saga_context import ContinueAsNew
from sagas.engine.saved_stack import build_entries, build_saga_entry, save_stack

_MAX_CARRIED_INPUT_BYTES = 64_000


@dataclass(slots=True)
class ParentCall:
    """The step call that started a child saga."""

    has_compensation: bool
    """Whether the parent may still roll back, and so compensate the child."""
    max_result_bytes: int
    lock_owners: list[LockOwner] | None = None


def hash_arguments(args: Sequence[Json]) -> str:
    return hashlib.blake2b(b",".join(args), digest_size=12).hexdigest()


class SagaRun:
    """Runs the body of `saga` with `args` in `execution`.

    Attributes:
        result: The body's result, if it has returned.
        keeps_final_entries: Whether to set `final_entries`, for a runtime that has no history.
        final_entries: What compensates the saga, once it has completed.
        saved_stack: Once the saga has completed, the stack for its parent, if it needs one.
        next_run: Once the run has closed to continue as new, the next arguments and state.
    """

    def __init__(
        self,
        runtime: Runtime,
        execution: SagaExecution,
        saga: SagaDefinition[..., Any],
        args: Sequence[Json],
        requested_at: float,
        state: ContinuedState | None = None,
        parent: ParentCall | None = None,
    ) -> None:
        self._runtime, self._execution, self._saga, self._args = runtime, execution, saga, args
        self._state, self._parent = state, parent
        self._requested_at = state.requested_at if state else requested_at
        self._context = context_values.get()
        self._next_args: list[Json] | None = None
        self.result: Json = NULL
        self.keeps_final_entries = False
        self.final_entries: list[StackEntry] | None = None
        self.saved_stack: SavedStack | None = None
        self.next_run: tuple[list[Json], ContinuedState] | None = None
        execution.root_context.signature = saga.signature
        execution.closer.save_state = self._save_state
        execution.updates.saga = saga
        if parent and parent.has_compensation and not saga.step.compensation_definition:
            execution.forbid_pivot(
                f"child saga {saga.name} cannot pass its pivot while its parent may roll back; add "
                f"@{saga.fn.__name__}.compensation, or run it as or after the parent's pivot"
            )

    async def execute(self, body: Callable[[], Awaitable[None]] | None = None) -> SagaResult:
        """Run until the close. `body` is for a runtime that wraps `call_body`."""
        on_open = self._restore_state if self._state else None
        result = await self._execution.execute_body(
            body or self.call_body, self._requested_at, on_open
        )
        if self.next_run:
            self.next_run[1].is_cancel_requested = self._runtime.is_cancel_requested()
        return result

    async def call_body(self) -> None:
        """Call the saga body. Invalid input or an invalid result raises `InvalidValue`."""
        saga, runtime = self._saga, self._runtime
        args, kwargs = saga.signature.deserialize_arguments(self._args)
        try:
            value = await runtime.bind_to_sandbox(saga.fn)(*args, **kwargs)
        except (ContinueAsNew, BaseExceptionGroup) as error:
            if not isinstance(request := unwrap_group(error), ContinueAsNew):
                raise
            # The next run's input also has the stack, and the first arguments as strings.
            state_size = runtime.get_stored_size([to_json(self._get_carried_args())])
            max_size = limits.MAX_PAYLOAD_BYTES - limits.MAX_CARRIED_STACK_BYTES - state_size
            self._check_size("the input of continue_as_new()", request.data, max(max_size, 0))
            self._next_args, self._execution.is_continuing = request.data, True
            self._execution.suspend_signal_waits()
            return
        result = saga.signature.result_type.serialize(value, runtime.uses_rule)
        max_size = limits.MAX_PAYLOAD_BYTES
        if self._parent and not self._execution.is_pivoted:
            max_size = min(max_size, self._parent.max_result_bytes)
        if saga.step.compensation_definition:
            # One payload holds both the result and the arguments for the saga's compensation.
            first_size = runtime.get_stored_size(self._get_first_args() or ())
            max_size = min(max_size, limits.MAX_PAYLOAD_BYTES - first_size)
        self._check_size(f"the result of {saga.name}", [result], max_size)
        self.result = result

    def _build_final_entries(self) -> list[StackEntry] | None:
        """Return what compensates the completed saga, or `None` if nothing can."""
        execution, args = self._execution, self._get_first_args()
        if (compensation := self._saga.step.compensation_definition) and args is not None:
            names, seed = (self._saga.name, compensation.name), self._runtime.seed
            return [
                build_saga_entry(
                    *names, seed, execution.keys.call_count + 1, args, self.result, self._context
                )
            ]
        is_final = execution.is_pivoted or execution.state.committed_count
        return None if is_final else build_entries(execution.get_pending_records())

    def _get_first_args(self) -> Sequence[Json] | None:
        if self._state is None:
            return self._args
        return None if self._state.args is None else [arg.encode() for arg in self._state.args]

    def _get_carried_args(self) -> list[str] | None:
        args = self._get_first_args()
        is_needed = self._saga.step.compensation_definition is not None
        if args is None or not (is_needed or sum(map(len, args)) <= _MAX_CARRIED_INPUT_BYTES):
            return None
        return [arg.decode() for arg in args]

    def _check_size(self, label: str, values: list[Json], max_size: int) -> None:
        if message := limits.get_size_error(label, self._runtime.get_stored_size(values), max_size):
            raise InvalidValue(message)

    def _restore_state(self) -> None:
        state, execution = self._state, self._execution
        assert state
        execution.keys.call_count = state.call_count
        execution.restorer.restore_stack(
            state.stack, is_pivoted=state.is_pivoted, committed_count=state.committed_count
        )
        execution.restorer.restore_events(state.published_events)
        execution.updates.replies = dict(state.update_replies)
        if state.is_cancel_requested:
            execution.cancel_saga()

    async def _save_state(self) -> bool:
        execution, children = self._execution, self._runtime.children
        if execution.is_rolling_back:  # It was cancelled after a transaction had committed.
            self._next_args, self.result = None, NULL
        if self._next_args is None:
            is_returned = bool(self._parent and self._parent.has_compensation)
            if is_returned or self.keeps_final_entries:
                self.final_entries = self._build_final_entries()
            if is_returned and self.final_entries is not None:
                max_size = limits.MAX_CHILD_STACK_BYTES
                self.saved_stack = await save_stack(children, self.final_entries, max_size)
                self.saved_stack.locks = execution.locks.save_locks()
                execution.locks.passes_to_parent = True
            return False
        entries = build_entries(execution.get_pending_records())
        state = ContinuedState(
            await save_stack(children, entries, limits.MAX_CARRIED_STACK_BYTES),
            execution.keys.call_count,
            self._requested_at,
            self._state.digest if self._state else hash_arguments(self._args),
            self._get_carried_args(),
            is_pivoted=execution.is_pivoted,
            published_events=list(execution.state.published_events.values()),
            update_replies=execution.updates.get_carried_replies(),
            committed_count=execution.state.committed_count,
        )
        state.stack.locks = execution.locks.save_locks()
        self.next_run = self._next_args, state
        return True
