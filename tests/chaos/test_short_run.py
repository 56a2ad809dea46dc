import asyncio

import pytest

from benchmarks.chaos.plan import Interruption, Mode, ProcessFault, RequestFault
from benchmarks.chaos.runner import run_chaos_test
from benchmarks.chaos.transport import CRASH_AFTER_COMMIT

# With this seed, 40 transfers are enough to include these faults.
SEED, TRANSFER_COUNT = 925, 40
EXPECTED_FAULTS = {*ProcessFault, *Interruption, RequestFault.LOST_REPLY, CRASH_AFTER_COMMIT}


@pytest.mark.timeout(400)
async def test_short_chaos_run_leaves_no_partially_applied_transfer(tmp_path_factory):
    # The runs are concurrent because each spends most of its time waiting for timeouts.
    runs = [
        run_chaos_test(modes, SEED, TRANSFER_COUNT, tmp_path_factory.mktemp("chaos"))
        for modes in (set(), {Mode.LOCAL})
    ]
    for result in await asyncio.gather(*runs):
        assert result.violations == []
        assert set(result.fault_counts) >= EXPECTED_FAULTS
        assert result.after_repairs.whole_count > 0 < result.after_repairs.absent_count
        assert result.after_repairs.balance_discrepancy == result.after_repairs.listed_count == 0
