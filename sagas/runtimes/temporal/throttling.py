"""Retries the requests that the server rejects with `RESOURCE_EXHAUSTED`.

The SDK gives up after about 10 s. The retry is in the transport, so it covers every request of a
client, and a repeated start, signal or update keeps its request id.
"""

import asyncio
import random
from collections.abc import Awaitable, Callable, Mapping
from contextvars import ContextVar
from datetime import timedelta
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from temporalio.client import Client, ClientConfig
from temporalio.service import RPCError, RPCStatusCode, ServiceClient

THROTTLING_TIMEOUT = 60.0
_INITIAL_BACKOFF, _MAX_BACKOFF = 1.0, 8.0
_OUTAGE_STATUSES = (
    RPCStatusCode.UNAVAILABLE,
    RPCStatusCode.DEADLINE_EXCEEDED,
    RPCStatusCode.CANCELLED,
)

throttling_errors: ContextVar[list[RPCError] | None] = ContextVar(
    "sagas.throttling_errors", default=None
)
"""Set by a caller with its own timeout, to collect the errors that were retried."""

_retrying_clients: WeakKeyDictionary[Client, Client] = WeakKeyDictionary()


def is_throttled(error: RPCError) -> bool:
    """Return whether a rate or concurrency limit caused `error`, and not a message size limit."""
    return (
        error.status is RPCStatusCode.RESOURCE_EXHAUSTED and "larger than max" not in error.message
    )


def is_transient(error: RPCError) -> bool:
    """Return whether the request was throttled, or the server was temporarily unavailable."""
    return is_throttled(error) or error.status in _OUTAGE_STATUSES


async def retry_throttled[T](send_request: Callable[[], Awaitable[T]]) -> T:
    """Call `send_request` with backoff until it is not throttled, for `THROTTLING_TIMEOUT` s."""
    get_time, backoff = asyncio.get_running_loop().time, _INITIAL_BACKOFF
    expires_at = get_time() + THROTTLING_TIMEOUT
    while True:
        try:
            return await send_request()
        except RPCError as error:
            if not is_throttled(error):
                raise
            if (errors := throttling_errors.get()) is not None:
                errors.append(error)
            if get_time() >= expires_at:
                raise RPCError(
                    f"Temporal throttled this request for {THROTTLING_TIMEOUT:g} s "
                    f"({error.message}); reduce the load on the namespace, or raise its rate limit",
                    error.status,
                    error.raw_grpc_status,
                ) from None
        await asyncio.sleep(random.uniform(0, backoff))
        backoff = min(backoff * 2, _MAX_BACKOFF)


def add_throttling_retries(config: ClientConfig) -> ClientConfig:
    """Make the client of `config` retry throttled requests, and return `config`."""
    if not isinstance(config["service_client"], _RetryingServiceClient):
        config["service_client"] = _RetryingServiceClient(config["service_client"])
    return config


def get_retrying_client(client: Client) -> Client:
    """Return `client` if it has the plugin, or else a copy that retries throttled requests."""
    if isinstance(client.service_client, _RetryingServiceClient):
        return client
    if client not in _retrying_clients:
        config = client.config(active_config=True)
        config["plugins"] = []  # The active configuration already has their changes.
        _retrying_clients[client] = Client(**add_throttling_retries(config))
    return _retrying_clients[client]


class _RetryingServiceClient(ServiceClient):
    """Shares the connection of `inner`. It does not override a caller's explicit retry limits."""

    def __init__(self, inner: ServiceClient) -> None:
        super().__init__(inner.config)
        self._inner = inner

    @property
    def worker_service_client(self) -> Any:
        return self._inner.worker_service_client

    def update_rpc_metadata(self, metadata: Mapping[str, str | bytes]) -> None:
        self._inner.update_rpc_metadata(metadata)

    def update_api_key(self, api_key: str | None) -> None:
        self._inner.update_api_key(api_key)

    async def _rpc_call(
        self, *args: Any, retry: bool, timeout: timedelta | None, **options: Any
    ) -> Any:
        send_request = partial(
            self._inner._rpc_call, *args, retry=retry, timeout=timeout, **options
        )
        if retry and timeout is None and self.config.retry_config is None:
            return await retry_throttled(send_request)
        return await send_request()
