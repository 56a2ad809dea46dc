"""`check`, `graph` and `replay` with child sagas, continued runs and saga compensations."""

import re
from pathlib import Path

import pytest
from temporalio.contrib.pydantic import pydantic_data_converter

import sagas
from sagas.analysis.check import check_modules
from sagas.worker.replay import SagaReplayer
from tests.analysis import composed_sagas
from tests.analysis.command import run_sagas_command
from tests.analysis.test_graph import parse_edges
from tests.support.backends import wait_for_report, wait_until

CHILD = """
import sagas

def define_child():
    @saga(name={name!r})
    async def run_child_saga(count: int) -> None:
        await step_a({argument})
        if count:
            await sagas.continue_as_new(count - 1)
        await approval.wait()

    return run_child_saga

class Children:
    child = define_child()

@saga(name="stub", task_queue="another service")
async def stub() -> None: ...
"""


def test_findings_match_expected_lines_codes_and_severities():
    lines = Path(composed_sagas.__file__).read_text().splitlines()
    markers = [
        (number, re.search(r"# ! (\S+) (\S+)$", line)) for number, line in enumerate(lines, 1)
    ]
    result = check_modules([composed_sagas])
    assert {(finding.line, finding.code, finding.severity) for finding in result.findings} == {
        (number, *marker.groups()) for number, marker in markers if marker
    }
    assert not result.unread


def test_worker_refuses_child_that_pivots_without_compensation():
    with pytest.raises(sagas.DefinitionError, match=r"@charge_card\.compensation"):
        sagas.Plugin(composed_sagas.run_invalid_children)
    sagas.Plugin(composed_sagas.run_valid_children, composed_sagas.continue_after_pivot)


async def test_graph_shows_children_continuation_and_saga_compensation():
    target = "tests.analysis.composed_sagas:bill_monthly"
    assert (await run_sagas_command("graph", target)).stdout.splitlines() == [
        "bill_monthly",
        "├── child saga ship_order  (compensation: rollback of ship_order)",
        "├── child saga pay_order  (compensation: refund_order)",
        "├── if month < 12",
        "│   └── continue_as_new",
        "├── pivot on child saga charge_card",
        "├── child workflow Invoice  (rolls forward)",
        "└── compensation cancel_subscription",
        "    └── email  (rolls forward)",
    ]
    edges = parse_edges((await run_sagas_command("graph", target, "--mermaid")).stdout)
    assert {"if month < 12 > yes > continue_as_new", "done > if compensated > email"} <= edges


async def test_replay_covers_continued_child_and_omits_pages(deployment, client, monkeypatch):
    monkeypatch.setattr("sagas.engine.limits.MAX_CARRIED_STACK_BYTES", 700)
    child_id = f"{deployment.queue}-child"

    def write_version(argument):
        definitions = CHILD.format(name=child_id, argument=argument)
        body = f"await Children.child.run_child({child_id!r}, 3)"
        return deployment.write_version(body, definitions=definitions)

    async def has_open_page():
        query = f"WorkflowType = 'sagas.page' AND TaskQueue = '{deployment.queue}'"
        return (await client.count_workflows(query)).count

    module = write_version("count")
    async with deployment.run_worker(module):
        handle = await module.place_order.start(client, f"{deployment.queue}-parent", 1)
        await module.ledger.wait_for_entry("A", times=4)
        child = module.Children.child.handle(client, child_id)
        await wait_for_report(child, lambda report: report.waiting_for)
    run_id = (await client.get_workflow_handle(child_id).describe()).run_id
    await deployment.wait_until_listed(child_id, f"RunId = '{run_id}'")
    await deployment.wait_until_listed(handle.id)
    await wait_until(has_open_page)

    async def replay_version(version):
        replayer = SagaReplayer([version], pydantic_data_converter)
        summary = await replayer.replay_open_sagas(client, [deployment.queue])
        assert not summary.skipped
        return {(result.id, result.outcome) for result in summary.replayed}

    assert await replay_version(module) == {(handle.id, "ok"), (child_id, "ok")}
    changed_version = write_version("count + 1")
    assert await replay_version(changed_version) == {(handle.id, "ok"), (child_id, "blocked")}
