"""Steps that wrap external activities: activity methods, and activities of other services."""

from collections.abc import Callable, Coroutine
from typing import Any, Concatenate, Unpack, overload

from sagas.definitions.errors import DefinitionError
from sagas.definitions.step import Step, StepOrigin, define_step, get_activity_name
from sagas.definitions.step_decorator import StepDecorator
from sagas.definitions.step_options import RemoteOptions, StepOptions


@overload
def method_step[**P, R](
    method: Callable[Concatenate[Any, P], Coroutine[Any, Any, R]], /, **options: Unpack[StepOptions]
) -> Step[P, R]: ...
@overload
def method_step[**P, R](
    method: Callable[Concatenate[Any, P], R], /, **options: Unpack[StepOptions]
) -> Step[P, R]: ...
def method_step(method: Any, /, **options: Any) -> Any:
    """Declare a step for an `@activity.defn` method.

    The application's worker registers the method on an instance, as for any activity.

    Args:
        method: The unbound method, as `Class.method`.
        **options: The options of `step`, except `local`.

    Returns:
        The `Step`. Its parameters are the method's, without `self`.

    Raises:
        DefinitionError: `method` is not an unbound activity method, or an option is invalid.
    """
    if not get_activity_name(method) or hasattr(method, "__self__"):
        raise DefinitionError(
            [f"method_step: {method!r} must be an @activity.defn method, given as Class.method"]
        )
    return define_step(method, options, StepOrigin.METHOD)


def remote_step(
    name: str | None = None, task_queue: str | None = None, **options: Unpack[RemoteOptions]
) -> StepDecorator:
    """Declare a step for an activity of another service or language, from a typed stub.

    Args:
        name: The activity type. The default is the stub's name.
        task_queue: The task queue of the activity. The default is the saga's.
        **options: The other options of `step`, except `local`.

    Returns:
        A decorator that takes the stub and returns the `Step`. The stub is never called.

    Raises:
        DefinitionError: The decorator is used without parentheses, or an option is invalid.
    """
    if callable(name):
        raise DefinitionError(['remote_step requires arguments: @remote_step("Name", "queue")'])

    def decorate_stub(stub: Any, /) -> Any:
        all_options = {**options, "name": name, "task_queue": task_queue}
        return define_step(stub, all_options, StepOrigin.REMOTE)

    return decorate_stub
