"""The temporary Temporal server, database and worker of the demos."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from tempfile import TemporaryDirectory
from typing import Any

from sqlalchemy.ext.asyncio import AsyncEngine
from temporalio.client import Client

import sagas
from activities.database import database, open_database
from sagas.client.dev_server import start_dev_server


@asynccontextmanager
async def start_temporary_environment(
    served_saga: sagas.Saga[..., Any], ui_port: int | None
) -> AsyncIterator[tuple[Client, AsyncEngine]]:
    """Run a worker for `served_saga`, and yield a client of its server and its database."""
    async with AsyncExitStack() as stack:
        directory = stack.enter_context(TemporaryDirectory())
        engine = await stack.enter_async_context(open_database(f"sqlite:///{directory}/demo.db"))
        # The server may log the SDK's readiness check as an error.
        server = await start_dev_server(ui_port=ui_port, log_level="never")
        await stack.enter_async_context(server)
        # Not `sagas.connect()`: the environment may contain another server's credentials.
        address = server.client.service_client.config.target_host
        client = await Client.connect(address, plugins=[sagas.Plugin()])
        async with sagas.Worker(client, served_saga, resources={database: engine}):
            yield client, engine
