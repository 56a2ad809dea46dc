import importlib
import sys
import textwrap
import uuid

import pytest

from tests.analysis.deployments import Deployment


@pytest.fixture
def write_module(tmp_path, monkeypatch):
    """A function that writes `sources` to a new module and returns the imported module."""
    monkeypatch.syspath_prepend(tmp_path)
    module_names = []

    def write_and_import(*sources):
        module_names.append(name := f"app_{uuid.uuid4().hex}")
        (tmp_path / f"{name}.py").write_text("\n".join(map(textwrap.dedent, sources)))
        importlib.invalidate_caches()
        return importlib.import_module(name)

    yield write_and_import
    for name in module_names:
        sys.modules.pop(name, None)


@pytest.fixture
def deployment(client, queue, write_module):
    return Deployment(client, queue, write_module)
