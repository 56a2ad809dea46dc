"""The spans and metrics of child sagas, continued runs and compensations after completion."""

import uuid

import sagas
from sagas import RolledBack, Stuck, saga
from tests.support.backends import wait_for_error, wait_until
from tests.support.ledger import ONE_ATTEMPT, Declined, define_sequence
from tests.telemetry.capture import format_span_tree


async def wait_for_saga_totals(telemetry, expected):
    """Wait for the metrics of sagas, which are counted after their workflow task, to match."""

    async def has_expected_totals():
        totals = await telemetry.collect_totals()
        return {name: total for name, total in totals.items() if name.count(".") == 1} == expected

    await wait_until(has_expected_totals)


async def test_child_is_in_trace_of_parent_and_its_incident_counts_once(telemetry, backend, ledger):
    flaky = ledger.define_step(
        "A", compensation=[OSError()], compensation_options={"retry": ONE_ATTEMPT}
    )
    child, rejected = define_sequence(flaky), ledger.define_step("B", before=Declined())
    child_id = f"child-{uuid.uuid4()}"

    @saga
    async def run_parent() -> None:
        await child.run_child(child_id)
        await rejected()

    handle = await backend.start_saga(run_parent)
    await wait_for_error(Stuck, handle)
    await handle.retry()
    await wait_for_error(RolledBack, handle)
    counts = {
        "started": 2,
        "completed": 1,
        "compensated": 1,
        "reverted": 1,
        "stuck": 1,
        "duration": 2,
    }
    await wait_for_saga_totals(
        telemetry, {f"sagas.{name}": count for name, count in counts.items()}
    )
    assert format_span_tree(telemetry.spans) == [
        "saga run_parent",
        "  saga run_sequence",
        "    step A 1 succeeded",
        "    end run_sequence completed",
        "  step B 1 rejected",
        "  rollback",
        "  recover run_sequence",
        "    rollback",
        "    undo compensate A 1 failed",
        "    stuck",
        "    repair",
        "    undo compensate A 1 succeeded",
        "    end run_sequence compensated",
        "  end run_parent compensated",
    ]


async def test_continued_runs_and_pages_count_as_one_saga(telemetry, backend, ledger, monkeypatch):
    monkeypatch.setattr("sagas.engine.limits.MAX_CARRIED_STACK_BYTES", 700)
    apply_effect = ledger.define_step("A")

    @saga
    async def repeat_step(count: int) -> None:
        if not count:
            raise Declined
        await apply_effect()
        await sagas.continue_as_new(count - 1)

    await backend.run_expecting_error(RolledBack, repeat_step, 3)
    expected = {"sagas.started": 1, "sagas.compensated": 1, "sagas.duration": 1}
    await wait_for_saga_totals(telemetry, expected)
    labels = [line for line in format_span_tree(telemetry.spans) if "undo" not in line]
    assert [label for label in labels if "recover" not in label] == [
        "saga repeat_step",
        *["  step A 1 succeeded", "  continue"] * 3,
        "  rollback",
        "  end repeat_step compensated",
    ]
