"""Creates a Temporal client that is configured for sagas."""

import dataclasses
from typing import Any

from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
from temporalio.client import Client
from temporalio.contrib.pydantic import pydantic_data_converter
from temporalio.envconfig import ClientConfig
from temporalio.service import RPCError, RPCStatusCode

from sagas.definitions.errors import Unreachable
from sagas.runtimes.temporal.cloud import is_cloud_address, is_cloud_client
from sagas.telemetry.sdk_runtime import set_default_runtime

DEFAULT_ADDRESS = "localhost:7233"
_LOCAL_HINT = "start one with `sagas dev`, or set TEMPORAL_ADDRESS to its host:port"
_CLOUD_HINT = (
    "set TEMPORAL_API_KEY or the TLS client certificate, and compare TEMPORAL_ADDRESS with the "
    "endpoint in `tcld namespace get`"
)


async def connect(address: str | None = None, **options: Any) -> Client:
    """Connect to Temporal, using Temporal's environment variables and configuration file.

    Args:
        address: The server's `host:port`. The default is the configured address, or else
            `localhost:7233`.
        **options: The options of `Client.connect`, which override the configuration. In addition,
            `profile` selects a profile of the configuration file and `codec` sets a payload codec.

    Returns:
        An ordinary `temporalio` client, with the pydantic data converter and the sagas plugin.
        Unless `retry_config` is set, it retries a throttled request for a minute.

    Raises:
        Unreachable: The configuration is invalid, the server cannot be reached, or the namespace
            does not exist.
    """
    from sagas.worker.plugin import ClientPlugin, Plugin

    plugins = list(options.pop("plugins", ()))
    if not any(isinstance(plugin, Plugin) for plugin in plugins):
        plugins.append(ClientPlugin())
    return await connect_without_plugin(address, plugins=plugins, **options)


async def connect_without_plugin(address: str | None = None, **options: Any) -> Client:
    """Like `connect`, for a client that only reads sagas. The plugin imports the whole worker."""
    try:
        config: dict[str, Any] = {
            **ClientConfig.load_client_connect_config(options.pop("profile", None))
        }
    except RuntimeError as error:
        raise Unreachable(f"Temporal's client configuration cannot be read: {error}") from None
    configured_address = config.pop("target_host", None)
    address = (address or configured_address or DEFAULT_ADDRESS).strip()
    config = {"data_converter": pydantic_data_converter} | config | options
    if codec := config.pop("codec", None):
        config["data_converter"] = dataclasses.replace(
            config["data_converter"], payload_codec=codec
        )
    if not config.get("runtime"):
        set_default_runtime()
    try:
        client = await Client.connect(address, **config)
    except (RuntimeError, ValueError) as error:
        raise Unreachable(
            f"cannot connect to a Temporal server at {address!r} ({_summarize_error(error)}); "
            + (_CLOUD_HINT if is_cloud_address(address) else _LOCAL_HINT)
        ) from error
    if not config.get("lazy"):
        await _check_namespace(client, address)
    return client


async def _check_namespace(client: Client, address: str) -> None:
    request = DescribeNamespaceRequest(namespace=client.namespace)
    try:
        await client.workflow_service.describe_namespace(request)
    except RPCError as error:
        # Other errors are ignored: an API key may run workflows but not describe their namespace.
        if error.status is RPCStatusCode.NOT_FOUND:
            command = "tcld" if is_cloud_client(client) else "temporal operator"
            raise Unreachable(
                f"the server at {address!r} has no namespace {client.namespace!r}; set "
                f"TEMPORAL_NAMESPACE, or add it with `{command} namespace create`"
            ) from None


def _summarize_error(error: Exception) -> str:
    message = str(error)
    return "connection refused" if "refused" in message.lower() else message[:200]
