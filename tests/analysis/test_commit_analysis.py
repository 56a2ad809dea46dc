"""`check` and `graph` on confirmations and independent transactions."""

import sys
from contextlib import suppress

from sagas import Rejected, pivot, saga, step, transaction
from sagas.analysis.check import check_modules
from sagas.analysis.flow_builder import build_saga_flow
from sagas.analysis.outline import build_outline
from sagas.analysis.saga_diagram import render_saga_diagram


@step
async def hold_box() -> None: ...


@hold_box.compensation
async def release_box(result: None) -> None: ...


@hold_box.confirmation
async def ship_box(result: None) -> None: ...


@step
async def charge_card() -> None: ...


@charge_card.confirmation
async def capture_charge(result: None) -> None: ...


@saga
async def bill_months() -> None:
    await pivot()
    for _ in range(12):
        with suppress(Rejected):
            async with transaction(independent=True):
                await hold_box()
                await pivot(charge_card())


@saga(policy="off")
async def charge_before_pivot() -> None:
    async with transaction(independent=True):
        await pivot()
    await charge_card()


def test_check_gives_each_transaction_its_own_pivot():
    (finding,) = check_modules([sys.modules[__name__]]).findings
    assert finding.code == "missing-compensation"
    assert finding.problem.startswith("step charge_card has a confirmation")


def test_graph_has_transaction_compensation_and_confirmation():
    diagram = render_saga_diagram(build_outline("bill_months", build_saga_flow(bill_months)))
    assert all(name in diagram for name in ("transaction", "release_box", "ship_box"))
