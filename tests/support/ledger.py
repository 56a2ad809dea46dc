"""Steps that record their side effects in a ledger, so that tests can assert on those effects."""

import asyncio
import inspect

from sagas import Rejected, Retry, current, saga, step
from tests.support.backends import wait_until

FAST_RETRY = Retry(base=0.01, cap=0.02)
TWO_ATTEMPTS = Retry(attempts=2, base=0.01)
ONE_ATTEMPT = Retry(attempts=1)


class Declined(Rejected): ...


class Ledger:
    """In-memory record of the attempts and side effects of the steps that it defines."""

    def __init__(self):
        self.effects = {}
        """The step name of each uncompensated side effect, by idempotency key."""
        self.log = []
        """Entries in chronological order. For a step named `A` and its compensation, `>A` and
        `>compensate A` mark an attempt's start; `A` and `compensate A`, its side effect."""
        self.compensation_results = {}
        """The `result` argument that each compensation received, by step name."""
        self.confirmed_calls = []
        """The arguments of each confirmation that succeeded."""
        self.contexts = []
        """The value of `current()` in each attempt of a step or compensation."""

    @property
    def remaining_effects(self):
        """The sorted step names of the uncompensated side effects."""
        return sorted(self.effects.values())

    @property
    def applied_entries(self):
        """The entries of `log` that mark a side effect."""
        return [entry for entry in self.log if not entry.startswith(">")]

    def get_keys(self, name):
        """Return the idempotency key of each attempt of the step or compensation `name`."""
        return [context.key for context in self.contexts if context.step == name]

    async def wait_for_entry(self, entry, times=1):
        """Wait until `log` contains `entry` at least `times` times."""
        await wait_until(lambda: self.log.count(entry) >= times)

    def define_step(
        self,
        name,
        *,
        before=None,
        after=None,
        compensation=True,
        compensation_options=None,
        confirmation=False,
        confirmation_options=None,
        **options,
    ):
        """Return a step that records its attempts and side effects in this ledger.

        Args:
            name: The step name. The compensation is named `compensate {name}`.
            before: A fault to inject before the side effect. See `_inject_fault`.
            after: A fault to inject after the side effect.
            compensation: True for a compensation that succeeds, False for no compensation, or a
                fault to inject before the compensation removes the side effect.
            compensation_options: Options for the `compensation` decorator.
            confirmation: Like `compensation`, for a confirmation named `confirm {name}`.
            confirmation_options: Options for the `confirmation` decorator.
            **options: Options for the `step` decorator.
        """

        # These steps leave no request in flight, so their compensations need not wait.
        @step(name=name, **{"retry": FAST_RETRY, "settle": 0} | options)
        async def apply_effect(item: int = 0) -> str:
            self._record_attempt(name)
            await _inject_fault(before)
            if not options.get("read_only"):
                self.effects[current().key] = name
            self.log.append(name)
            await _inject_fault(after)
            return f"{name} result"

        if compensation and not options.get("read_only"):

            @apply_effect.compensation(
                name=f"compensate {name}", **{"retry": FAST_RETRY} | (compensation_options or {})
            )
            async def remove_effect(result: str | None, item: int = 0) -> None:
                self._record_attempt(f"compensate {name}")
                await _inject_fault(None if compensation is True else compensation)
                self.effects.pop(current().key, None)
                self.compensation_results[name] = result
                self.log.append(f"compensate {name}")

        if confirmation:

            @apply_effect.confirmation(
                name=f"confirm {name}", **{"retry": FAST_RETRY} | (confirmation_options or {})
            )
            async def confirm_effect(result: str, item: int = 0) -> None:
                self._record_attempt(f"confirm {name}")
                await _inject_fault(None if confirmation is True else confirmation)
                self.confirmed_calls.append((result, item))
                self.log.append(f"confirm {name}")

        return apply_effect

    def define_steps(self, names, **options):
        return [self.define_step(name, **options) for name in names]

    def _record_attempt(self, name):
        self.log.append(f">{name}")
        self.contexts.append(current())


async def _inject_fault(fault):
    """Raise `fault` if it is an exception, or call it if it is a function and await any awaitable.

    A list holds one fault per attempt, and is consumed from the front. None injects nothing.
    """
    if isinstance(fault, list):
        fault = fault.pop(0) if fault else None
    if isinstance(fault, BaseException):
        raise fault
    if fault and inspect.isawaitable(result := fault()):
        await result


def define_sequence(*steps, **options):
    """Return a saga with `options` that calls `steps` in order and returns their results."""

    @saga(**options)
    async def run_sequence() -> list[str]:
        return [await next_step() for next_step in steps]

    return run_sequence


async def block_forever():
    await asyncio.Event().wait()


async def ignore_cancel():
    """Block until the current task is cancelled, then suppress the cancellation and return."""
    try:
        await block_forever()
    except asyncio.CancelledError:
        asyncio.current_task().uncancel()
