"""The `sagas init` command."""

import re
from pathlib import Path
from string import Template
from typing import Annotated

import typer

from sagas.cli.errors import BadInputError
from sagas.cli.options import JsonOption

_TEMPLATE_DIRECTORY = Path(__file__).parent.parent / "template"
# If one of these files exists, it is kept. Any other existing file is a conflict.
_OPTIONAL_FILES = (".gitignore", "README.md", "pyproject.toml")


def create_project(
    directory: Annotated[
        Path, typer.Argument(metavar="DIR", help="Project directory. Created if it is missing.")
    ],
    as_json: JsonOption = False,
) -> None:
    """Create an example project with a saga, its steps and its tests."""
    from sagas.cli.output import print_json, print_line
    from sagas.definitions.shell_commands import join_shell_words

    directory = directory.expanduser()
    project_name = "-".join(re.findall("[a-z0-9]+", directory.resolve().name.lower())) or "shop"
    templates = {
        path.stem.replace("gitignore", ".gitignore"): path
        for path in sorted(_TEMPLATE_DIRECTORY.glob("*.txt"))
    }
    try:
        existing_files = [
            filename
            for filename in templates
            if (directory / filename).exists(follow_symlinks=False)
        ]
        if conflicts := [name for name in existing_files if name not in _OPTIONAL_FILES]:
            raise BadInputError(
                f"{directory} already has {', '.join(conflicts)}; pass a new directory"
            )
        new_files = [filename for filename in templates if filename not in existing_files]
        directory.mkdir(parents=True, exist_ok=True)
        for filename in new_files:
            template = Template(templates[filename].read_text(encoding="utf-8"))
            content = template.substitute(name=project_name)
            (directory / filename).write_text(content, encoding="utf-8")
    except OSError as error:
        raise BadInputError(
            f"{directory} cannot be written ({error.strerror}); pass another directory"
        ) from None
    if as_json:
        print_json({"directory": directory, "written": new_files, "kept": existing_files})
        return
    kept_suffix = f" Kept the existing {', '.join(existing_files)}." if existing_files else ""
    print_line(f"Wrote {', '.join(new_files)}.", kept_suffix)
    print_line()
    for command, comment in [
        (join_shell_words(["cd", str(directory)]), ""),
        ("pytest", "  # runs the fault injection tests; needs no server"),
        (
            "sagas dev orders",
            "  # starts a server, its UI and a worker; then, in another terminal:",
        ),
        ("sagas run orders:place_order --id order-1 --input @order.json", ""),
    ]:
        print_line("  ", (command, "cyan"), (comment, "dim"))
