"""The functions of the Temporal SDK that issue a command with a side effect."""

import re
import sys

_RAW_COMMAND = re.compile(
    r"(start|execute)_((local_)?activity(_class|_method)?|child_workflow)"
    r"|signal_with_start_workflow"
    r"|ExternalWorkflowHandle\.(signal|cancel)"
    r"|NexusClient\.(start|execute)_operation"
)
_HANDLE_CLASS_NAMES = {
    "get_external_workflow_handle": "ExternalWorkflowHandle",
    "get_external_workflow_handle_for": "ExternalWorkflowHandle",
    "create_nexus_client": "NexusClient",
}


def is_raw_command(function: object) -> bool:
    return bool(_RAW_COMMAND.fullmatch(_get_sdk_name(function)))


def is_scheduled_on_call(function: object) -> bool:
    """Return whether `function` is a raw command that is scheduled without being awaited."""
    return is_raw_command(function) and bool(re.match("start_.*activity", _get_sdk_name(function)))


def get_handle_class(function: object) -> type | None:
    """Return the class that `function` returns, if the methods of that class are raw commands."""
    class_name = _HANDLE_CLASS_NAMES.get(_get_sdk_name(function))
    return getattr(sys.modules["temporalio.workflow"], class_name) if class_name else None


def _get_sdk_name(function: object) -> str:
    module = str(getattr(function, "__module__", ""))
    is_workflow_api = module.startswith(("temporalio.workflow", "temporalio.nexus.system"))
    return getattr(function, "__qualname__", "") if is_workflow_api else ""
