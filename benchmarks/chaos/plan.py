"""Generate the transfers and the fault schedule deterministically from a seed."""

import os
from dataclasses import dataclass, replace
from enum import StrEnum
from itertools import product
from math import ceil
from random import Random

ACCOUNT_COUNT = 100
WORKER_COUNT = 3
STEP_TIMEOUT = 4.0
MAX_ATTEMPTS = 3
_TRANSFERS_PER_PROCESS_FAULT = 80
_TRANSFERS_PER_CRASH = 40
_MAX_CHANGED_TRANSFERS = 10
VERSION_VARIABLE = "CHAOS_CODE_VERSION"


class Mode(StrEnum):
    """An option of a chaos run. Its value is the name of the command-line flag."""

    LOCAL = "local"
    AUTO_RECOVER = "auto-recover"
    COMPOSED = "composed"
    HAND_WRITTEN = "hand-written"


class CodeVersion(StrEnum):
    ORIGINAL = "original"
    CHANGED = "changed"
    """Adds an optional field to every argument, and changes an argument of some transfers."""
    FIXED = "fixed"
    """Has the optional field, and the original arguments."""


_CODE_VERSION = CodeVersion(os.environ.get(VERSION_VARIABLE, CodeVersion.ORIGINAL))


class Leg(StrEnum):
    """The steps of a transfer, in order. The pivot step `CONFIRM` and `NOTIFY` move no funds."""

    WITHDRAW = "withdraw"
    DEPOSIT = "deposit"
    CONFIRM = "confirm"
    NOTIFY = "notify"


class RequestFault(StrEnum):
    """A fault injected into one request from a step to the bank."""

    LOST_REQUEST = "lost request"
    LOST_REPLY = "lost reply"
    LATE_REQUEST = "late request"
    COMMIT_AFTER_TIMEOUT = "commit after the timeout"
    HANG_AFTER_COMMIT = "hang after commit"
    SLOW_REQUEST = "slow request"


class ProcessFault(StrEnum):
    """A signal sent to a worker or to the Temporal server."""

    KILL_WORKER = "SIGKILL"
    SUSPEND_WORKER = "SIGSTOP"
    DRAIN_WORKER = "SIGTERM"
    RESTART_SERVER = "server restart"
    DEPLOY = "deploy"


class Interruption(StrEnum):
    """A client request that stops a running workflow."""

    CANCEL = "cancel"
    TERMINATE = "termination"
    RESET = "reset"
    REUSE_ID = "reused id"
    """A termination, then a second start of the same workflow id."""


_INTERRUPTION_RATES = {
    Interruption.CANCEL: 0.08,
    Interruption.TERMINATE: 0.05,
    Interruption.RESET: 0.03,
    Interruption.REUSE_ID: 0.02,
}


@dataclass(frozen=True)
class Transfer:
    """The workflow input: `amount` moves from account `source` to account `target`."""

    id: str
    source: int
    target: int
    amount: int
    is_suspicious: bool
    """If True, the bank rejects the `CONFIRM` leg."""
    request_faults: dict[str, list[RequestFault]]
    """The faults of the first attempts, by the name of the leg or of its compensation."""
    crash_after: Leg | None = None
    """The first worker that commits this leg is killed immediately after the commit."""
    fails_after_crash: bool = False
    """If True, the first leg fails after the crash, so a re-execution takes another code path."""
    is_changed_by_deploy: bool = False
    reference: str = "original"
    """Stored with a posting. A reversal finds only a posting that has the same reference."""
    if _CODE_VERSION is not CodeVersion.ORIGINAL:
        note: str = ""


@dataclass(frozen=True)
class PlannedTransfer:
    """A transfer, with the faults to inject into its workflow and the cluster when it starts."""

    transfer: Transfer
    interruption: Interruption | None
    interrupt_after_entry_count: int
    """The number of ledger entries that the transfer has when `interruption` is sent."""
    reset_fraction: float
    """The position of a reset point among the completed workflow tasks, from 0 to below 1."""
    process_fault: ProcessFault | None
    worker_index: int
    """The worker that `process_fault` targets."""
    frozen_account_ids: list[int]


def generate_plan(seed: int, transfer_count: int) -> list[PlannedTransfer]:
    """Return `transfer_count` transfers with their faults. The same `seed` gives the same plan."""
    random = Random(seed)
    repeated_faults = [fault for fault in ProcessFault if fault is not ProcessFault.DEPLOY]
    cycle_count = max(transfer_count // (_TRANSFERS_PER_PROCESS_FAULT * len(repeated_faults)), 1)
    process_faults = [
        fault
        for _ in range(cycle_count)
        for fault in random.sample(repeated_faults, len(repeated_faults))
    ]
    process_faults.insert(len(process_faults) // 2, ProcessFault.DEPLOY)
    process_fault_by_index = {
        (fault_index + 1) * transfer_count // (len(process_faults) + 1): fault
        for fault_index, fault in enumerate(process_faults)
    }
    crashes = random.sample(list(product(Leg, (True, False))), 2 * len(Leg))
    crash_by_index = _assign_random_indexes(
        random, crashes[: transfer_count // _TRANSFERS_PER_CRASH], transfer_count
    )
    interruptions = [
        interruption
        for interruption, rate in _INTERRUPTION_RATES.items()
        for _ in range(ceil(rate * transfer_count))
    ]
    interruption_by_index = _assign_random_indexes(random, interruptions, transfer_count)
    plan = [
        _generate_transfer(
            random,
            index,
            process_fault_by_index.get(index),
            crash_by_index.get(index),
            interruption_by_index.get(index),
        )
        for index in range(transfer_count)
    ]
    deploy_index = [planned.process_fault for planned in plan].index(ProcessFault.DEPLOY)
    indexes = [index for index in range(deploy_index + 1) if not plan[index].interruption]
    for index in indexes[-min(_MAX_CHANGED_TRANSFERS, ceil(transfer_count / 20)) :]:
        # The deposit hangs, so that the transfer is still open at the deploy.
        faults = {Leg.DEPOSIT: [RequestFault.HANG_AFTER_COMMIT] * (MAX_ATTEMPTS - index % 2)}
        transfer = replace(plan[index].transfer, is_changed_by_deploy=True, request_faults=faults)
        plan[index] = replace(plan[index], transfer=transfer)
    return plan


def get_withdrawal_argument(transfer: Transfer) -> Transfer:
    """Return the argument that this process's version of the code passes to the first step."""
    is_changed = transfer.is_changed_by_deploy and _CODE_VERSION is CodeVersion.CHANGED
    return replace(transfer, reference="changed") if is_changed else transfer


def get_transfer_id(saga_id: str) -> str:
    """Return the id of the transfer that `saga_id`, which may be a child's, belongs to."""
    return saga_id.partition("/")[0]


def get_compensation_name(leg: Leg) -> str:
    """Return the request name of the compensation of `leg`."""
    return f"undo {leg}"


def _assign_random_indexes[T](random: Random, faults: list[T], transfer_count: int) -> dict[int, T]:
    """Return `faults` keyed by distinct random indexes below `transfer_count`."""
    return dict(zip(random.sample(range(transfer_count), len(faults)), faults, strict=True))


def _generate_transfer(
    random: Random,
    index: int,
    process_fault: ProcessFault | None,
    crash: tuple[Leg, bool] | None,
    interruption: Interruption | None,
) -> PlannedTransfer:
    request_faults: dict[str, list[RequestFault]] = {}
    for request_name in [*Leg, *map(get_compensation_name, (Leg.WITHDRAW, Leg.DEPOSIT))]:
        if random.random() < 0.07:
            fault_count = random.choice([1, 1, MAX_ATTEMPTS])
            request_faults[request_name] = random.choices(list(RequestFault), k=fault_count)
    interrupted_leg_index = random.randrange(len(Leg))
    if interruption:
        # Without a slow request, the transfer usually finishes before the interruption arrives.
        request_faults.setdefault(list(Leg)[interrupted_leg_index], [RequestFault.SLOW_REQUEST])
    source, target = random.sample(range(ACCOUNT_COUNT), 2)
    crash_after, fails_after_crash = crash or (None, False)
    transfer = Transfer(
        id=f"transfer-{index}",
        source=source,
        target=target,
        amount=random.randint(1, 400),
        is_suspicious=random.random() < 0.04,
        request_faults=request_faults,
        crash_after=crash_after,
        fails_after_crash=fails_after_crash,
    )
    frozen_account_ids = random.sample(range(ACCOUNT_COUNT), ACCOUNT_COUNT // 20)
    return PlannedTransfer(
        transfer,
        interruption,
        interrupt_after_entry_count=interrupted_leg_index,
        reset_fraction=random.random(),
        process_fault=process_fault,
        worker_index=random.randrange(WORKER_COUNT),
        frozen_account_ids=frozen_account_ids,
    )
