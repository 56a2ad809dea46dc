"""Detects the use of restricted members in application code, with `sys.monitoring`.

Methods and the functions of other modules use the original globals, where the SDK's proxies cannot
be installed, because steps share them. The first call of each application function enables events
for it instead. An event that cannot be a restricted use disables itself, so other code runs at full
speed.
"""

import atexit
import gc
import sys
from collections.abc import Iterable, Iterator
from functools import cache, partial
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, MethodDescriptorType
from typing import Any

from pydantic import BaseModel, TypeAdapter
from temporalio import workflow
from temporalio.worker.workflow_sandbox import SandboxRestrictions

from sagas.definitions.context import HOST_MODULES, running_body
from sagas.definitions.errors import UsageError
from sagas.definitions.references import is_application_module
from sagas.runtimes.temporal.worker_context import get_worker_context
from sagas.runtimes.temporal.workflow.sandbox.bytecode import iterate_global_uses
from sagas.runtimes.temporal.workflow.sandbox.module_copies import ORIGINAL_GLOBALS_KEY
from sagas.runtimes.temporal.workflow.sandbox.restricted_members import (
    RUNTIME_CONTEXT,
    MemberPath,
    RestrictedMembers,
)
from sagas.runtimes.temporal.workflow.sandbox.run_sandbox import RunSandbox, get_run_sandbox

_EVENTS, _DISABLE = sys.monitoring.events, sys.monitoring.DISABLE
_NAMED_CALLABLE_TYPES = (FunctionType, BuiltinFunctionType, MethodDescriptorType, type)
# The application's log handlers, exporters, interceptors and converters are not saga code.
_EXEMPT_CALLERS = (
    *("logging.", "loguru.", "structlog.", "_py_warnings.", "weakref."),
    *("opentelemetry.", "sagas.telemetry.", "temporalio."),
)
_WORKFLOW_ENTRY_POINTS = ("execute_workflow", "handle_signal", "handle_update_handler")
_MODEL_CONSTRUCTORS: list[Any] = [
    *(BaseModel.__init__, BaseModel.model_construct),
    *(BaseModel.model_validate, BaseModel.model_validate_json),
    *(TypeAdapter.validate_python, TypeAdapter.validate_json),
]

_members = RestrictedMembers()
_root_packages = {""}
_restricted_loads: dict[CodeType, dict[int, MemberPath]] = {}


def start_monitoring(restrictions: SandboxRestrictions, modules: Iterable[str]) -> None:
    """Monitor for `restrictions` until exit. The packages of `modules` are application code."""
    matcher = restrictions.invalid_module_members
    packages = {module.partition(".")[0] for module in modules}
    if matcher in _members.matchers and packages <= _root_packages:
        return
    if matcher not in _members.matchers:
        _members.add_matcher(matcher)
    _root_packages.update(packages)
    _members.index_modules()
    sys.monitoring.set_events(_register_tool(), _EVENTS.PY_START)
    sys.monitoring.restart_events()


@cache
def _register_tool() -> int:
    # Ids 0, 1 and 2 are reserved for debuggers, coverage tools and profilers.
    tool_id = next((id for id in (4, 3, 5) if sys.monitoring.get_tool(id) is None), None)
    if tool_id is None:
        raise UsageError("the sandbox needs sys.monitoring tool id 3, 4 or 5; free one of them")
    sys.monitoring.use_tool_id(tool_id, "sagas")
    atexit.register(sys.monitoring.free_tool_id, tool_id)
    sys.monitoring.register_callback(tool_id, _EVENTS.PY_START, _handle_start)
    sys.monitoring.register_callback(tool_id, _EVENTS.CALL, _handle_call)
    sys.monitoring.register_callback(tool_id, _EVENTS.INSTRUCTION, _handle_instruction)
    sys.monitoring.register_callback(tool_id, _EVENTS.PY_RETURN, _handle_model_return)
    for constructor in _MODEL_CONSTRUCTORS:
        sys.monitoring.set_local_events(tool_id, constructor.__code__, _EVENTS.PY_RETURN)
    return tool_id


def _handle_start(code: CodeType, offset: int) -> object:
    """Enable the events of an application function, or check the caller of an id generator."""
    frame = sys._getframe(1)
    module = _get_module_name(frame)
    if module in ("uuid", "secrets") and code.co_name.startswith(("uuid", "token_")):
        if workflow.unsafe.in_sandbox():
            _check_generator_caller((module, code.co_name), frame)
        return None
    original_globals = frame.f_globals.get(ORIGINAL_GLOBALS_KEY, frame.f_globals)
    # The SDK checks the modules that it has imported again. They are not in `HOST_MODULES`.
    if (
        code.co_name != "<module>"
        and _is_application_module(module)
        and getattr(HOST_MODULES.get(module), "__dict__", {}) is original_globals
    ):
        _members.index_modules()
        loads = {
            use.offset: path
            for use in iterate_global_uses(code, original_globals)
            if (path := _members.find_access(use.namespace, use.name))
        }
        if loads:
            _restricted_loads[code] = loads
        events = _EVENTS.CALL | (_EVENTS.INSTRUCTION if loads else 0)
        sys.monitoring.set_local_events(_register_tool(), code, events)
    return _DISABLE


def _handle_call(code: CodeType, offset: int, callee: Any, first_argument: object) -> object:
    if path := _members.find_call(callee, first_argument):
        if workflow.unsafe.in_sandbox():
            _check_use(path, sys._getframe(1))
        return None
    # A call through a variable, such as `self.clock()`, may have another callee the next time.
    is_called_by_name = type(callee) in _NAMED_CALLABLE_TYPES and callee.__name__ in code.co_names
    return _DISABLE if is_called_by_name else None


def _handle_instruction(code: CodeType, offset: int) -> object:
    path = _restricted_loads[code].get(offset)
    if path and workflow.unsafe.in_sandbox():
        _check_use(path, sys._getframe(1))
    return None if path else _DISABLE


def _handle_model_return(code: CodeType, offset: int, result: object) -> None:
    """Check the default factories of new models. A call from pydantic's Rust code has no event."""
    if not (workflow.unsafe.in_sandbox() and _get_checked_sandbox()):
        return
    frame = sys._getframe(1)
    arguments = frame.f_locals
    inputs = [arguments.get(key) for key in ("data", "values", "obj", "object")]
    # An argument that pydantic did not copy may be large, and has no new model.
    skipped = {id(value) for data in inputs if type(data) is dict for value in data.values()}
    supplied_models: set[int] | None = None
    root = arguments["self"] if code.co_name == "__init__" else result
    for model in _iterate_models(root, skipped):
        cls = type(model)
        for name, field in cls.__pydantic_fields__.items():
            factory = field.default_factory
            if factory is None or name in model.model_fields_set:
                continue
            path = _members.find_call(factory.func if type(factory) is partial else factory)
            if path and _is_application_module(cls.__module__):
                if supplied_models is None:
                    supplied_models = set(map(id, _iterate_models(inputs, set())))
                if id(model) not in supplied_models:
                    origin = f"the default_factory of {cls.__qualname__}.{name}"
                    _check_use(path, frame, cls.__module__, origin)


def _iterate_models(value: Any, visited: set[int]) -> Iterator[BaseModel]:
    bases = type(value).__mro__  # `isinstance` is slow in the sandbox.
    if id(value) in visited or not {BaseModel, dict, list, tuple}.intersection(bases):
        return
    visited.add(id(value))
    if BaseModel in bases:
        yield value
        value = vars(value)
    for child in value.values() if type(value) is dict else value:
        yield from _iterate_models(child, visited)


def _check_generator_caller(path: MemberPath, frame: FrameType) -> None:
    """Check a generator that is the default factory of any type that pydantic validates."""
    caller = frame.f_back
    while caller and _get_module_name(caller).startswith("pydantic."):
        caller = caller.f_back
    if caller and _get_module_name(caller).startswith(
        ("sagas.definitions.serialization", "sagas.definitions.values")
    ):
        origin = "the default_factory of a field that an argument or a result omits"
        _check_use(path, caller, origin=origin)
    elif caller and _is_application_module(_get_module_name(caller)):
        _check_use(path, caller, origin=f"a default_factory called by {_describe_frame(caller)}")


def _check_use(path: MemberPath, frame: FrameType, module: str = "", origin: str = "") -> None:
    """Block the current run if its worker restricts `path`, and saga code used it in `frame`.

    Args:
        path: The qualified name of the member.
        frame: The innermost frame of the use.
        module: The module that is responsible for the use. The default is that of `frame`.
        origin: Describes the use in the error message. The default describes `frame`.
    """
    if not (sandbox := _get_checked_sandbox()):
        return
    restrictions = get_worker_context().restrictions
    if restrictions is None or restrictions.passthrough_all_modules:
        return
    matcher = restrictions.invalid_module_members
    leaf = matcher.access_matcher(RUNTIME_CONTEXT, *path, "__call__", include_use=True)
    if not leaf or leaf.leaf_warning:
        return
    prefix = f"{module or _get_module_name(frame)}."
    is_passthrough = not prefix.startswith("sagas.") and any(
        prefix.startswith(f"{name}.") for name in restrictions.passthrough_modules
    )
    if not is_passthrough and _is_saga_code(frame):
        sandbox.block_run(".".join(path), origin or _describe_frame(frame))


def _get_checked_sandbox() -> RunSandbox | None:
    """Return the sandbox of the current run, unless its checks do not apply at this point."""
    sandbox = None if workflow.unsafe.is_sandbox_unrestricted() else get_run_sandbox()
    return sandbox if sandbox and sandbox.should_block() else None


def _is_saga_code(frame: FrameType | None) -> bool:
    """Return whether a saga body, or one of its tasks or handlers, is the caller of `frame`."""
    while frame:
        module, function = _get_module_name(frame), frame.f_code.co_name
        if ORIGINAL_GLOBALS_KEY in frame.f_globals:
            return True
        if module == "asyncio.events" or function in _WORKFLOW_ENTRY_POINTS:
            break
        if f"{module}.".startswith(_EXEMPT_CALLERS) or function in ("<module>", "__del__"):
            return False
        if any(getattr(callback, "__code__", None) is frame.f_code for callback in gc.callbacks):
            return False  # Like a finalizer, it runs in whichever thread triggers a collection.
        frame = frame.f_back
    return running_body.get() is not None


def _is_application_module(module: str) -> bool:
    package = module.partition(".")[0]
    return is_application_module(module, package if package in _root_packages else "")


def _get_module_name(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _describe_frame(frame: FrameType) -> str:
    code = frame.f_code
    if code.co_filename == "<string>" and code.co_name == "__init__":  # Generated by `dataclass`.
        return f"a default_factory of {type(frame.f_locals.get('self')).__qualname__}"
    return f"{_get_module_name(frame)}.{code.co_qualname} (line {frame.f_lineno})"
