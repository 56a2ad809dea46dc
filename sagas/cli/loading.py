"""Import of the user's code. MODULE is a dotted name or a path, from the current directory."""

import importlib
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from sagas.cli.django_setup import set_up_django
from sagas.cli.errors import BadInputError
from sagas.definitions.errors import DefinitionError

if TYPE_CHECKING:
    from sagas.client.saga import Saga


def load_module(target: str) -> ModuleType:
    """Import the module whose dotted name or path is `target`."""
    target = target.strip()
    _prepend_import_path(Path.cwd())
    is_path = target.endswith(".py") or Path(target).name != target
    path = Path(target).expanduser().resolve() if is_path else None
    if path and not path.exists():
        raise BadInputError(f"there is no file {target!r} in {Path.cwd()}; check the path")
    module_name = _resolve_module_name(path) if path else target
    if not all(module_name.split(".")) or ":" in module_name:
        raise BadInputError(
            f"{target!r} is not a module name or path; use the form shop.orders or shop/orders.py"
        )
    set_up_django()
    try:
        module = importlib.import_module(module_name)
    except (Exception, SystemExit) as error:
        raise _convert_import_error(target, module_name, error) from None
    locations = [getattr(module, "__file__", None), *getattr(module, "__path__", ())]
    if path and path not in [Path(location).resolve() for location in locations if location]:
        raise BadInputError(
            f"{target} cannot be imported, because {module_name!r} is another module's name; "
            "rename the file"
        )
    return module


def load_attribute(target: str, option: str) -> Any:
    """Return the object that `target`, as `MODULE:NAME`, refers to. Errors cite `option`."""
    module_target, name = _split_target(target)
    if not name:
        raise BadInputError(f"{option} {target!r} has no attribute name; use {target}:NAME")
    try:
        return getattr(load_module(module_target), name)
    except AttributeError:
        raise BadInputError(
            f"{option}: {module_target} has no attribute {name!r}; check the name"
        ) from None


def load_saga(target: str) -> Saga[..., Any]:
    """Return the saga that `target`, as `MODULE:SAGA`, refers to.

    `:SAGA` is optional if the module has exactly one saga.
    """
    from sagas.client.saga import Saga  # `--codec` needs this module, but not the engine.

    module_target, name = _split_target(target)
    sagas_by_attribute = {
        attribute: value
        for attribute, value in vars(load_module(module_target)).items()
        if isinstance(value, Saga)
    }
    sagas_by_name = {saga.name: saga for saga in sagas_by_attribute.values()}
    if saga := sagas_by_attribute.get(name) or sagas_by_name.get(name):
        return saga
    if not sagas_by_attribute:
        raise BadInputError(
            f"{module_target} has no saga; pass the module that defines the @saga function"
        )
    if not name and len(sagas_by_name) == 1:
        return next(iter(sagas_by_name.values()))
    problem = f"has no saga {name!r}" if name else "has several sagas"
    choices = " or ".join(f"{module_target}:{attribute}" for attribute in sagas_by_attribute)
    raise BadInputError(f"{module_target} {problem}; use {choices}")


def _split_target(target: str) -> tuple[str, str]:
    """Split `MODULE:NAME` into its two parts. The name is empty if `target` has none."""
    module_target, colon, name = target.strip().rpartition(":")
    # The colon after a Windows drive letter is not a separator.
    return (module_target, name) if colon and "\\" not in name else (target, "")


def _resolve_module_name(path: Path) -> str:
    """Return the dotted name of the file at `path`, and add its root directory to `sys.path`.

    It is the name that the application imports the file by, so the file is imported only once.
    """
    root = path.parent
    while (root / "__init__.py").exists():
        root = root.parent
    if root == path.parent and path.is_relative_to(Path.cwd()):
        # The file may be in a namespace package, or be a script that imports sibling modules.
        sys.path.append(str(root))
        root = Path.cwd()
    _prepend_import_path(root)
    return ".".join(path.with_suffix("").relative_to(root).parts).removesuffix(".__init__")


def _prepend_import_path(directory: Path) -> None:
    if str(directory) not in sys.path:
        sys.path.insert(0, str(directory))


def _convert_import_error(target: str, module_name: str, error: BaseException) -> Exception:
    """Return the exception to report for `error`, which importing `module_name` raised."""
    if isinstance(error, ModuleNotFoundError) and f"{module_name}.".startswith(f"{error.name}."):
        return BadInputError(
            f"there is no module {target!r} in {Path.cwd()} or among the installed packages; "
            "run the command from the project's directory, or pass the file's path"
        )
    if isinstance(error, SyntaxError):
        location, summary = f"{error.filename}:{error.lineno}", f"SyntaxError: {error.msg}"
    else:
        location, summary = find_error_location(error) or target, f"{type(error).__name__}: {error}"
    if isinstance(error, DefinitionError):
        return DefinitionError(f"{location}: {problem}" for problem in error.problems)
    return BadInputError(f"importing {target} failed: {summary}; fix {location}")


def find_error_location(error: BaseException) -> str:
    """Return `file:line` of the innermost user frame in the traceback of `error`, or ""."""
    location = ""
    for frame, line_number in traceback.walk_tb(error.__traceback__):
        filename, module_name = frame.f_code.co_filename, frame.f_globals.get("__name__", "")
        package = module_name.partition(".")[0]
        is_library = package in ("sagas", "temporalio", *sys.stdlib_module_names)
        if not is_library and (not location or "-packages" not in filename):
            location = f"{filename}:{line_number}"
    return location
