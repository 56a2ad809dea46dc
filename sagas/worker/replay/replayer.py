"""Runs the SDK's replayer on saga histories, and classifies each result."""

from collections.abc import AsyncIterator, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack
from pathlib import Path
from types import ModuleType

from temporalio import worker
from temporalio.client import Client, WorkflowHistory
from temporalio.converter import DataConverter
from temporalio.runtime import Runtime
from temporalio.workflow import NondeterminismError

from sagas.analysis.workflow_definition import get_workflow_definition
from sagas.definitions.errors import DefinitionError, InvalidValue, NeedsCodec
from sagas.definitions.module_globals import get_globals
from sagas.definitions.references import find_references
from sagas.definitions.saga import SagaDefinition
from sagas.definitions.step import Step
from sagas.engine.divergence import ExecutionTrace, find_divergence, find_renamed_signals
from sagas.runtimes.temporal.throttling import get_retrying_client
from sagas.worker.plugin import Plugin
from sagas.worker.replay.core_errors import extract_failure_message
from sagas.worker.replay.failed_tasks import mark_failed_task_completed
from sagas.worker.replay.history_files import find_history_files, load_history
from sagas.worker.replay.open_sagas import (
    fetch_histories,
    is_internal_workflow,
    select_open_executions,
)
from sagas.worker.replay.results import ReplayOutcome, ReplayResult, ReplaySummary
from sagas.worker.replay.traces import ReplayRecorder, read_recorded_trace

type _HistoryStream = AsyncIterator[tuple[WorkflowHistory, str | None]]
"""Histories, each with the path of its file, or `None` if it was fetched from the server."""


class SagaReplayer:
    """Replays histories against the sagas, steps and workflow classes of `modules`.

    Args:
        modules: The modules to be deployed.
        data_converter: The application's data converter, including its payload codec.
        namespace: The namespace of the histories. A payload codec may select its key by it.
        runtime: The SDK runtime for the replay, or `None` for the default runtime.

    Raises:
        DefinitionError: `modules` contain an invalid definition, or no saga and no workflow.
    """

    def __init__(
        self,
        modules: Sequence[ModuleType],
        data_converter: DataConverter,
        namespace: str = "default",
        runtime: Runtime | None = None,
    ) -> None:
        members = [member for module in modules for member in get_globals(vars(module))]
        names_by_class = {
            member: definition.name
            for member in members
            if (definition := get_workflow_definition(member))
        }
        self._workflow_classes = list(names_by_class)
        members += [
            reference for cls in self._workflow_classes for reference in find_references(cls)
        ]
        # The history of a stub's saga belongs to another service's code.
        sagas = [item for item in members if isinstance(item, SagaDefinition) and not item.is_stub]
        self._plugin = Plugin(*sagas, *(member for member in members if isinstance(member, Step)))
        children = {child.name: child for saga in sagas for child in saga.find_children()}
        self._sagas_by_name = children | self._plugin.registry.sagas
        self._workflow_names = {*self._sagas_by_name, *names_by_class.values()}
        if not self._workflow_names:
            module_names = ", ".join(module.__name__ for module in modules)
            problem = f"{module_names} has no saga and no workflow class"
            raise DefinitionError([f"{problem}; pass the module that defines them"])
        self._data_converter, self._namespace, self._runtime = data_converter, namespace, runtime

    async def replay_saved_histories(self, path: Path) -> ReplaySummary:
        """Replay the file `path`, or every `.json` file under the directory `path`."""
        files = find_history_files(path)
        summary = ReplaySummary()

        async def load_histories() -> _HistoryStream:
            for file in files:
                try:
                    yield load_history(file), str(file)
                except InvalidValue as error:
                    summary.replayed.append(
                        ReplayResult(file.stem, "", "unreadable", str(error), str(file))
                    )

        await self._replay_histories(load_histories(), summary)
        return summary

    async def replay_open_sagas(
        self, client: Client, task_queues: Collection[str] = (), build_ids: Collection[str] = ()
    ) -> ReplaySummary:
        """Replay the open sagas on `task_queues`, or by default all that this code would serve.

        A pinned saga is replayed only if the build id of its version is in `build_ids`.
        """
        client = get_retrying_client(client)
        summary = ReplaySummary()
        executions = await select_open_executions(
            client, self._plugin.registry, self._workflow_names, task_queues, build_ids, summary
        )
        histories = ((history, None) async for history in fetch_histories(client, executions))
        await self._replay_histories(histories, summary)
        return summary

    async def _replay_histories(self, histories: _HistoryStream, summary: ReplaySummary) -> None:
        """Replay `histories` one at a time, and append a result for each to `summary`."""
        recorder = ReplayRecorder()
        # The recorded trace, saga name and file of the one history that is being replayed.
        in_progress: list[tuple[ExecutionTrace, str, str | None]] = []

        async def filter_replayable_histories() -> AsyncIterator[WorkflowHistory]:
            async for history, file in histories:
                start_attributes = history.events[0].workflow_execution_started_event_attributes
                name = start_attributes.workflow_type.name
                if is_internal_workflow(name):
                    continue
                try:
                    recorded, name = await read_recorded_trace(
                        history, self._sagas_by_name, self._data_converter, self._namespace
                    )
                except Exception as error:  # A codec with the wrong key may raise any exception.
                    reason = _format_decode_error(error)
                    summary.replayed.append(
                        ReplayResult(history.workflow_id, name, "unreadable", reason, file)
                    )
                    continue
                if name in self._workflow_names or None in self._workflow_names:
                    recorder.trace = ExecutionTrace()
                    in_progress[:] = [(recorded, name, file)]
                    yield mark_failed_task_completed(history)
                else:
                    reason = f"the code has no saga {name!r}; keep that name until its runs close"
                    summary.replayed.append(
                        ReplayResult(history.workflow_id, name, "blocked", reason, file)
                    )

        async with AsyncExitStack() as stack:
            sdk_replayer = worker.Replayer(
                workflows=self._workflow_classes,
                plugins=[self._plugin],
                interceptors=[recorder],
                data_converter=self._data_converter,
                namespace=self._namespace,
                runtime=self._runtime,
                workflow_task_executor=stack.enter_context(ThreadPoolExecutor(1)),
            )
            try:
                results = await stack.enter_async_context(
                    sdk_replayer.workflow_replay_iterator(filter_replayable_histories())
                )
            except RuntimeError as error:
                fix = "the workflow's module must be importable in Temporal's sandbox"
                raise DefinitionError([f"{error} ({error.__cause__}); {fix}"]) from None
            async for result in results:
                recorded, name, file = in_progress[0]
                outcome, reason = _classify_replay(recorded, recorder.trace, result.replay_failure)
                summary.replayed.append(
                    ReplayResult(result.history.workflow_id, name, outcome, reason, file)
                )


def _classify_replay(
    recorded: ExecutionTrace, replayed: ExecutionTrace, failure: Exception | None
) -> tuple[ReplayOutcome, str]:
    """Return the outcome of a replay and its reason. `failure` is the SDK's replay failure."""
    divergence = find_divergence(recorded, replayed)
    if failure is None:
        if divergence:
            return "changed" if recorded.is_format_1 else "blocked", divergence
        renamed = next(iter(find_renamed_signals(recorded, replayed).values()), None)
        return ("changed", renamed) if renamed else ("ok", "")
    message = extract_failure_message(str(failure))
    if not isinstance(failure, NondeterminismError):
        return "blocked", message
    reason = divergence or "the commands of this code do not match the history"
    return "blocked", f"{reason} ({message})"


def _format_decode_error(error: Exception) -> str:
    cause = str(error).partition(";")[0] if isinstance(error, NeedsCodec) else repr(error)
    return f"the payloads cannot be decoded: {cause}; pass the application's codec with --codec"
