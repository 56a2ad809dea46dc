"""`sagas.ContextVar`, and context that an application's interceptor propagates in headers."""

import asyncio
import contextvars
import uuid
from dataclasses import dataclass

import pytest
from temporalio import activity, client, worker
from temporalio.api.common.v1 import Payload
from temporalio.common import HeaderCodecBehavior

import sagas
from sagas import InvalidValue, RolledBack, Signal, Stuck, UsageError, saga, step
from sagas.runtimes.temporal.workflow.runtime import get_current_execution
from tests.support.backends import TemporalBackend, wait_for_error, wait_for_report, wait_until
from tests.support.converters import MergingCodec
from tests.support.ledger import ONE_ATTEMPT, Declined
from tests.temporal.context_workflows import ReadTenant, tenant

SECRET = "tenant-secret"
proceed_signal = Signal[None]("proceed")
header_tenant = contextvars.ContextVar("header_tenant", default=None)


def define_context_saga(log):
    @step
    async def reserve_seat(label: str) -> None:
        log.append((label, tenant.get()))

    @reserve_seat.compensation
    def release_seat(result: None, label: str) -> None:
        log.append((f"release {label}", tenant.get()))

    @activity.defn
    def check_quota() -> None:
        log.append(("external", tenant.get()))

    check_step = step(check_quota, read_only=True)

    @saga
    async def book_seats() -> None:
        await reserve_seat("body")
        with tenant.set(f"{tenant.get()} branch"):
            await reserve_seat("block")
            await check_step()
        await proceed_signal.wait()

    return book_seats


EXPECTED_LOG = [
    ("body", SECRET),
    ("block", f"{SECRET} branch"),
    ("external", f"{SECRET} branch"),
    ("release block", f"{SECRET} branch"),
    ("release body", SECRET),
]


async def test_context_reaches_body_steps_and_compensations(backend):
    log = []
    with tenant.set(SECRET):
        handle = await backend.start_saga(define_context_saga(log))
    await wait_for_report(handle, lambda report: report.waiting_for)
    with tenant.set("operator"):
        await handle.cancel()
        await wait_for_error(RolledBack, handle)
    assert log == EXPECTED_LOG


@pytest.mark.parametrize("local", [False, True])
async def test_context_reaches_recovery_and_is_covered_by_the_codec(address, queue, local):
    log, codec_client = [], await sagas.connect(address, codec=MergingCodec())
    async with TemporalBackend(codec_client, queue) as backend:
        with tenant.set(SECRET):
            handle = await backend.start_saga(define_context_saga(log).options(local=local))
        await wait_for_report(handle, lambda report: report.waiting_for)
        await codec_client.get_workflow_handle(handle.id).terminate()
        with tenant.set("operator"):
            await handle.recover()
        assert log == EXPECTED_LOG
        for run in (await handle.fetch_snapshot()).histories:
            for event in (await backend.fetch_history(run.workflow_id)).events:
                assert SECRET.encode() not in event.SerializeToString()


@pytest.mark.parametrize("codec", [None, MergingCodec()])
async def test_context_of_a_schedule_reaches_descendants_and_is_not_listed(address, queue, codec):
    log = []

    @step
    async def reserve_seat(label: str) -> None:
        log.append((label, tenant.get()))

    @reserve_seat.compensation
    async def release_seat(result: None, label: str) -> None:
        log.append((f"release {label}", tenant.get()))

    @saga(task_queue=queue)
    async def book_seat(is_continued: bool) -> None:
        if not is_continued:
            await sagas.continue_as_new(True)
        await reserve_seat("child")

    @saga(task_queue=queue)
    async def book_trip() -> None:
        await reserve_seat("parent")
        with tenant.set(f"{tenant.get()} branch"):
            await book_seat.run_child(f"{queue}-child", False)

    own_client = await sagas.connect(address, codec=codec)

    async def list_closed_runs(count):
        query = f"TaskQueue = '{queue}' AND ExecutionStatus != 'Running'"
        rows = [row async for row in own_client.list_workflows(query)]
        return len(rows) >= count and rows

    async with sagas.Worker(own_client, book_trip):
        with tenant.set(SECRET):
            schedule = await book_trip.create_schedule(own_client, queue, cron="0 0 29 2 *")
        await schedule.trigger()
        rows = await wait_until(lambda: list_closed_runs(3))
        await schedule.delete()
        handle = sagas.attach(own_client, next(row.id for row in rows if not row.parent_id))
        with tenant.set("operator"):
            await handle.compensate(reason="refund")
    calls = [("parent", SECRET), ("child", f"{SECRET} branch")]
    assert log == calls + [(f"release {label}", value) for label, value in reversed(calls)]
    for row in await wait_until(lambda: list_closed_runs(5)):
        assert SECRET.encode() not in row.raw_info.SerializeToString()


async def test_context_is_sent_by_a_client_without_the_plugin(temporal, address, queue):
    log, plain_client = [], await client.Client.connect(address)
    book_seats = define_context_saga(log).options(task_queue=queue)
    await temporal.start_worker(book_seats)
    with tenant.set(SECRET):
        handle = await book_seats.start(plain_client, queue)
    await wait_for_report(handle, lambda report: report.waiting_for)
    run = plain_client.get_workflow_handle(queue)
    assert SECRET.encode() not in (await run.describe()).raw_description.SerializeToString()
    await run.terminate()
    await handle.recover()
    assert log == EXPECTED_LOG


async def test_ordinary_context_variable_of_the_caller_does_not_reach_steps(backend):
    @step(read_only=True)
    async def read_variables() -> list[str | None]:
        return [header_tenant.get(), tenant.get(None)]

    @saga
    async def read_context() -> list[str | None]:
        return [header_tenant.get(), *await read_variables()]

    with tenant.set("first caller"):
        assert await backend.run_saga(read_context) == [None, None, "first caller"]
    with header_tenant.set("caller"):
        assert await backend.run_saga(read_context) == [None, None, None]


@pytest.mark.parametrize("codec", [None, MergingCodec()])
async def test_context_reaches_child_workflows_and_continued_runs(address, queue, codec):
    codec_client = await sagas.connect(address, codec=codec)
    async with worker.Worker(codec_client, task_queue=queue, workflows=[ReadTenant]):
        with tenant.set("acme"):
            actions = ["child", "continue", "memo", "set", "continue", "child"]
            result = await codec_client.execute_workflow(
                ReadTenant.run, actions, id=str(uuid.uuid4()), task_queue=queue
            )
    assert result == "acme!"


@dataclass
class User:
    name: str


def test_context_variable_is_typed_and_resets_like_contextvars():
    user, count = sagas.ContextVar[User]("user"), sagas.ContextVar[int]("count", default=0)
    with pytest.raises(LookupError, match="user is not set"):
        user.get()
    user_token, count_token = user.set(User("ada")), count.set(1)
    assert user.get() == User("ada")
    user.reset(user_token)
    assert (user.get(None), count.get()) == (None, 1)
    with pytest.raises(UsageError, match="belongs to count"):
        user.reset(count_token)
    count.reset(count_token)
    assert count.get() == 0
    with pytest.raises(UsageError, match="already been used"):
        count.reset(count_token)
    with pytest.raises(InvalidValue, match="context variable count"):
        count.set("many")
    with pytest.raises(InvalidValue, match="limit is 4,000"):
        user.set(User("a" * 4_000))


def write_header(input):
    if value := header_tenant.get():
        payload = Payload(metadata={"encoding": b"binary/plain"}, data=value.encode())
        input.headers = {**input.headers, "tenant": payload}


def read_header(input):
    payload = input.headers.get("tenant")
    return header_tenant.set(payload.data.decode() if payload else None)


class TenantInterceptor(client.Interceptor, worker.Interceptor):
    """Propagates `header_tenant` with each start request, update and activity."""

    def intercept_client(self, next):
        class Outbound(client.OutboundInterceptor):
            async def start_workflow(self, input):
                write_header(input)
                return await super().start_workflow(input)

            async def start_workflow_update(self, input):
                write_header(input)
                return await super().start_workflow_update(input)

        return Outbound(next)

    def intercept_activity(self, next):
        class Inbound(worker.ActivityInboundInterceptor):
            async def execute_activity(self, input):
                with read_header(input):
                    return await super().execute_activity(input)

        return Inbound(next)

    def workflow_interceptor_class(self, input):
        class Outbound(worker.WorkflowOutboundInterceptor):
            def start_activity(self, input):
                write_header(input)
                return super().start_activity(input)

        class Inbound(worker.WorkflowInboundInterceptor):
            def init(self, outbound):
                super().init(Outbound(outbound))

            async def execute_workflow(self, input):
                read_header(input)
                return await super().execute_workflow(input)

            async def handle_update_handler(self, input):
                read_header(input)
                return await super().handle_update_handler(input)

        return Inbound


@pytest.mark.parametrize(
    ("scenario", "own_tenant", "options"),
    [
        ("cancel", "acme", {}),
        ("deadline", "acme", {}),
        ("repair", "acme", {}),
        ("recover", "acme", {}),
        ("recover", None, {}),
        (
            "recover",
            "acme",
            {"codec": MergingCodec(), "header_codec_behavior": HeaderCodecBehavior.CODEC},
        ),
    ],
)
async def test_compensation_has_the_headers_of_its_saga(
    address, queue, ledger, scenario, own_tenant, options
):
    tenants, is_repaired = [], scenario != "repair"

    def record_tenant():
        tenants.append(header_tenant.get())
        if not is_repaired:
            raise OSError("unavailable")

    step_a = ledger.define_step(
        "A", compensation=record_tenant, compensation_options={"retry": ONE_ATTEMPT}
    )

    @saga
    async def place_order() -> None:
        await step_a()
        if scenario == "repair":
            raise Declined
        if scenario == "deadline":
            # The deadline expires in a timer callback that has no tenant, as the saga's own does.
            expire_saga = get_current_execution().expire_saga
            asyncio.get_running_loop().call_later(0.01, expire_saga, context=contextvars.Context())
        await proceed_signal.wait()

    tenant_client = await sagas.connect(address, interceptors=[TenantInterceptor()], **options)
    async with TemporalBackend(tenant_client, queue) as backend:
        backend.replay_on_exit = False
        await backend.start_worker(place_order)
        with header_tenant.set(own_tenant):
            handle = await backend.start_saga(place_order)
        with header_tenant.set("operator"):
            if scenario == "repair":
                await wait_for_error(Stuck, handle)
                is_repaired = True
                await handle.retry()
            elif scenario != "deadline":
                await wait_for_report(handle, lambda report: report.waiting_for)
            if scenario == "cancel":
                await handle.cancel()
            elif scenario == "recover":
                await tenant_client.get_workflow_handle(handle.id).terminate()
                await handle.recover()
            await wait_for_error(RolledBack, handle, wait_for_repair=True)
    assert set(tenants) == {own_tenant}
    assert ledger.remaining_effects == []
