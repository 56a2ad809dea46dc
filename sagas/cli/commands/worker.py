"""The `sagas worker` command."""

from enum import StrEnum
from typing import Annotated

from sagas.cli.connection import ConnectionOptions
from sagas.cli.errors import BadInputError
from sagas.cli.options import (
    JsonLogsOption,
    LogFormat,
    LogFormatOption,
    LogLevel,
    LogLevelOption,
    ModulesArgument,
    TaskQueueOption,
    declare_env_option,
)
from sagas.cli.parsing import parse_duration


class Versioning(StrEnum):
    PINNED = "pinned"
    AUTO_UPGRADE = "auto-upgrade"


def run_worker(
    modules: ModulesArgument,
    connection: ConnectionOptions,
    task_queue: TaskQueueOption = None,
    processes: Annotated[
        int,
        declare_env_option(
            "processes",
            "Number of worker processes. If it is more than 1, one that exits is restarted.",
            metavar="N",
            min=1,
        ),
    ] = 1,
    drain: Annotated[
        str,
        declare_env_option(
            "drain", "Timeout for running steps to finish after SIGTERM.", metavar="DURATION"
        ),
    ] = "20s",
    max_concurrent_steps: Annotated[
        int | None,
        declare_env_option(
            "max-concurrent-steps",
            "Maximum number of concurrent steps for each process and task queue.",
            metavar="N",
            min=1,
        ),
    ] = None,
    max_cached_sagas: Annotated[
        int | None,
        declare_env_option(
            "max-cached-sagas",
            "Workflow cache size for each process and task queue.",
            metavar="N",
            min=0,
        ),
    ] = None,
    http: Annotated[
        str | None,
        declare_env_option(
            "http",
            "Address for /metrics and /healthz. Additional processes use consecutive ports.",
            metavar="[HOST:]PORT",
        ),
    ] = None,
    log_format: LogFormatOption = LogFormat.TEXT,
    log_level: LogLevelOption = LogLevel.INFO,
    as_json: JsonLogsOption = False,
    deployment: Annotated[
        str | None,
        declare_env_option(
            "deployment", "Deployment name for Temporal's worker versioning.", metavar="NAME"
        ),
    ] = None,
    build_id: Annotated[
        str | None,
        declare_env_option("build-id", "Build id of this deployment version.", metavar="ID"),
    ] = None,
    versioning: Annotated[
        Versioning | None,
        declare_env_option(
            "versioning",
            "Versioning behaviour. Default: pinned, which keeps a saga on its initial version.",
        ),
    ] = None,
) -> None:
    """Run a worker for sagas and their steps until SIGTERM."""
    import asyncio

    from sagas.cli.processes.supervisor import supervise_workers
    from sagas.cli.processes.worker import WorkerRunner

    options = {
        "task_queue": task_queue,
        "max_concurrent_activities": max_concurrent_steps,
        "max_concurrent_local_activities": max_concurrent_steps,
        "max_cached_workflows": max_cached_sagas,
        "deployment_config": _build_deployment_config(deployment, build_id, versioning),
    }
    runner = WorkerRunner(
        modules,
        connection,
        parse_duration(drain, "--drain"),
        "json" if as_json or log_format is LogFormat.JSON else "text",
        log_level.name,
        http,
        worker_options={name: value for name, value in options.items() if value is not None},
    )
    with runner.log_command_errors():
        if processes == 1:
            runner.run_until_stopped()
        else:
            asyncio.run(supervise_workers(runner, processes))


def _build_deployment_config(
    name: str | None, build_id: str | None, versioning: Versioning | None
) -> object:
    """Return a `WorkerDeploymentConfig`, or None if no versioning option is set."""
    if not (name or build_id or versioning):
        return None
    if not (name and build_id):
        raise BadInputError("worker versioning requires both --deployment NAME and --build-id ID")
    from temporalio.common import VersioningBehavior, WorkerDeploymentVersion
    from temporalio.worker import WorkerDeploymentConfig

    return WorkerDeploymentConfig(
        WorkerDeploymentVersion(name, build_id),
        use_worker_versioning=True,
        default_versioning_behavior=VersioningBehavior[(versioning or Versioning.PINNED).name],
    )
