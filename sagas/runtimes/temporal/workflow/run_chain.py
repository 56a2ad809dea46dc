"""The state that the current run received from the runs that it continues."""

import asyncio
from datetime import timedelta

from temporalio import workflow
from temporalio.common import RawValue
from temporalio.exceptions import FailureError

from sagas.definitions.serialization import Json
from sagas.engine.carried_state import CarriedState
from sagas.engine.failures import Blocked
from sagas.runtimes.temporal.history.names import (
    CARRIED_STATE_HEADER,
    CARRIED_STATE_MEMO_KEY,
    READ_SIGNALS_ACTIVITY,
)
from sagas.runtimes.temporal.history.payloads import extract_json
from sagas.runtimes.temporal.history.schema import CARRIED_STATE
from sagas.runtimes.temporal.signal_reader import parse_signal_page

_CHAIN_ATTRIBUTE = "__sagas_run_chain__"
_READ_TIMEOUT = timedelta(minutes=5)
_MAX_MEMO_BYTES = 32_000
"""The visibility store has a copy of the memo, so it must stay small."""


def get_run_chain() -> RunChain:
    """Return the `RunChain` of the current workflow, creating it on the first call."""
    chain: RunChain | None = getattr(workflow.instance(), _CHAIN_ATTRIBUTE, None)
    if chain is None:
        chain = RunChain(_read_carried_state())
        setattr(workflow.instance(), _CHAIN_ATTRIBUTE, chain)
    return chain


class RunChain:
    """Starts from the previous run's `state`, and builds the state for the next run.

    Attributes:
        has_applied_effects: Whether a saga of this run or an earlier one continued as new with
            side effects applied.
        abandonment: The last close in the chain that needs an operator.
        signals: The values of the signals that this run has not waited for, by name.
        is_handler_continuing: Whether a signal handler is closing the saga to continue as new.
        was_task_retried: Whether an operator has retried a workflow task of this run.
    """

    def __init__(self, state: CarriedState) -> None:
        self._state = state
        self.has_applied_effects = state.has_applied_effects
        self.abandonment = state.abandonment
        self.signals: dict[str, list[Json]] = {
            name: [text.encode("latin-1") for text in texts]
            for name, texts in state.signals.items()
        }
        self.is_handler_continuing = False
        self.was_task_retried = False
        self._load_task: asyncio.Task[None] | None = None

    @property
    def has_earlier_effects(self) -> bool:
        return self._state.has_applied_effects

    @property
    def has_carried_signals(self) -> bool:
        return bool(self._state.signals or self._state.signal_counts)

    def discard_carried_signals(self) -> None:
        self._state.signals, self._state.signal_counts, self.signals = {}, {}, {}

    async def load_signals(self) -> None:
        """Return when `signals` has the values that the memo was too small for."""
        if self._state.signal_counts:
            self._load_task = self._load_task or asyncio.create_task(self._read_signal_pages())
            await asyncio.shield(self._load_task)

    def build_next_state(self) -> CarriedState:
        state = CarriedState(workflow.info().run_id, self.has_applied_effects, self.abandonment)
        signals = {name: values for name, values in self.signals.items() if values}
        state.signals = {
            name: [data.decode("latin-1") for data in values] for name, values in signals.items()
        }
        if len(CARRIED_STATE.serialize(state)) > _MAX_MEMO_BYTES:
            state.signals = {}
            state.signal_counts = {name: len(values) for name, values in signals.items()}
        return state

    async def _read_signal_pages(self) -> None:
        state, offset = self._state, 0
        while offset < sum(state.signal_counts.values()):
            try:
                page = await workflow.execute_local_activity(
                    READ_SIGNALS_ACTIVITY,
                    args=[CARRIED_STATE.to_payload(state), offset],
                    result_type=RawValue,
                    start_to_close_timeout=_READ_TIMEOUT,
                )
            except FailureError as error:
                raise Blocked(
                    f"the history of run {state.run_id} has been deleted, with the signal values "
                    "that it did not consume; terminate this saga and recover it"
                ) from error
            for name, data in parse_signal_page(page):
                self.signals.setdefault(name, []).append(data)
                offset += 1
            # Ends the workflow task, whose completion must fit in one gRPC message.
            await workflow.sleep(0.001, summary="record this page of signals")


def _read_carried_state() -> CarriedState:
    info = workflow.info()
    payload = info.raw_memo.get(CARRIED_STATE_MEMO_KEY)
    if payload is None:
        return CarriedState()
    payload = info.headers.get(CARRIED_STATE_HEADER, payload)
    return CARRIED_STATE.deserialize(extract_json(RawValue(payload))).select_for_run(
        info.continued_run_id, attempt=info.attempt, is_cron=bool(info.cron_schedule)
    )
