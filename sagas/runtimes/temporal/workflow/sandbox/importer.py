"""The SDK's sandbox importer, with `isinstance` and `issubclass` wrapped only when needed.

The wrappers unwrap the proxies of restricted modules. They make each call ten times slower, in
every thread, and many sagas import no such module.
"""

import builtins
from collections.abc import Callable
from contextlib import ExitStack
from types import ModuleType

from temporalio import workflow
from temporalio.worker.workflow_sandbox import SandboxRestrictions
from temporalio.worker.workflow_sandbox._importer import Importer
from temporalio.worker.workflow_sandbox._restrictions import RestrictionContext

_TYPE_CHECKS = ("isinstance", "issubclass")


class RunImporter(Importer):
    """The importer of one workflow run."""

    def __init__(self, restrictions: SandboxRestrictions) -> None:
        super().__init__(restrictions, RestrictionContext())
        overrides = self.restricted_builtins
        self._deferred_overrides = [item for item in overrides if item[0] in _TYPE_CHECKS]
        self.restricted_builtins = [item for item in overrides if item[0] not in _TYPE_CHECKS]
        self._exit_stack = ExitStack()

    def call_in_sandbox[T](self, fn: Callable[..., T], *args: object) -> T:
        try:
            workflow.unsafe._set_in_sandbox(True)
            self.restriction_context.is_runtime = True
            with self.applied(), self._exit_stack:
                return fn(*args)
        finally:
            workflow.unsafe._set_in_sandbox(False)
            self.restriction_context.is_runtime = False

    def _maybe_restrict_module(self, mod: ModuleType) -> ModuleType | None:
        proxy = super()._maybe_restrict_module(mod)
        while proxy is not None and self._deferred_overrides:
            name, override, fn = item = self._deferred_overrides.pop()
            self._exit_stack.enter_context(override.applied(builtins, name, fn))
            self.restricted_builtins.append(item)
        return proxy
