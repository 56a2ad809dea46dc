"""The HTTP server for /metrics and /healthz. It runs in a thread, so a scrape blocks no step."""

import socket
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from socketserver import TCPServer
from urllib.parse import urlsplit

from sagas.definitions.errors import UsageError
from sagas.telemetry.log_messages import logger

type Response = tuple[HTTPStatus, str, bytes]
"""The status, the content type and the body."""
type Endpoint = Callable[[], Response]

TEXT_CONTENT_TYPE = "text/plain; charset=utf-8"

_SHUTDOWN_POLL_SECONDS = 0.05


def parse_address(address: str) -> tuple[str, int]:
    """Parse `address`, in the form `[HOST:]PORT`. The host defaults to 127.0.0.1."""
    host, _, port = address.strip().removeprefix("http://").rstrip("/").rpartition(":")
    if not (port.isdecimal() and 0 < int(port) < 65_536):
        raise UsageError(
            f"HTTP address {address!r} is invalid; use PORT or HOST:PORT, such as 9464 for "
            "loopback only, or 0.0.0.0:9464 in a container"
        )
    return host.strip("[]") or "127.0.0.1", int(port)


@contextmanager
def serve_endpoints(address: tuple[str, int], endpoints: dict[str, Endpoint]) -> Iterator[None]:
    """Serve `endpoints`, keyed by URL path, on `address` until the block exits."""
    host, port = address

    def build_not_found_response() -> Response:
        return HTTPStatus.NOT_FOUND, TEXT_CONTENT_TYPE, f"try {' or '.join(endpoints)}\n".encode()

    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_HEAD(self) -> None:
            self._start_response()

        def do_GET(self) -> None:
            self.wfile.write(self._start_response())

        def log_message(self, format: str, *args: object) -> None:
            """Disable the access log, because health probes arrive every few seconds."""

        def _start_response(self) -> bytes:
            """Send the status line and the headers, and return the body."""
            endpoint = endpoints.get(urlsplit(self.path).path, build_not_found_response)
            status, content_type, body = endpoint()
            self.send_response(status)
            self.send_header("Content-Type", content_type)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            return body

    class Server(ThreadingHTTPServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        # `HTTPServer.server_bind` does a reverse DNS lookup, which can take seconds.
        server_bind = TCPServer.server_bind

        def handle_error(self, request: object, client_address: object) -> None:
            """Log the exception, which the default writes to stderr as plain text."""
            if not isinstance(sys.exception(), ConnectionError):
                logger.exception("an HTTP request to %s:%d failed", host, port)

    try:
        server = Server(address, Handler)
    except OSError as error:
        raise UsageError(
            f"cannot serve on {host}:{port} ({error.strerror}); use a different HTTP address"
        ) from None
    with server:
        threading.Thread(
            target=server.serve_forever, args=(_SHUTDOWN_POLL_SECONDS,), daemon=True
        ).start()
        try:
            yield
        finally:
            server.shutdown()
