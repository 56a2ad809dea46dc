"""The saga that runs in place of a mocked saga or a stub, on either runtime.

Its body is one step, to which the harness applies the mock. It therefore has an id, a report and a
compensation stack, as the saga that it replaces would.
"""

import copy
from functools import lru_cache
from typing import Any

from sagas.definitions.retry import Retry
from sagas.definitions.saga import SagaDefinition, SagaStep
from sagas.definitions.saga_options import SagaSettings
from sagas.definitions.step import Compensation, Step, StepOrigin
from sagas.definitions.step_options import StepSettings


class SagaBodyStep(Step[..., Any]):
    """The step that replaces the body of `saga`. It has no code of its own."""

    def __init__(self, saga: SagaDefinition[..., Any]) -> None:
        settings = StepSettings(retry=Retry(1), settle=0)
        super().__init__(saga.fn, saga.name, settings, StepOrigin.MANAGED)
        self.saga = saga
        name = f"rollback of {saga.name}"
        self._compensation = Compensation(name, _do_nothing, StepSettings(), self)


def get_saga_double[S: SagaDefinition[..., Any]](saga: S) -> S:
    """Return the replacement of `saga`. It keeps `@a_saga.compensation`, except that of a stub."""
    double: S = _build_double(saga.step.saga)
    return double


@lru_cache(maxsize=256)
def _build_double(saga: SagaDefinition[..., Any]) -> Any:
    body_step, double = SagaBodyStep(saga), copy.copy(saga)

    async def call_mock(*args: Any, **kwargs: Any) -> Any:
        return await body_step(*args, **kwargs)

    double.step, double._original = SagaStep(double), double
    double.fn, double.explicit_options, double.settings = call_mock, {}, SagaSettings()
    if not saga.is_stub:
        double.step._compensation = saga.step.compensation_definition
    for cached_name in ("references", "resources", "is_stub"):
        vars(double).pop(cached_name, None)
    double.references.append(body_step)
    return double


async def _do_nothing(*args: Any, **kwargs: Any) -> None:
    pass
