"""Decodes the input, arguments and results that a saga's history stores."""

from itertools import chain

from sagas.engine.report_values import add_values
from sagas.runtimes.temporal.history.composition import read_child_result
from sagas.runtimes.temporal.history.snapshot import SagaSnapshot


async def add_recorded_values(snapshot: SagaSnapshot) -> None:
    """Set the values of `snapshot.report`, or raise `NeedsCodec` and leave it unchanged."""
    run = snapshot.histories[0]
    child_calls = {step.call for step in snapshot.report.steps if step.child}
    state = run.continued_state
    restored = [entry for entry in (state and state.stack.entries) or () if not entry.saved_stack]
    add_values(
        snapshot.report,
        chain.from_iterable(history.events for history in snapshot.histories),
        await run.input.decode_json() if run.input else [],
        {entry.call_number: [arg.encode() for arg in entry.args] for entry in restored}
        | {call: await payloads.decode_json() for call, payloads in run.args.items()},
        {entry.call_number: entry.result.encode() for entry in restored if entry.result}
        | {
            call: read_child_result(data)[0] if call in child_calls else data
            for call, payloads in run.results.items()
            for data in await payloads.decode_json()
        },
    )
