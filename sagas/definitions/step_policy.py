"""The errors for side effects before the pivot that a rollback could not compensate."""

from typing import Any

from sagas.definitions.step import Step, StepOrigin


def get_raw_command_error(description: str) -> str:
    """Return the error message for issuing the Temporal command `description` before the pivot."""
    return (
        f"{description} is a raw Temporal command before the pivot, so a rollback cannot "
        "compensate it; use a step with a compensation or read_only=True, such as "
        'step(an_activity), move it after pivot(), or allow it with policy="off"'
    )


def get_missing_compensation_error(step: Step[..., Any]) -> str | None:
    """Return the error message for calling `step` before the pivot, or `None` if that is valid."""
    if step.compensation_definition or step.settings.read_only or step.origin is StepOrigin.SAGA:
        return None
    return (
        f"step {step.name} runs before the pivot and has no compensation; add "
        f"@{step.fn.__name__}.compensation, mark it read_only=True, or move it after pivot()"
    )


def get_confirmation_error(step: Step[..., Any]) -> str | None:
    """Return why the confirmation of `step` cannot be pending, whatever the `policy` is."""
    is_compensable = step.compensation_definition and not step.settings.read_only
    if is_compensable or not step.confirmation_definition:
        return None
    return (
        f"step {step.name} has a confirmation and runs before the pivot, so a rollback must cancel "
        f"it; give it a @{step.fn.__name__}.compensation, and no read_only=True"
    )
