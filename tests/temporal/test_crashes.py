"""Durability when a worker process is killed and when the Temporal server restarts."""

import asyncio
import os
import socket
import sqlite3
import subprocess
import sys
from contextlib import closing
from datetime import timedelta
from functools import partial

import pytest
from pydantic_core import to_json

import sagas
from sagas import RolledBack, Status, Stuck
from sagas.client.dev_server import start_dev_server
from sagas.runtimes.temporal.history.payloads import wrap_json
from tests.support.backends import wait_for_error, wait_until
from tests.temporal import bank_worker


class BankController:
    """Controller of a `bank_worker` process that polls `queue`, and of its database at `path`."""

    def __init__(self, path, queue):
        self.path, self.queue, self.process = path, queue, None
        with closing(sqlite3.connect(path)) as connection:
            connection.executescript(bank_worker.SCHEMA)

    def execute_sql(self, statement, *parameters):
        """Execute `statement` with `parameters`, and return the first column of each row."""
        return [row[0] for row in bank_worker.execute_sql(statement, *parameters, path=self.path)]

    @property
    def accounts(self):
        return self.execute_sql("select account from entries order by 1")

    def start_worker(self, address):
        command = [sys.executable, bank_worker.__file__, address, self.queue]
        self.process = subprocess.Popen(command, env=os.environ | {"BANK_DATABASE": str(self.path)})

    def kill_worker(self):
        self.process.kill()
        self.process.wait()

    def set_breakpoints(self, *checkpoints):
        for checkpoint in checkpoints:
            self.execute_sql("insert into breakpoints values (?)", checkpoint)

    async def wait_for_checkpoints(self, *checkpoints):
        await wait_until(
            lambda: set(checkpoints) <= set(self.execute_sql("select checkpoint from log"))
        )

    async def start_saga(self, client, saga, *accounts):
        """Start `saga` with `accounts`, and return its handle.

        The workflow task timeout is short, so that Temporal detects a lost workflow task sooner.
        """
        saga_id = f"{self.queue}-{'-'.join(accounts)}"
        await client.start_workflow(
            saga.name,
            wrap_json(to_json(accounts)),
            id=saga_id,
            task_queue=self.queue,
            task_timeout=timedelta(seconds=6),
        )
        return saga.handle(client, saga_id)


@pytest.fixture
def bank(tmp_path, queue):
    bank = BankController(tmp_path / "bank.db", queue)
    yield bank
    bank.kill_worker()


async def test_sagas_finish_after_sigkill_during_step_and_during_rollback(client, address, bank):
    bank.set_breakpoints("posted loop", "deleted b")
    bank.execute_sql("insert into closed_accounts values ('c')")
    bank.start_worker(address)
    repeated_step_handle = await bank.start_saga(client, bank_worker.transfer_funds, "loop", "loop")
    rejected_handle = await bank.start_saga(client, bank_worker.transfer_funds, "a", "b", "c")
    await bank.wait_for_checkpoints("posted loop", "deleted b")
    bank.kill_worker()
    assert bank.accounts == ["a", "loop"]
    bank.execute_sql("delete from breakpoints")
    bank.start_worker(address)
    # The step has `attempts=1`, but an attempt lost in a crash is always retried.
    await repeated_step_handle.result(timeout=90)
    await wait_for_error(RolledBack, rejected_handle)
    assert bank.accounts == ["loop", "loop"]
    assert bank.execute_sql("select count(*) from log where checkpoint = 'deleted a'") == [1]


async def test_sagas_finish_after_server_restart(bank, tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    address, options = f"127.0.0.1:{port}", {"port": port, "database": tmp_path / "temporal.db"}
    server = await start_dev_server(**options)
    try:
        client = await sagas.connect(address)
        bank.set_breakpoints("posted x", "deleted b")
        bank.execute_sql("insert into closed_accounts values ('c')")
        bank.start_worker(address)
        completing_handle = await bank.start_saga(client, bank_worker.transfer_funds, "x", "y")
        rejected_handle = await bank.start_saga(client, bank_worker.transfer_funds, "a", "b", "c")
        results = asyncio.gather(
            completing_handle.result(timeout=120), wait_for_error(RolledBack, rejected_handle)
        )
        await bank.wait_for_checkpoints("posted x", "deleted b")
        await server.shutdown()
        bank.execute_sql("delete from breakpoints")
        server = await start_dev_server(**options)
        await results
        assert bank.accounts == ["x", "y"]
    finally:
        await server.shutdown()


async def test_saga_with_local_steps_in_lost_workflow_task_completes_or_gets_stuck(
    client, address, bank
):
    """Run one saga for each pair of `crash_index` and `rejected_index`.

    The worker is killed during step `crash_index`. Step `rejected_index`, unless it is None, raises
    `Rejected` when the lost workflow task is retried.
    """
    cases = [
        (crash_index, rejected_index)
        for crash_index in range(3)
        for rejected_index in (None, *range(3))
    ]
    accounts_by_case = {
        case: [f"{case[0]}{case[1]}.{index}" for index in range(3)] for case in cases
    }
    breakpoints = [f"posted {accounts_by_case[case][case[0]]}" for case in cases]
    breakpoints += ["posted cancelled.1", "posted diverged.1"]
    bank.set_breakpoints(*breakpoints, "posted clocked.1")
    bank.start_worker(address)
    start_transfer = partial(bank.start_saga, client, bank_worker.transfer_funds_locally)
    await (await start_transfer("warm")).result(timeout=60)
    handles = {case: await start_transfer(*accounts_by_case[case]) for case in cases}
    cancelled_handle = await start_transfer("cancelled.0", "cancelled.1", "cancelled.2")
    diverged_handle = await start_transfer("diverged.0", "diverged.1")
    clock_handle = await start_transfer("clocked.0", "clock", "clocked.1", "clocked.2")
    await bank.wait_for_checkpoints(*breakpoints, "posted clocked.1")
    bank.kill_worker()
    bank.execute_sql("delete from breakpoints")
    for case in cases:
        if case[1] is not None:
            bank.execute_sql(
                "insert into closed_accounts values (?)", accounts_by_case[case][case[1]]
            )
    bank.execute_sql("insert into closed_accounts values ('clocked.2'), ('diverged.0')")
    for handle in (cancelled_handle, diverged_handle):
        await client.get_workflow_handle(handle.id).cancel()
    bank.start_worker(address)

    for case, handle in handles.items():
        if case[1] is None:
            await handle.result(timeout=90)
            assert set(accounts_by_case[case]) <= set(bank.accounts)
        else:
            assert "a workflow task was also lost" in str(await wait_for_error(Stuck, handle))
    assert len(bank.accounts) == len(set(bank.accounts))
    # A cancellation applies after the lost steps are repeated, unless one of them is now rejected.
    assert "lost" in str(await wait_for_error(Stuck, diverged_handle))
    assert await cancelled_handle.cancel()
    await wait_for_error(RolledBack, cancelled_handle)
    assert not [account for account in bank.accounts if account.startswith("cancelled")]
    # After `now()`, the next step ran as a regular activity, which recorded the first step in the
    # history. This saga therefore has no unrecorded step, and can roll back.
    await wait_for_error(RolledBack, clock_handle)
    assert not [account for account in bank.accounts if account.startswith("clocked")]

    # `retry` returns one saga to the code path of its lost workflow task. `reject` confirms the
    # rejection in another saga, which then rolls back.
    bank.execute_sql("delete from closed_accounts")
    await handles[2, 0].retry()
    await handles[2, 0].result(timeout=60)
    await handles[0, 2].reject()
    assert (await wait_for_error(RolledBack, handles[0, 2])).report.status is Status.COMPENSATED
    assert not set(accounts_by_case[0, 2]) & set(bank.accounts)
