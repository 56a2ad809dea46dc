"""The scripted operator, who empties the list with `sagas` commands and reads only the ledger."""

import asyncio
import json
import os
import shlex
import sys
from collections import Counter, defaultdict
from collections.abc import Mapping, Set
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sqlalchemy.ext.asyncio import AsyncEngine

from benchmarks.chaos import bank
from benchmarks.chaos.plan import Leg, Transfer, get_transfer_id
from sagas import Status

_POLL_INTERVAL = 2.0
_MAX_BLOCKED_RETRIES = 3
_CHANGE_OPTIONS = ("--yes", "--reason", "chaos run")
_LEG_BY_STEP_NAME = {leg.value: leg for leg in Leg} | {
    "debit_account": Leg.WITHDRAW,
    "credit_account": Leg.DEPOSIT,
}


def select_repair(
    name: str, net_postings: Mapping[Leg, int], *, is_in_doubt: bool, is_retryable: bool
) -> str:
    """Return the command for the incident of step, compensation or saga `name`."""
    if not is_retryable:
        return "resolve"
    if is_in_doubt and (leg := _LEG_BY_STEP_NAME.get(name)):
        return "resolve" if net_postings[leg] else "reject"
    return "retry"


@dataclass
class Operator:
    """Runs the `sagas` command against `address`, and appends each invocation to `log_path`."""

    address: str
    log_path: Path
    engine: AsyncEngine
    transfers: Mapping[str, Transfer]
    reused_ids: Set[str]
    command_counts: Counter[str] = field(default_factory=Counter)
    """By command, the number of sagas that accepted it."""
    cause_counts: Counter[str] = field(default_factory=Counter)
    """By status and error class, the number of sagas that were listed before any repair."""
    _unaccounted_ids: set[str] = field(default_factory=set)
    """The transfers for which the operator has undertaken to correct the ledger."""
    _blocked_retries: Counter[str] = field(default_factory=Counter)

    async def count_causes(self) -> None:
        for group in await self._run_command(
            "list", "--needs-person", "--group-by", "status,error"
        ):
            self.cause_counts[f"{group['status']} ({group['error'] or 'no error'})"] = group[
                "count"
            ]

    async def repair_sagas(self) -> None:
        """Return when no saga is open or listed."""
        idle_count = 0
        while idle_count < 2:  # The list is eventually consistent.
            ids_by_status: defaultdict[Status, list[str]] = defaultdict(list)
            for row in await self._run_command("list", "--needs-person"):
                ids_by_status[Status(row["status"])].append(row["id"])
            if ids_by_status.keys() & {Status.FAILED, Status.COMPENSATION_FAILED}:
                await self._change_sagas("resume", "--status", "failed,compensation_failed")
            if ids_by_status.get(Status.INTERRUPTED):
                await self._repair_interrupted_sagas()
            if blocked_ids := ids_by_status.get(Status.BLOCKED):
                await self._repair_blocked_sagas(blocked_ids)
            if stuck_ids := ids_by_status.get(Status.STUCK):
                await self._repair_stuck_sagas(stuck_ids)
            is_busy = ids_by_status or await self._run_command(
                "list", "--status", "pending,running,compensating,stuck"
            )
            idle_count = 0 if is_busy else idle_count + 1
            await asyncio.sleep(_POLL_INTERVAL)
        if self._unaccounted_ids:
            await self._reverse_unrecorded_postings()

    async def _repair_interrupted_sagas(self) -> None:
        results = await self._change_sagas("recover", "--all", "--no-wait")
        committed_ids = {
            result["id"]
            for result in results
            if (result["outcome"], result["status"]) == ("skipped", Status.INTERRUPTED)
        }
        # Resuming the first run of a reused id would make the transfer twice.
        if duplicate_ids := committed_ids & self.reused_ids:
            await self._change_sagas("acknowledge", *duplicate_ids)
            self._unaccounted_ids |= duplicate_ids
        if resumable_ids := committed_ids - duplicate_ids:
            await self._change_sagas("resume", *resumable_ids)

    async def _repair_blocked_sagas(self, saga_ids: list[str]) -> None:
        self._blocked_retries.update(saga_ids)
        await self._change_sagas("retry", "--status", "blocked")
        if min(self._blocked_retries[saga_id] for saga_id in saga_ids) > _MAX_BLOCKED_RETRIES:
            await self._change_sagas("cancel", "--force", "--all")

    async def _repair_stuck_sagas(self, saga_ids: list[str]) -> None:
        resolvable, rejectable, retryable = await asyncio.gather(
            *map(self._preview_repair, ("resolve", "reject", "retry"))
        )
        ledger = await self._read_ledger()
        ids_by_command: defaultdict[tuple[str, ...], list[str]] = defaultdict(list)
        # A parent mirrors the incident of its child, so only the child is repaired.
        for transfer_id, saga_id in {get_transfer_id(id): id for id in sorted(saga_ids)}.items():
            options: tuple[str, ...] = ()
            if name := resolvable.get(saga_id):
                is_in_doubt, is_retryable = saga_id in rejectable, saga_id in retryable
            elif incidents := (await self._run_command("show", saga_id))["incidents"]:
                name, options = incidents[0]["name"], ("--call", incidents[0]["name"])
                is_in_doubt, is_retryable = (
                    action in incidents[0]["actions"] for action in ("reject", "retry")
                )
            else:
                continue
            net_postings = ledger.count_net_postings(transfer_id)
            verb = select_repair(
                name, net_postings, is_in_doubt=is_in_doubt, is_retryable=is_retryable
            )
            ids_by_command[verb, *options].append(saga_id)
            if not is_retryable:
                self._unaccounted_ids.add(transfer_id)
        for command, ids in ids_by_command.items():
            await self._change_sagas(*command, *ids)

    async def _preview_repair(self, verb: str) -> dict[str, str]:
        """Return, by saga id, the name of the call that `verb` would apply to."""
        results = await self._run_command(verb, "--status", "stuck", "--dry-run")
        return {
            result["id"]: result["detail"].removeprefix(f"{verb} ")
            for result in results
            if result["outcome"] == "planned"
        }

    async def _reverse_unrecorded_postings(self) -> None:
        """Reverse the postings that the reports of the closed sagas do not account for.

        This cannot be done earlier: a saga that continues may repeat a step under the same
        idempotency key, and the barrier would then skip the posting.
        """
        completed_ids = {
            row["id"] for row in await self._run_command("list", "--status", "completed")
        }
        ledger = await self._read_ledger()
        for transfer_id in sorted(self._unaccounted_ids):
            excess = +Counter(
                {
                    leg: count - (transfer_id in completed_ids)
                    for leg, count in ledger.count_net_postings(transfer_id).items()
                }
            )
            if excess and transfer_id not in self.reused_ids:
                for step in (await self._run_command("show", transfer_id))["steps"]:
                    del excess[step["name"]]
            async with self.engine.begin() as tx:
                for leg in excess.elements():
                    await bank.reverse_leg_manually(tx, self.transfers[transfer_id], leg)

    async def _read_ledger(self) -> bank.Ledger:
        async with self.engine.connect() as connection:
            return await bank.read_ledger(connection)

    async def _change_sagas(self, verb: str, *args: str) -> list[dict[str, Any]]:
        results: list[dict[str, Any]] = await self._run_command(verb, *args, *_CHANGE_OPTIONS)
        self.command_counts.update(verb for result in results if result["outcome"] == "accepted")
        return results

    async def _run_command(self, *args: str) -> Any:
        """Run `sagas` with `args` and `--json`, and return its parsed output."""
        # The environment may configure another server's namespace and keys.
        env = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("TEMPORAL_", "SAGAS_"))
        } | {"TEMPORAL_ADDRESS": self.address, "TEMPORAL_CONFIG_FILE": os.devnull}
        pipe = asyncio.subprocess.PIPE
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "sagas.cli", *args, "--json"),
            stdin=asyncio.subprocess.DEVNULL,
            stdout=pipe,
            stderr=pipe,
            env=env,
        )
        try:
            stdout, stderr = (output.decode() for output in await process.communicate())
        finally:
            if process.returncode is None:
                process.kill()
                await process.wait()
        with self.log_path.open("a") as log_file:
            print(f"$ sagas {shlex.join(args)}\n{stdout}{stderr}", file=log_file)
        if not stdout:
            raise RuntimeError(f"`sagas {args[0]}` exited with code {process.returncode}: {stderr}")
        return json.loads(stdout)
