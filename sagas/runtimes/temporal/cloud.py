"""Detects Temporal Cloud, which is administered with `tcld` instead of `temporal operator`."""

from temporalio.client import Client
from temporalio.service import TLSConfig

_CLOUD_DOMAINS = (".tmprl.cloud", ".api.temporal.io")


def is_cloud_address(address: str) -> bool:
    """Return whether `address`, a host with an optional port, is in a domain of Temporal Cloud."""
    return address.rsplit(":", 1)[0].lower().removesuffix(".").endswith(_CLOUD_DOMAINS)


def is_cloud_client(client: Client) -> bool:
    """Return whether the address, or the TLS server name of a private endpoint, is Cloud's."""
    config = client.service_client.config
    server_name = config.tls.domain if isinstance(config.tls, TLSConfig) else None
    return is_cloud_address(config.target_host) or is_cloud_address(server_name or "")
