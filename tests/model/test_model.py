import pytest

from sagas import Status
from tests.model.plans import Fault
from tests.model.runner import BATCH_SIZE, run_batch

SEED = 1


@pytest.mark.timeout(900)
async def test_generated_sagas_keep_guarantee_under_generated_faults(tmp_path):
    result = await run_batch(SEED, range(BATCH_SIZE), tmp_path)
    assert not result.violations, "\n".join(map(str, result.violations))
    assert set(result.fault_counts) == set(Fault)
    assert set(result.status_counts) >= {Status.COMPLETED, Status.COMPENSATED}
