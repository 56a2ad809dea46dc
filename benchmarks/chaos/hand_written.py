"""The transfer saga, written defensively with only the Temporal SDK.

Each compensation is registered before its step runs. Every request has an idempotency key, and
compensating a leg that was not posted is a no-op. Cancellation waits for the running activity. It
interrupts neither the rollback nor the confirmation, both of which retry without limit.
"""

import asyncio
from collections.abc import Coroutine
from contextlib import suppress
from datetime import timedelta
from typing import Any

from temporalio import activity, workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError, ApplicationError

with workflow.unsafe.imports_passed_through():
    from sqlalchemy.dialects.postgresql import insert
    from sqlalchemy.ext.asyncio import AsyncConnection

    from benchmarks.chaos import bank
    from benchmarks.chaos.plan import (
        MAX_ATTEMPTS,
        STEP_TIMEOUT,
        Leg,
        Transfer,
        get_compensation_name,
        get_withdrawal_argument,
    )
    from benchmarks.chaos.transport import FaultyTransport, Request

TASK_QUEUE = "hand-written"


class TransferActivities:
    def __init__(self, transport: FaultyTransport) -> None:
        self._transport = transport

    @activity.defn
    async def post_leg(self, transfer: Transfer, leg: Leg) -> None:
        async def post_leg_once(tx: AsyncConnection) -> None:
            if await _insert_idempotency_key(tx, f"{transfer.id} {leg}"):
                await bank.post_leg(tx, transfer, leg)

        try:
            await self._send_with_heartbeats(transfer, leg, post_leg_once)
        except bank.Declined as error:
            raise ApplicationError(str(error), type="Declined", non_retryable=True) from None

    @activity.defn
    async def reverse_leg(self, transfer: Transfer, leg: Leg) -> None:
        request_name = get_compensation_name(leg)

        async def reverse_leg_once(tx: AsyncConnection) -> None:
            table = bank.idempotency_keys
            is_posted = await tx.scalar(table.select().where(table.c.key == f"{transfer.id} {leg}"))
            if is_posted and await _insert_idempotency_key(tx, f"{transfer.id} {request_name}"):
                await bank.reverse_leg(tx, transfer, leg)

        await self._send_with_heartbeats(transfer, request_name, reverse_leg_once)

    async def _send_with_heartbeats(
        self, transfer: Transfer, request_name: str, request: Request
    ) -> None:
        async def send_heartbeats() -> None:
            while True:
                await asyncio.sleep(1)
                activity.heartbeat()

        heartbeat_task = asyncio.create_task(send_heartbeats())
        try:
            attempt = activity.info().attempt
            await self._transport.send_request(transfer, request_name, attempt, request)
        finally:
            heartbeat_task.cancel()


@workflow.defn
class HandWrittenTransfer:
    @workflow.run
    async def run(self, transfer: Transfer) -> None:
        compensation_stack: list[Leg] = []
        try:
            for leg in (Leg.WITHDRAW, Leg.DEPOSIT):
                compensation_stack.append(leg)
                await _execute_activity("post_leg", transfer, leg, MAX_ATTEMPTS)
                # No `CancelledError` is raised if the activity completes despite the cancellation.
                if workflow.cancellation_reason() is not None:
                    raise asyncio.CancelledError
            await _run_ignoring_cancellation(_execute_activity("post_leg", transfer, Leg.CONFIRM))
        except ActivityError, asyncio.CancelledError:
            for leg in reversed(compensation_stack):
                await _run_ignoring_cancellation(_execute_activity("reverse_leg", transfer, leg))
            raise
        await _run_ignoring_cancellation(_execute_activity("post_leg", transfer, Leg.NOTIFY))


async def _insert_idempotency_key(tx: AsyncConnection, idempotency_key: str) -> bool:
    """Insert `idempotency_key`. Return False if it already exists."""
    table = bank.idempotency_keys
    statement = insert(table).values(key=idempotency_key).on_conflict_do_nothing()
    return await tx.scalar(statement.returning(table.c.key)) is not None


async def _execute_activity(name: str, transfer: Transfer, leg: Leg, max_attempts: int = 0) -> None:
    """Execute the activity `name`. With `max_attempts=0` it is retried without limit."""
    await workflow.execute_activity(
        name,
        args=[get_withdrawal_argument(transfer) if leg is Leg.WITHDRAW else transfer, leg],
        start_to_close_timeout=timedelta(seconds=STEP_TIMEOUT),
        heartbeat_timeout=timedelta(seconds=STEP_TIMEOUT),
        retry_policy=RetryPolicy(timedelta(seconds=0.25), 2, timedelta(seconds=2), max_attempts),
        cancellation_type=workflow.ActivityCancellationType.WAIT_CANCELLATION_COMPLETED,
    )


async def _run_ignoring_cancellation(coroutine: Coroutine[Any, Any, None]) -> None:
    task = asyncio.create_task(coroutine)
    while not task.done():
        with suppress(asyncio.CancelledError):
            await asyncio.shield(task)
    task.result()
