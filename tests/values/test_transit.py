"""On both runtimes, every value that a saga passes arrives unchanged or is refused."""

import math
from dataclasses import dataclass

import pytest
from pydantic import BaseModel, field_validator
from temporalio import activity

from sagas import (
    DefinitionError,
    InvalidValue,
    Plugin,
    Refused,
    Rejected,
    RolledBack,
    Signal,
    Status,
    StepFailed,
    pivot,
    saga,
    step,
)
from sagas.cli.arguments import read_arguments
from sagas.cli.errors import BadInputError
from sagas.definitions.context import running_body
from sagas.definitions.serialization import ValueType
from tests.support.backends import wait_for_report
from tests.support.ledger import ONE_ATTEMPT
from tests.values.comparison import describe_value
from tests.values.models import (
    Account,
    Approved,
    Attachment,
    Booking,
    CardPayment,
    Declined,
    ExcludedField,
    Order,
    Payment,
    UserPatch,
)

CARD = CardPayment(cents=1, authorization_id="auth")
PATCH = UserPatch(name="a")
patch_signal = Signal[UserPatch]("patch")


@dataclass
class PaymentRefused(Rejected):
    details: Payment | ExcludedField


@pytest.mark.parametrize("is_local", [False, True])
async def test_step_result_keeps_its_union_member(backend, ledger, is_local):
    ship_order = ledger.define_step("ship")

    @step(read_only=True, local=is_local)
    async def review_order() -> Approved | Declined:
        return Declined("fraud")

    @saga
    async def place_order() -> Approved | Declined:
        if isinstance(decision := await review_order(), Approved):
            await ship_order()
        return decision

    assert await backend.run_saga(place_order) == Declined("fraud")
    assert ledger.log == []


async def test_compensation_receives_subclass_result_and_unchanged_arguments(backend):
    received = []
    arguments = [Account(limit=math.inf), PATCH, Attachment(content=b"\xff"), Booking(room="1")]

    @step
    async def charge_card(
        account: Account, patch: UserPatch, attachment: Attachment, booking: Booking
    ) -> Payment:
        received.append([account, patch, attachment, booking])
        return CARD

    @charge_card.compensation
    async def refund_card(payment: Payment | None, *args: object) -> None:
        received.append([payment, *args])

    @saga
    async def place_order(
        account: Account, patch: UserPatch, attachment: Attachment, booking: Booking
    ) -> None:
        await charge_card(account, patch, attachment, booking)
        raise PaymentRefused(CARD)

    error = await backend.run_expecting_error(RolledBack, place_order, *arguments)
    assert describe_value(received) == describe_value([arguments, [CARD, *arguments]])
    assert error.__cause__ == PaymentRefused(CARD)


async def test_argument_that_would_change_is_refused_before_step_is_scheduled(backend):
    received = []

    @step(read_only=True)
    async def use_token(credentials: ExcludedField) -> None:
        received.append(credentials)

    @saga
    async def pass_token() -> None:
        await use_token(ExcludedField(token="hunter2"))

    error = await backend.run_expecting_error(RolledBack, pass_token)
    assert "argument credentials would not arrive unchanged: token" in str(error)
    assert received == error.report.steps == []


@pytest.mark.parametrize("is_local", [False, True])
async def test_step_whose_arguments_cannot_be_deserialized_is_not_compensated(backend, is_local):
    log = []

    class Request(BaseModel):
        quantity: int

        @field_validator("quantity")
        @classmethod
        def check_quantity(cls, quantity: int) -> int:
            # The step's worker has a stricter version of the model than the saga's worker.
            if running_body.get() is None:
                raise ValueError("is too large")
            return quantity

    @step(local=is_local)
    async def reserve_stock(request: Request) -> None:
        log.append("reserve")

    @reserve_stock.compensation
    async def release_stock(result: None, request: Request) -> None:
        log.append("release")

    @saga
    async def place_order() -> None:
        await reserve_stock(Request(quantity=1))

    error = await backend.run_expecting_error(RolledBack, place_order)
    assert "quantity: Value error, is too large" in str(error)
    assert log == []


async def test_rejection_field_that_would_change_is_refused_without_compensation(backend, ledger):
    rejection = PaymentRefused(ExcludedField(token="hunter2"))
    charge_card = ledger.define_step("charge", before=rejection)

    @saga
    async def place_order() -> str:
        try:
            return await charge_card()
        except StepFailed as error:
            return str(error)

    message = await backend.run_saga(place_order)
    assert "InvalidValue: PaymentRefused: field details would not arrive unchanged" in message
    assert ledger.log == [">charge"]


async def test_signal_keeps_set_fields_and_unknown_key_is_refused(backend):
    @saga
    async def await_patch() -> UserPatch:
        return await patch_signal.wait()

    handle = await backend.start_saga(await_patch)
    await wait_for_report(handle, Status.RUNNING)
    with pytest.raises(Refused, match="emial: the type has no such field"):
        await handle.send("patch", {"emial": "a"})
    await handle.send(patch_signal, PATCH)
    assert describe_value(await handle.result()) == describe_value(PATCH)


async def test_resolve_refuses_unknown_key_and_ambiguous_class(backend):
    @step(retry=ONE_ATTEMPT)
    async def review_order() -> Approved | Declined | UserPatch:
        raise Rejected

    @saga
    async def place_order() -> str:
        await pivot()
        return repr(await review_order())

    handle = await backend.start_saga(place_order)
    await wait_for_report(handle, Status.STUCK)
    with pytest.raises(Refused, match="emial: the type has no such field"):
        await handle.resolve({"emial": "a"})
    with pytest.raises(Refused, match="Approved and Declined have the same fields"):
        await handle.resolve(Declined("fraud"))
    await handle.resolve({"reason": "fraud", "__sagas__": {"class": "Declined"}})
    assert await handle.result(wait_for_repair=True) == repr(Declined("fraud"))


def test_ambiguous_union_that_external_code_writes_is_refused_at_worker_start():
    decision_signal = Signal[list[Approved | Declined]]("decision")

    @step(read_only=True)
    @activity.defn
    async def review_order() -> Approved | Declined: ...

    @saga
    async def place_order(decision: Approved | Declined | None) -> None:
        await decision_signal.wait()
        await review_order()

    with pytest.raises(DefinitionError, match="add a discriminator field") as exc_info:
        Plugin(place_order)
    assert len(exc_info.value.problems) == 3


async def test_history_without_round_trip_rule_replays_with_same_commands(temporal, monkeypatch):
    @step(read_only=True)
    async def use_values(credentials: ExcludedField, attachment: Attachment | None) -> None: ...

    @saga
    async def pass_values() -> ExcludedField:
        await use_values(ExcludedField(token="a"), None)
        with pytest.raises(StepFailed):
            await use_values(ExcludedField(), Attachment(content=b"\xff"))
        return ExcludedField(token="a")

    # The backend replays the history on exit, with the rule.
    with monkeypatch.context() as patch:
        patch.setattr(
            ValueType, "serialize", lambda self, value, _=None: self.serialize_unchecked(value)
        )
        assert await temporal.run_saga(pass_values) == ExcludedField()


@pytest.mark.parametrize(
    "input_json",
    [
        '{"order": {"parent": {"patchs": []}}}',
        '[{"parent": {"patchs": []}}]',
        '{"order": {}, "note": {"patchs": []}}',
    ],
)
def test_misspelled_key_in_input_option_is_refused(input_json):
    @saga
    async def place_order(order: Order, note: UserPatch | None = None) -> None: ...

    with pytest.raises(InvalidValue, match="patchs: the type has no such field"):
        read_arguments(place_order, input_json)


def test_input_option_of_single_parameter_is_checked_and_keeps_set_fields():
    @saga
    async def update_user(patch: UserPatch) -> None: ...

    with pytest.raises(InvalidValue, match="emial"):
        read_arguments(update_user, '{"emial": "a"}')
    with pytest.raises(BadInputError, match="remove the outer object"):
        read_arguments(update_user, '{"patch": {"name": "a"}}')
    assert describe_value(read_arguments(update_user, '{"name": "a"}')[0]) == describe_value(
        [PATCH]
    )
