"""Gives a resumed run the outcome that a call had in the run before it, without executing it."""

from pydantic_core import to_json

from sagas.engine.runtime import Outcome, Request
from sagas.runtimes.temporal.history.names import READ_OUTCOME_ACTIVITY
from sagas.runtimes.temporal.history.payloads import wrap_json
from sagas.runtimes.temporal.history.schema import write_record
from sagas.runtimes.temporal.workflow import scheduling


async def copy_outcome(request: Request, run_id: str) -> Outcome:
    """Record the outcome from run `run_id` in this history, in the format of a local step."""
    # The arguments are sent as text, since parsing them could change their JSON and so the digest.
    args = wrap_json(to_json([arg.decode("latin-1") for arg in request.args]))
    data = await scheduling.execute_internal_activity(
        READ_OUTCOME_ACTIVITY, run_id, write_record([request.event]), args
    )
    return scheduling.convert_local_result(data)
