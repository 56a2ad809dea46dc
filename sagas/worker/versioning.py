"""Adapts a worker's versioning options to the workflows and patches that the library adds."""

from dataclasses import replace

from temporalio.common import VersioningBehavior
from temporalio.worker import WorkerConfig

from sagas.analysis.workflow_definition import get_workflow_definition
from sagas.runtimes.temporal.worker_context import is_recording_flag


def configure_versioning(config: WorkerConfig) -> None:
    """Update `config` in place. Call it after the library's workflows have been added."""
    _pin_library_workflows(config)
    if callback := config.get("patch_activation_callback"):
        # The library's patches record decisions, so the application must not deactivate them.
        config["patch_activation_callback"] = lambda patch: is_recording_flag() or callback(patch)


def _pin_library_workflows(config: WorkerConfig) -> None:
    """Default to `PINNED` if only sagas and internal workflows lack a versioning behavior.

    If a workflow of the application lacks one too, the SDK raises its own error for that workflow.
    """
    deployment = config.get("deployment_config")
    if not deployment or not deployment.use_worker_versioning:
        return
    application_definitions = [
        get_workflow_definition(cls)
        for cls in config.get("workflows", ())
        if not cls.__module__.startswith("sagas.")
    ]
    if not deployment.default_versioning_behavior and all(
        definition and definition.has_versioning_behavior for definition in application_definitions
    ):
        config["deployment_config"] = replace(
            deployment, default_versioning_behavior=VersioningBehavior.PINNED
        )
