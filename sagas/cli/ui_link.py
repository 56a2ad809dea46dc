"""The URL of a saga in the Temporal UI. The server does not report its UI's address."""

import os
from urllib.parse import quote

UI_PORT_OFFSET = 1_000
"""A development server's default UI port minus its gRPC port."""

_LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "[::1]")
_CLOUD_HOST_SUFFIXES = (".tmprl.cloud", ".api.temporal.io")


def build_ui_url(address: str, namespace: str, workflow_id: str, run_id: str) -> str | None:
    """Return the run's URL, or None if neither `SAGAS_UI_URL` nor `address` gives a base URL."""
    if base_url := os.environ.get("SAGAS_UI_URL", "").rstrip("/") or _infer_base_url(address):
        segments = ["namespaces", namespace, "workflows", workflow_id, run_id, "history"]
        return "/".join([base_url, *(quote(segment, safe="") for segment in segments)])
    return None


def _infer_base_url(address: str) -> str | None:
    host, _, port = address.rpartition(":")
    if host in _LOOPBACK_HOSTS and port.isdecimal():
        return f"http://{host}:{int(port) + UI_PORT_OFFSET}"
    return "https://cloud.temporal.io" if host.endswith(_CLOUD_HOST_SUFFIXES) else None
