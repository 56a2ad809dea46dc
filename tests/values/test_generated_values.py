"""For generated types and values, the value arrives equal or is refused, on both runtimes."""

import os

from sagas import InvalidValue, Rejected, StepFailed, saga, savepoint, step
from sagas.definitions.serialization import ValueType
from tests.support.backends import ProcessBackend
from tests.values.comparison import describe_value
from tests.values.generators import TypeGenerator

SEED_COUNT = int(os.environ.get("SAGAS_VALUE_SEEDS", "500"))
RUNTIME_SEED_COUNT = 40


def test_generated_value_is_deserialized_equal_or_refused():
    refused_count = 0
    for seed in range(SEED_COUNT):
        generator = TypeGenerator(seed)
        generated = generator.generate_type()
        value_type = ValueType(generated.annotation, "value")
        descriptions = {}
        for value in [generated.create_value() for _ in range(3)]:
            try:
                data = value_type.serialize(value)
            except InvalidValue:
                refused_count += 1
                continue
            received = value_type.deserialize(data)
            descriptions[data] = describe_value(value)
            assert describe_value(received) == descriptions[data], f"seed {seed}"
            for other_data, description in descriptions.items():
                is_equivalent = value_type.are_equivalent(data, other_data, has_format_1=False)
                assert is_equivalent == (description == descriptions[data]), f"seed {seed}"
    # Refusing every value would satisfy the property.
    assert refused_count < 0.15 * 3 * SEED_COUNT


def define_echo_step(seed, annotation, received):
    """Return a step that returns its argument. It and its compensation append to `received`."""

    async def echo_value(value):
        received.append(describe_value(value))
        return value

    echo_value.__annotations__ = {"value": annotation, "return": annotation}
    echo_step = step(echo_value, name=f"echo {seed}", local=seed % 2 == 0)

    @echo_step.compensation(name=f"compensate {seed}")
    async def record_values(result, value):
        received.extend(map(describe_value, [result, value]))

    return echo_step


async def test_generated_value_has_same_outcome_on_both_runtimes(temporal):
    generators = [TypeGenerator(seed) for seed in range(RUNTIME_SEED_COUNT)]
    types = [generator.generate_type() for generator in generators]
    values = [generated.create_value() for generated in types]
    received = [[] for _ in types]
    steps = [
        define_echo_step(seed, generated.annotation, received[seed])
        for seed, generated in enumerate(types)
    ]

    @saga
    async def echo_values() -> list[str | None]:
        results = []
        for echo_step, value in zip(steps, values, strict=True):
            try:
                async with savepoint():
                    raise Rejected(describe_value(await echo_step(value)))
            except Rejected as rejection:
                results.append(str(rejection))
            except StepFailed as error:
                assert isinstance(error.__cause__, InvalidValue)
                results.append(None)
        return results

    await temporal.start_worker(echo_values, *steps)
    results_by_runtime = []
    async with ProcessBackend() as process:
        for backend in (process, temporal):
            results_by_runtime.append(results := await backend.run_saga(echo_values))
            for seed, (result, value) in enumerate(zip(results, values, strict=True)):
                assert result in (None, describe_value(value)), f"seed {seed}"
                assert received[seed] == ([result] * 3 if result else []), f"seed {seed}"
                received[seed].clear()
    assert results_by_runtime[0] == results_by_runtime[1]
