"""The options that select the Temporal server, the namespace and the payload codec."""

import sys
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any

import typer

from sagas.cli.errors import BadInputError

if TYPE_CHECKING:
    from temporalio.client import Client
    from temporalio.converter import DataConverter

CodecOption = Annotated[
    str | None,
    typer.Option(
        "--codec",
        metavar="MODULE:NAME",
        envvar="SAGAS_CODEC",
        help="The application's DataConverter, PayloadCodec, ExternalStorage or StorageDriver, "
        "or a function that returns one.",
    ),
]


@dataclass(frozen=True)
class ConnectionOptions:
    """Omitted options default to Temporal's environment variables and configuration file."""

    address: Annotated[
        str | None,
        typer.Option(
            metavar="HOST:PORT",
            help="Temporal server address. Default: TEMPORAL_ADDRESS, or localhost:7233.",
        ),
    ] = None
    namespace: Annotated[
        str | None,
        typer.Option(
            "--namespace",
            "-n",
            metavar="NAME",
            help="Temporal namespace. Default: TEMPORAL_NAMESPACE, or default.",
        ),
    ] = None
    profile: Annotated[
        str | None, typer.Option(metavar="NAME", help="Profile in Temporal's configuration file.")
    ] = None
    codec: CodecOption = None

    async def connect_client(self, **client_options: Any) -> Client:
        from sagas.client.connect import connect

        return await connect(self.address, **client_options | self._build_client_options())

    async def connect_reader(self) -> Client:
        """Return a client that can only read sagas, and imports far less than `connect_client`."""
        if not self.codec:
            _import_sdk_without_grpc()
        from sagas.client.connect import connect_without_plugin
        from sagas.runtimes.temporal.throttling import get_retrying_client

        client = await connect_without_plugin(self.address, **self._build_client_options())
        return get_retrying_client(client)

    def _build_client_options(self) -> dict[str, Any]:
        namespace = {"namespace": self.namespace.strip()} if self.namespace else {}
        return {"profile": self.profile, "data_converter": self.load_data_converter(), **namespace}

    def to_arguments(self) -> list[str]:
        """Return the options that are set, as command-line arguments for a suggested command."""
        return [
            word for name, value in vars(self).items() if value for word in (f"--{name}", value)
        ]

    def load_data_converter(self) -> DataConverter:
        """Return the data converter for a client or a replayer, with `--codec` if it is set."""
        from temporalio.contrib.pydantic import pydantic_data_converter
        from temporalio.converter import DataConverter, ExternalStorage, PayloadCodec, StorageDriver

        if not self.codec:
            return pydantic_data_converter
        from sagas.cli.loading import load_attribute

        converter = load_attribute(self.codec, "--codec")
        if callable(converter) and not isinstance(converter, PayloadCodec | StorageDriver):
            try:
                converter = converter()
            except Exception as error:
                raise BadInputError(
                    f"--codec {self.codec} was called with no arguments and raised {error!r}; "
                    "pass a codec instance, or a function that returns one"
                ) from None
        if isinstance(converter, PayloadCodec):
            converter = replace(pydantic_data_converter, payload_codec=converter)
        if isinstance(converter, StorageDriver):
            converter = ExternalStorage([converter])
        if isinstance(converter, ExternalStorage):
            converter = replace(pydantic_data_converter, external_storage=converter)
        if not isinstance(converter, DataConverter):
            raise BadInputError(
                f"--codec {self.codec} is a {type(converter).__name__}; "
                "pass a PayloadCodec or a DataConverter, an ExternalStorage or a StorageDriver"
            )
        return converter


def _import_sdk_without_grpc() -> None:
    """The SDK imports `grpc` if it is installed, for stubs that its own client does not use."""
    if "grpc" not in sys.modules:
        sys.modules["grpc"] = None  # type: ignore[assignment]
        try:
            import temporalio.client  # noqa: F401
        finally:
            del sys.modules["grpc"]
