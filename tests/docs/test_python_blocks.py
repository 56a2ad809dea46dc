"""Imports the Python blocks of a page as one module, and runs its `main()` against a server."""

import os
import subprocess
import sys
import uuid
from datetime import timedelta

import pytest
from temporalio.api.workflowservice.v1 import RegisterNamespaceRequest

from tests.docs.pages import ROOT, extract_python_source

RUNNER_SOURCE = "import asyncio, page; hasattr(page, 'main') and asyncio.run(page.main())"


@pytest.fixture
async def namespace(client):
    """A new namespace, because the pages use fixed saga ids and the default task queue."""
    request = RegisterNamespaceRequest(
        namespace=str(uuid.uuid4()), workflow_execution_retention_period=timedelta(days=1)
    )
    await client.workflow_service.register_namespace(request)
    return request.namespace


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/explanation/guarantees.md",
        "docs/reference/library.md",
        "docs/how-to/existing-code.md",
        "docs/how-to/long-steps.md",
        "docs/how-to/context.md",
        "docs/how-to/messages.md",
        "docs/how-to/composition.md",
        "docs/how-to/confirmations.md",
    ],
)
def test_python_blocks_run_without_error(page, address, namespace, tmp_path):
    source = extract_python_source(page)
    assert source, f"{page} has no Python block"
    (tmp_path / "page.py").write_text(source)
    server_environment = {"TEMPORAL_ADDRESS": address, "TEMPORAL_NAMESPACE": namespace}

    process = subprocess.run(
        [sys.executable, "-c", RUNNER_SOURCE],
        cwd=tmp_path,
        env=os.environ | server_environment | {"PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
        timeout=120,
    )

    assert process.returncode == 0, process.stdout + process.stderr
