"""Makes a managed activity look like an ordinary one to its step and to other interceptors."""

from typing import Any

from temporalio import activity, client, worker
from temporalio.exceptions import ApplicationError

from sagas.runtimes.temporal.attempt_state import AttemptState, current_attempt_state
from sagas.runtimes.temporal.external_heartbeats import ExternalHeartbeatInterceptor
from sagas.runtimes.temporal.local_batches.executor import BatchInterceptor


def install_step_interceptor(config: worker.WorkerConfig) -> None:
    """Put the library's outer activity interceptors first in the worker that `config` defines."""
    client_config = config["client"].config(active_config=True)
    interceptors = client_config["interceptors"]
    if any(isinstance(interceptor, StepInterceptor) for interceptor in interceptors):
        return
    first = BatchInterceptor(), StepInterceptor(config["client"])
    if not any(map(_intercepts_activities, interceptors)):
        config["interceptors"] = [*first, *config.get("interceptors", ())]
        return
    # The SDK puts the interceptors of the client before those of the worker.
    client_config["interceptors"] = [*first, *interceptors]
    client_config["plugins"] = []  # The active configuration already has their changes.
    config["client"] = client.Client(**client_config)


def _intercepts_activities(interceptor: object) -> bool:
    return (
        isinstance(interceptor, worker.Interceptor)
        and type(interceptor).intercept_activity is not worker.Interceptor.intercept_activity
    )


class StepInterceptor(client.Interceptor, worker.Interceptor):
    """Must precede the application's interceptors. It affects only the activities of steps.

    A managed activity raises the step's own exception through the other interceptors, and this
    one replaces it with the response that the engine expects.
    """

    def __init__(self, worker_client: client.Client) -> None:
        self._client = worker_client

    def intercept_activity(
        self, next: worker.ActivityInboundInterceptor
    ) -> worker.ActivityInboundInterceptor:
        return _InboundInterceptor(ExternalHeartbeatInterceptor(next, self._client))


class _InboundInterceptor(worker.ActivityInboundInterceptor):
    def init(self, outbound: worker.ActivityOutboundInterceptor) -> None:
        self._state = AttemptState(outbound.info(), outbound.heartbeat)
        super().init(_OutboundInterceptor(outbound, self._state))

    async def execute_activity(self, input: worker.ExecuteActivityInput) -> Any:
        state = self._state
        current_attempt_state.set(state)  # Each activity runs in its own task.
        try:
            result = await self.next.execute_activity(input)
        except Exception:
            if state.response is None:
                raise
        # An interceptor that suppresses the step's exception must not make the step succeed.
        if isinstance(state.response, ApplicationError):
            raise state.response
        return result if state.response is None else state.response


class _OutboundInterceptor(worker.ActivityOutboundInterceptor):
    def __init__(self, next: worker.ActivityOutboundInterceptor, state: AttemptState) -> None:
        super().__init__(next)
        self._state = state

    def info(self) -> activity.Info:
        return self._state.info

    def heartbeat(self, *details: Any) -> None:
        self._state.record_heartbeat(details)
