"""Access to the metadata that `@workflow.defn` stores on a class."""

from dataclasses import dataclass
from types import FunctionType


@dataclass(frozen=True, slots=True)
class WorkflowDefinition:
    name: str | None
    """`None` for a dynamic workflow."""
    entry_points: list[FunctionType]
    """The run method, followed by the signal handlers and the update handlers."""
    has_versioning_behavior: bool


def get_workflow_definition(value: object) -> WorkflowDefinition | None:
    """Return the definition of `value` if it is a `@workflow.defn` class, and otherwise `None`.

    This reads a private attribute, because the SDK has no public API that identifies a workflow
    class or returns its name and handlers. `vars` excludes an inherited definition.
    """
    if not isinstance(value, type):
        return None
    definition = vars(value).get("__temporal_workflow_definition")
    if definition is None:
        return None
    handlers = [*definition.signals.values(), *definition.updates.values()]
    entry_points = [definition.run_fn, *(handler.fn for handler in handlers)]
    has_versioning_behavior = bool(definition.versioning_behavior or definition.dynamic_config_fn)
    return WorkflowDefinition(definition.name, entry_points, has_versioning_behavior)
