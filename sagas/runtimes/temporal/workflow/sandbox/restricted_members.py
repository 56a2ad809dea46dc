"""Maps the objects that `SandboxMatcher`s restrict to their qualified names."""

import os
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from temporalio.worker.workflow_sandbox import SandboxMatcher

from sagas.definitions.context import HOST_MODULES

type MemberPath = tuple[str, ...]

RUNTIME_CONTEXT: Any = SimpleNamespace(is_runtime=True)
"""Replaces the SDK's private `RestrictionContext`, of which a matcher reads one attribute."""

# Equal constants may be one object, so their identity does not identify a member.
_CONSTANT_TYPES = (int, float, str, bytes, tuple, frozenset, type(None))
_EXTENSION_MODULES = {"os": os.name, "threading": "_thread"}


class RestrictedMembers:
    """The union of the restrictions of all workers in the process, in the imported modules."""

    def __init__(self) -> None:
        self.matchers: list[SandboxMatcher] = []
        self._module_count = 0
        # The object is stored with its path, so that its id is not reused.
        self._members: dict[object, tuple[MemberPath, object]] = {}

    def add_matcher(self, matcher: SandboxMatcher) -> None:
        self.matchers.append(matcher)
        self._module_count = 0

    def index_modules(self) -> None:
        """Index the restricted modules, if a module or a matcher was added since the last call."""
        if self._module_count == (module_count := len(HOST_MODULES)):
            return
        for matcher in self.matchers:
            for name in matcher.access | matcher.use | set(matcher.children):
                if (module := HOST_MODULES.get(name)) and (child := matcher.child_matcher(name)):
                    self._index_members(module, (name,), child)
        self._module_count = module_count

    def find_call(self, callee: Any, first_argument: object = None) -> MemberPath | None:
        """Return the path of `callee` if it is restricted. A method may be bound or unbound."""
        member = self._members.get(_get_key(callee))
        if member is None and type(callee) is FunctionType:
            member = self._members.get((id(first_argument), callee.__name__))
        return member[0] if member else None

    def find_access(self, namespace: dict[str, Any], name: str) -> MemberPath | None:
        """Return the path of the global `name` if it is restricted even when it is not called."""
        path = (*str(namespace.get("__name__")).split("."), name)
        if any(matcher.match_access(RUNTIME_CONTEXT, *path) for matcher in self.matchers):
            return path
        return None if callable(value := namespace[name]) else self.find_call(value)

    def _index_members(self, owner: object, path: MemberPath, matcher: SandboxMatcher) -> None:
        explicit_names = matcher.access | matcher.use | set(matcher.children)
        own_packages = (path[0], _EXTENSION_MODULES.get(path[0], f"_{path[0]}"))
        for name in explicit_names | {name for name in list(vars(owner)) if name[:1] != "_"}:
            child = matcher.child_matcher(name)
            is_present = name in vars(owner) or (isinstance(owner, type) and name in explicit_names)
            member = getattr(owner, name, None) if child and is_present else None
            if child is None or isinstance(member, _CONSTANT_TYPES):
                continue
            member_path = (*path, name)
            if type(member) is ModuleType:
                if member.__name__ == ".".join(member_path):
                    self._index_members(member, member_path, child)
                continue
            # A wildcard also matches the module's imports and aliases, such as `os.error`.
            package = str(getattr(member, "__module__", None)).partition(".")[0]
            if name not in explicit_names and package not in own_packages:
                continue
            leaf = child.access_matcher(RUNTIME_CONTEXT, "__call__")
            if leaf and not leaf.leaf_warning:
                self._members.setdefault(_get_key(member), (member_path, member))
            if isinstance(member, type) and not isinstance(owner, type):
                self._index_members(member, member_path, child)


def _get_key(value: Any) -> object:
    """Return an identity that is stable for a bound method, which each access creates again."""
    if type(value) in (BuiltinMethodType, MethodType):
        return id(value.__self__), getattr(value, "__name__", "")
    return id(value)
