"""Serve the checkout on a temporary Temporal server and database. Invoked by `make checkout`."""

import argparse
import asyncio
import signal
import socket
import sys
from contextlib import suppress

import uvicorn

from sagas.client.dev_server import find_free_port
from workers.checkout import check_out
from workers.checkout_api import app
from workers.environment import start_temporary_environment


async def serve_checkout(listener: socket.socket) -> None:
    """Serve HTTP requests on `listener` until Ctrl-C or SIGTERM."""
    ui_port = find_free_port()
    async with start_temporary_environment(check_out, ui_port) as (app.state.client, _):
        server = uvicorn.Server(uvicorn.Config(app, timeout_graceful_shutdown=2))
        # Uvicorn repeats the signal that stopped it. The default handlers would skip the cleanup.
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(signal_number, server.handle_exit)
        print(f"API          http://localhost:{listener.getsockname()[1]}/docs")
        print(f"Temporal UI  http://localhost:{ui_port}", flush=True)
        await server.serve([listener])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=8000, help="HTTP port, or 0 for any free one")
    port = parser.parse_args().port
    try:
        http_listener = socket.create_server(("127.0.0.1", port))
    except (OSError, OverflowError) as error:
        sys.exit(f"cannot listen on port {port} ({error}); pass another with --port")
    with http_listener, suppress(KeyboardInterrupt):
        asyncio.run(serve_checkout(http_listener))
