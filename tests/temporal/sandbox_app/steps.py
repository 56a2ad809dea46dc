"""A module with a step, which the plugin passes through the sandbox."""

import uuid

from sagas import step

checked_ids = []


def generate_id():
    return uuid.uuid4()


@step(read_only=True)
async def check_booking(id: uuid.UUID) -> None:
    checked_ids.append(id)
