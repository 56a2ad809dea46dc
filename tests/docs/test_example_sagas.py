"""Every saga in the README and the manual passes `explore`, with a check on its side effects.

The sagas are discovered from the pages, so an example with no entry in `CASES` fails a test.
"""

import ast
import os
import re
import subprocess
import sys
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType, SimpleNamespace

import pytest
from sqlalchemy import select

from sagas import Status, pivot, saga
from sagas.testing import explore
from tests.docs.pages import PAGES, ROOT, extract_python_source, parse_block_info, read_code_blocks

SAGA_PATTERN = re.compile(r"(sagas\.)?(saga|transaction)")


@dataclass(frozen=True)
class Example:
    """A saga of a page. `title` is the file name on its code block, if the block has one."""

    page: str
    name: str
    title: str | None = None

    def __str__(self):
        return f"{self.page}:{self.name}"

    @property
    def is_excerpt(self):
        return self.title is not None and (ROOT / self.title).is_file()


@dataclass(frozen=True)
class Case:
    """The `scenario` and `check` arguments of `explore`."""

    scenario: Callable
    check: Callable


def is_saga_definition(statement):
    """Return True if the top-level `statement` applies `saga` or contains a `transaction()`."""
    expressions = [node.func for node in ast.walk(statement) if isinstance(node, ast.Call)]
    for node in ast.walk(statement):
        expressions += getattr(node, "decorator_list", [])
    return any(SAGA_PATTERN.fullmatch(ast.unparse(expression)) for expression in expressions)


def is_stub(statement):
    """Return True if the body of `statement` is `...`, so that it has no code to explore."""
    return [ast.unparse(node) for node in getattr(statement, "body", [])] == ["..."]


def discover_examples():
    """Yield an `Example` for each saga in a Python block of any page."""
    for page in PAGES:
        for block in read_code_blocks(page):
            language, title = parse_block_info(block)
            statements = ast.parse(block.content).body if language == "python" else []
            for statement in filter(is_saga_definition, statements):
                if not is_stub(statement):
                    yield Example(page, getattr(statement, "name", f"line {block.map[0]}"), title)


def is_completed(report):
    return report.status is Status.COMPLETED


def build_readme_case(module):
    paid_cards = {}

    async def start_order(harness):
        module.holds.clear()
        paid_cards.clear()

        # The README's payment step stores nothing, so this wrapper records its successes.
        async def record_charge(card):
            result = await module.charge_card.fn(card)
            paid_cards[module.current().key] = card
            return result

        harness.mock(module.charge_card, record_charge)
        return await harness.start(module.place_order, "tea", "visa")

    def check_effects(report):
        effects = [sku for sku in module.holds.values() if sku], list(paid_cards.values())
        assert effects == ((["tea"], ["visa"]) if is_completed(report) else ([], []))

    return Case(start_order, check_effects)


def build_tutorial_case(module):
    outbox = Path("outbox")
    outbox.mkdir()

    async def start_sale(harness):
        module.metadata.drop_all(module.engine)
        module.metadata.create_all(module.engine)
        for ticket in outbox.iterdir():
            ticket.unlink()
        return await harness.start(module.sell_ticket, "A1", "Alice", "visa")

    def check_effects(report):
        with module.engine.connect() as connection:
            seats = connection.execute(select(module.seats)).all()
            payments = connection.execute(select(module.payments)).all()
        tickets = list(outbox.iterdir())
        assert len(seats) == len(payments) == len(tickets) == int(is_completed(report))

    return Case(start_sale, check_effects)


def build_booking_case(module, booking_saga, arguments, expected_bookings):
    async def start_booking(harness):
        module.bookings.clear()
        return await harness.start(booking_saga, *arguments)

    def check_effects(report):
        assert module.list_bookings() == (expected_bookings if is_completed(report) else [])

    return Case(start_booking, check_effects)


def build_trip_case(module):
    return build_booking_case(module, module.book_trip, ["hotel"], ["car", "flight", "hotel"])


def build_fallback_case(module):
    return build_booking_case(module, module.book_with_fallback, [], ["hostel"])


def build_savepoint_case(module):
    return build_booking_case(module, module.book_with_extras, [], ["flight", "hotel"])


def build_room_case(module):
    async def start_reservation(harness):
        handle = await harness.start(module.reserve_room, 7)
        await handle.send(module.approval, True)
        return handle

    def check_effects(report):
        held_rooms = [room for room in module.room_holds.get().values() if room]
        assert held_rooms == ([7] if is_completed(report) else [])

    return Case(start_reservation, check_effects)


def build_transaction_case(module):
    # `transaction()` needs Temporal and `explore` runs in process, so a saga replaces it.
    module.transaction = nullcontext
    run_workflow = module.After().run

    @saga
    async def run_transaction(order_id: str) -> None:
        await run_workflow(order_id)

    async def start_order(harness):
        module.payments.clear()
        module.shipments.clear()
        return await harness.start(run_transaction, "42")

    def check_effects(report):
        is_charged, is_shipped = module.payments.get("42") == "charged", "42" in module.shipments
        assert is_charged == is_shipped == is_completed(report)

    return Case(start_order, check_effects)


def build_testing_case(module):
    return Case(module.scenario, module.check)


def build_logging_case(module):
    messages = []
    module.logging = SimpleNamespace(info=messages.append)

    async def start_stock_check(harness):
        messages.clear()
        return await harness.start(module.check_stock)

    def check_effects(report):
        # The step is read-only: its log record is its only effect, and nothing is compensated.
        assert messages or not is_completed(report)
        assert not any(step.undo for step in report.steps)

    return Case(start_stock_check, check_effects)


def build_transfer_case(module):
    async def start_transfer(harness):
        module.applied.clear()
        module.balances.update(ada=100, bob=0)
        return await harness.start(module.transfer, "ada", "bob", 30)

    def check_effects(report):
        moved = 30 if is_completed(report) else 0
        assert module.balances == {"ada": 100 - moved, "bob": moved}
        assert [lock.state for lock in report.locks or ()] in ([], ["RELEASED"] * 2)

    return Case(start_transfer, check_effects)


def build_payment_case(module, paying_saga, arguments, expected_employees):
    async def start_payments(harness):
        module.payments.clear()
        return await harness.start(paying_saga, *arguments)

    def check_effects(report):
        paid_employees = sorted(module.payments.values())
        assert paid_employees == (expected_employees if is_completed(report) else [])

    return Case(start_payments, check_effects)


def build_employee_case(module):
    # The saga's own compensation is reachable only from a parent or from `compensate()`.
    @saga
    async def pay_and_close_period() -> None:
        await module.pay_employee.run_child("pay-ann", "ann")
        await pivot(module.close_period("june"))

    return build_payment_case(module, pay_and_close_period, [], ["ann"])


def build_payroll_case(module):
    employees = ["ann", "bob"]
    return build_payment_case(module, module.run_payroll, ["june", employees], employees)


def build_batch_case(module):
    # A run is full after one child, so that the saga continues as new.
    answers = []
    module.sagas = SimpleNamespace(
        should_continue_as_new=answers.pop, continue_as_new=module.sagas.continue_as_new
    )
    employees = ["ann", "bob"]
    case = build_payment_case(module, module.pay_in_batches, [employees], employees)

    async def start_batches(harness):
        answers[:] = [False, True, False]
        return await case.scenario(harness)

    return Case(start_batches, case.check)


def build_billing_case(module):
    async def start_billing(harness):
        module.boxes.clear()
        module.charged_months.clear()
        return await harness.start(module.bill_monthly, 1, 2)

    def check_effects(report):
        reserved_months = sorted(month for month in module.boxes.values() if month)
        assert reserved_months == sorted(module.charged_months)
        assert len(reserved_months) == (report.committed_transactions or 0)

    return Case(start_billing, check_effects)


def build_confirmation_case(module):
    async def start_booking(harness):
        module.seats.clear()
        return await harness.start(module.book_seats)

    def check_effects(report):
        taken_seats = [state for state in module.seats.values() if state != "released"]
        assert taken_seats == (["sold", "sold"] if is_completed(report) else [])

    return Case(start_booking, check_effects)


def build_export_case(module):
    async def start_export(harness):
        module.copied_pages.clear()
        return await harness.start(module.copy_export)

    def check_effects(report):
        assert module.copied_pages == ({0, 1, 2} if is_completed(report) else set())

    return Case(start_export, check_effects)


def build_checkout_case(module):
    async def start_checkout(harness):
        module.authorizations.clear()
        handle = await harness.start(module.checkout, "order-7", "1 Main Street")
        await handle.send(module.payment_settled)
        return handle

    def check_effects(report):
        held_count = list(module.authorizations.values()).count("held")
        assert held_count == int(is_completed(report))
        assert report.events == {"authorized": "auth-order-7"} or not is_completed(report)

    return Case(start_checkout, check_effects)


def build_delayed_start_case(module):
    async def start_closing(harness):
        return await harness.start(module.close_books.options(start_delay=3600), "eu")

    def check_effects(report):
        # The step is read-only, so nothing is compensated. The delay exceeds the deadline.
        assert [step.name for step in report.steps] == ["count_invoices"]
        assert not any(step.undo for step in report.steps)

    return Case(start_closing, check_effects)


README_EXAMPLE = Example("README.md", "place_order")
CASES = {
    README_EXAMPLE: build_readme_case,
    Example("docs/tutorial.md", "sell_ticket", "tickets.py"): build_tutorial_case,
    Example("docs/explanation/guarantees.md", "book_trip"): build_trip_case,
    Example("docs/explanation/guarantees.md", "book_with_fallback"): build_fallback_case,
    Example("docs/explanation/guarantees.md", "book_with_extras"): build_savepoint_case,
    Example("docs/how-to/composition.md", "pay_employee"): build_employee_case,
    Example("docs/how-to/composition.md", "run_payroll"): build_payroll_case,
    Example("docs/how-to/composition.md", "pay_in_batches"): build_batch_case,
    Example("docs/how-to/composition.md", "bill_monthly"): build_billing_case,
    Example("docs/how-to/confirmations.md", "book_seats"): build_confirmation_case,
    Example("docs/how-to/long-steps.md", "copy_export"): build_export_case,
    Example("docs/how-to/messages.md", "checkout"): build_checkout_case,
    Example("docs/how-to/schedules.md", "close_books"): build_delayed_start_case,
    Example("docs/how-to/existing-code.md", "After"): build_transaction_case,
    Example("docs/how-to/locks.md", "transfer"): build_transfer_case,
    Example("docs/how-to/observability.md", "check_stock"): build_logging_case,
    Example("docs/how-to/testing.md", "place_order"): build_testing_case,
    Example("docs/reference/library.md", "reserve_room"): build_room_case,
}
DJANGO_EXAMPLE = Example("docs/how-to/django.md", "place_order", "shop/orders.py")
EXAMPLES = list(discover_examples())


@pytest.fixture
def load_module(monkeypatch, tmp_path):
    """A function that executes a page's source as a module, in a temporary working directory."""
    monkeypatch.chdir(tmp_path)
    module = ModuleType("documented_example")
    monkeypatch.setitem(sys.modules, module.__name__, module)

    def execute_source(source):
        path = tmp_path / f"{module.__name__}.py"
        path.write_text(source)
        module.__file__ = str(path)
        exec(compile(source, path, "exec"), vars(module))
        return module

    return execute_source


def test_every_documented_saga_has_exactly_one_case():
    complete_examples = [example for example in EXAMPLES if not example.is_excerpt]
    assert sorted(complete_examples, key=str) == sorted([*CASES, DJANGO_EXAMPLE], key=str)


@pytest.mark.parametrize("example", CASES, ids=str)
async def test_documented_saga_passes_explore(example, load_module):
    case = CASES[example](load_module(extract_python_source(example.page, example.title)))

    exploration = await explore(case.scenario, check=case.check)

    assert set(exploration.endings) >= {Status.COMPLETED, Status.COMPENSATED}
    assert exploration.never_ran == []
    assert exploration.needed_person == []


def test_django_saga_passes_explore(tmp_path):
    """Django's settings and models are global, so this case runs in its own process."""
    (tmp_path / "shop").mkdir()
    (tmp_path / "shop/__init__.py").touch()
    for title in ("shop/models.py", DJANGO_EXAMPLE.title):
        (tmp_path / title).write_text(extract_python_source(DJANGO_EXAMPLE.page, title))

    process = subprocess.run(
        [sys.executable, "-m", "tests.docs.explore_django"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
    )

    assert process.returncode == 0, process.stdout + process.stderr


@pytest.mark.parametrize(
    "example", [example for example in EXAMPLES if example.is_excerpt], ids=str
)
def test_excerpted_saga_is_explored_by_example_tests(example):
    sources = [path.read_text() for path in ROOT.glob("tests/examples/*.py")]
    explore_call = re.compile(r"\bexplore\(\s*\w+,\s*check=")
    assert any(example.name in source and explore_call.search(source) for source in sources)


async def test_readme_case_fails_when_compensation_leaves_no_tombstone(load_module):
    source = extract_python_source(README_EXAMPLE.page)
    source = source.replace("holds[current().key] = None", "holds.pop(current().key, None)")
    case = build_readme_case(load_module(source))

    with pytest.raises(AssertionError, match="late action at reserve_stock"):
        await explore(case.scenario, check=case.check)
