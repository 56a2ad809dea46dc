"""The library's workflow classes enter the SDK's sandbox through `LibraryRunner`."""

import builtins
import gc
import time

from temporalio.worker.workflow_sandbox import SandboxRestrictions

from sagas import saga, step
from sagas.runtimes.temporal.workflow.sandbox.importer import RunImporter


@step(read_only=True)
async def read_stock() -> None: ...


async def test_type_checks_accept_a_proxy_from_its_import_onwards(temporal):
    @saga
    async def place_order() -> list[bool]:
        import datetime

        day = datetime.date(2030, 1, 1)
        results = [isinstance(datetime.date, type), isinstance(day, datetime.date)]
        await read_stock()
        return [*results, isinstance(day, datetime.date), issubclass(type(day), datetime.date)]

    assert await temporal.run_saga(place_order) == [True] * 4


def test_type_checks_are_wrapped_only_after_a_restricted_import():
    importer = RunImporter(SandboxRestrictions.default)

    def get_overridden_names():
        return {name for name, _, _ in importer.restricted_builtins}

    assert "open" in get_overridden_names()
    assert "isinstance" not in get_overridden_names()
    importer.call_in_sandbox(lambda: builtins.__import__("datetime"))
    assert {"open", "isinstance", "issubclass"} <= get_overridden_names()


async def test_collector_callback_may_read_the_clock(temporal):
    readings = []

    def record_collection(phase, info):
        readings.append(time.monotonic())

    @saga
    async def place_order() -> None:
        gc.collect(0)

    gc.callbacks.append(record_collection)
    try:
        await temporal.run_saga(place_order)
    finally:
        gc.callbacks.remove(record_collection)

    assert readings
