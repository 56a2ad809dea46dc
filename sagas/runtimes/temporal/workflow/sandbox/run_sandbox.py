"""The sandbox of one workflow run: its module copies, and the decision to block it."""

import asyncio
import inspect
from collections.abc import Callable
from functools import wraps
from types import FunctionType
from typing import Any, NoReturn
from weakref import WeakSet

from temporalio import workflow
from temporalio.worker.workflow_sandbox import RestrictedWorkflowAccessError

from sagas.definitions.references import find_references
from sagas.definitions.saga import SagaDefinition
from sagas.definitions.step import Step
from sagas.engine.failures import Blocked
from sagas.runtimes.temporal.workflow.closing import fail_workflow_task
from sagas.runtimes.temporal.workflow.sandbox.module_copies import (
    ModuleCopies,
    get_global_factories,
)
from sagas.runtimes.temporal.workflow.sandbox.mutated_globals import register_mutated_globals

_SANDBOX_ATTRIBUTE = "__sagas_sandbox__"
_FIXES_BY_PREFIX = {
    "uuid.": "use sagas.uuid4()",
    "random.": "use workflow.random()",
    "time.sleep": "use asyncio.sleep()",
    "time.": "use sagas.now()",
    "datetime.": "use sagas.now()",
    "asyncio.": "use the function of the same name in temporalio.workflow",
    "": "pass the value in the saga's input",
}
_dispatchers: WeakSet[Any] = WeakSet()


class RunSandbox:
    """Binds functions to the current workflow run, and blocks it after a restricted call.

    Args:
        is_format_1: Returns whether the run is known to have begun in format 1.
    """

    def __init__(self, is_format_1: Callable[[], bool]) -> None:
        self.module_copies = ModuleCopies()
        self._is_format_1 = is_format_1
        setattr(workflow.instance(), _SANDBOX_ATTRIBUTE, self)

    def bind_function(self, fn: Any) -> Any:
        """Return the async function `fn`, bound to this run's module copies."""
        bound = self.module_copies.bind_function(fn)

        async def call_bound(*args: object, **kwargs: object) -> object:
            try:
                return await bound(*args, **kwargs)
            except RestrictedWorkflowAccessError as error:
                if self.should_block():  # The SDK's message suggests a fix that does not apply.
                    self.block_run(error.qualified_name.removesuffix(".__call__"), "the saga")
                raise

        return call_bound

    def should_block(self) -> bool:
        """Return whether a restricted call blocks the run. Format 1 recorded such calls."""
        return not (workflow.unsafe.is_replaying() or self._is_format_1())

    def block_run(self, name: str, origin: str) -> NoReturn:
        """Fail the workflow task, even if the caller suppresses the exception.

        Args:
            name: The qualified name of the restricted member.
            origin: A description of the code that used it.
        """
        fix = next(fix for prefix, fix in _FIXES_BY_PREFIX.items() if name.startswith(prefix))
        message = (
            f"Cannot access {name.removeprefix('__builtins__.')} in {origin}, because a replay "
            f"could get a different result; {fix}, or move the call into a step"
        )
        if not workflow.unsafe.is_read_only():
            # The SDK evaluates conditions before it sends the commands of the workflow task.
            condition = workflow.wait_condition(lambda: fail_workflow_task(Blocked(message)))
            asyncio.get_running_loop().create_task(condition)
        raise Blocked(message)


def get_run_sandbox() -> RunSandbox | None:
    """Return the sandbox of the current workflow, if it has begun a saga or a transaction."""
    if not workflow.in_workflow():
        return None
    return getattr(workflow.instance(), _SANDBOX_ATTRIBUTE, None)


def snapshot_globals(saga: SagaDefinition[..., Any]) -> None:
    """Record the values at worker start of the mutable globals that `saga` uses."""
    references = list(saga.references)
    for reference in saga.references:
        if isinstance(reference, FunctionType):
            get_global_factories(reference)
        elif isinstance(reference, SagaDefinition | Step):
            # The body may call the methods of its input and results without naming their classes.
            for value_type in (
                *reference.signature.parameter_types,
                reference.signature.result_type,
            ):
                references += find_references(value_type.annotation)
    if users := register_mutated_globals(references, saga.fn.__module__):
        for reference in references:
            _install_dispatchers(
                reference if isinstance(reference, type) else type(reference), users
            )


def _install_dispatchers(cls: type, users: set[object]) -> None:
    """Make the methods of `cls` in `users` use the module copies when a saga calls them."""
    for name, member in list(vars(cls).items()):
        is_wrapper = type(member) in (staticmethod, classmethod)
        fn = member.fget if type(member) is property else member.__func__ if is_wrapper else member
        if type(fn) is FunctionType and fn in users and fn not in _dispatchers:
            rebuild = member.getter if type(member) is property else type(member)
            dispatcher = _create_dispatcher(fn)
            setattr(cls, name, dispatcher if fn is member else rebuild(dispatcher))


def _create_dispatcher(fn: Any) -> Any:
    @wraps(fn)
    def dispatch_call(*args: object, **kwargs: object) -> object:
        if sandbox := get_run_sandbox():
            return sandbox.module_copies.bind_function(fn, is_restricted=False)(*args, **kwargs)
        return fn(*args, **kwargs)

    _dispatchers.add(dispatch_call)
    if inspect.iscoroutinefunction(fn):
        inspect.markcoroutinefunction(dispatch_call)
    return dispatch_call
