"""Sagas in a module whose imports are lazy. Python 3.14 ignores `__lazy_modules__`."""

import builtins
import importlib
import uuid
from types import MappingProxyType

import pytest

from sagas import RolledBack, Signal, Status
from sagas.analysis.check import check_modules
from sagas.definitions.references import find_references
from sagas.definitions.registry import Registry
from tests.support.backends import wait_for_error, wait_for_report

STEPS_SOURCE = """
from sagas import Signal, step

effects = []
approval = Signal[bool]("approval")


@step
async def reserve_stock() -> None:
    effects.append("reserved")


@reserve_stock.compensation
async def release_stock(result: None) -> None:
    effects.append("released")


@step
async def send_email() -> None:
    effects.append("sent")
"""

SAGAS_SOURCE = """
__lazy_modules__ = ["{name}_steps", "os"]
import os

import {name}_steps
from sagas import Rejected, saga
from {name}_steps import approval, reserve_stock


@saga
async def place_order() -> None:
    await reserve_stock()
    if not await approval.wait():
        raise Rejected("not approved")


@saga
async def read_environment() -> str:
    return os.environ["HOME"]


async def notify_customer() -> None:
    await {name}_steps.send_email()
    await reserve_stock()
"""

APP_SOURCE = """
__lazy_modules__ = ["{name}_sagas"]
from {name}_sagas import place_order
"""


@pytest.fixture
def import_module(tmp_path, monkeypatch):
    """A function that imports the `steps`, `sagas` or `app` module of a new application."""
    name = f"lazy_{uuid.uuid4().hex}"
    for suffix, source in {"steps": STEPS_SOURCE, "sagas": SAGAS_SOURCE, "app": APP_SOURCE}.items():
        (tmp_path / f"{name}_{suffix}.py").write_text(source.format(name=name))
    monkeypatch.syspath_prepend(tmp_path)
    return lambda suffix: importlib.import_module(f"{name}_{suffix}")


async def test_worker_serves_lazily_imported_steps_and_signals(temporal, import_module):
    handle = await temporal.start_saga(import_module("sagas").place_order)
    steps = import_module("steps")
    await handle.send(steps.approval, False)
    await wait_for_error(RolledBack, handle)
    assert steps.effects == ["reserved", "released"]


async def test_sandbox_restricts_lazily_imported_module(temporal, import_module):
    temporal.replay_on_exit = False
    handle = await temporal.start_saga(import_module("sagas").read_environment)
    report = await wait_for_report(handle, lambda report: report.status.needs_person)
    assert (report.status, "os.environ" in report.cause) == (Status.BLOCKED, True)
    await temporal.client.get_workflow_handle(handle.id).terminate()


def test_check_follows_lazy_imports(import_module):
    module = import_module("sagas")
    module.notify_customer = module.saga(module.notify_customer)
    codes = {finding.code for finding in check_modules([module]).findings}
    assert codes == {"missing-compensation", "not-deterministic"}


def test_module_provides_its_lazily_imported_saga(import_module):
    assert list(Registry([import_module("app")]).sagas) == ["place_order"]


def test_find_references_reads_immutable_containers():
    signals = [Signal[int](name) for name in "abc"]
    frozendict = getattr(builtins, "frozendict", dict)
    containers = (
        MappingProxyType({"a": signals[0]}),
        frozendict(b=signals[1]),
        frozenset(signals[2:]),
    )
    references = find_references(lambda: containers)
    assert {value for value in references if isinstance(value, Signal)} == set(signals)
