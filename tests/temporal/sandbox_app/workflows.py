"""Ordinary workflows, for which the SDK imports the application's modules again in each run."""

from temporalio import workflow

from tests.temporal.sandbox_app import state
from tests.temporal.sandbox_app.calls import run_case
from tests.temporal.sandbox_app.state import Cart, add_line, labels


async def mutate_state():
    Cart().add_label("method")
    labels.append("imported name")
    state.labels.append("module attribute")
    state.line_count += 10
    counts = [add_line(), state.add_line(), await Cart.add_line_async()]
    return [*counts, state.line_count, Cart().label_count]


@workflow.defn
class CaseWorkflow:
    @workflow.run
    async def run(self, name: str) -> None:
        await run_case(name)


@workflow.defn
class StateWorkflow:
    @workflow.run
    async def run(self) -> list[int]:
        return await mutate_state()
