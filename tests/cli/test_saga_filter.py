import asyncio
import uuid


async def test_unknown_saga_name_is_refused_and_known_name_may_match_nothing(idle_shop):
    saga_name = f"saga-{uuid.uuid4()}"
    await idle_shop.start_order(listed_as=saga_name)
    await idle_shop.wait_until_listed(1, saga=saga_name)
    misspelled_name = saga_name[:-1]
    retry_result, list_result, known_result = await asyncio.gather(
        idle_shop("retry", "--saga", misspelled_name),
        idle_shop("list", "--saga", misspelled_name),
        idle_shop("retry", "--saga", saga_name),
    )
    for result in (retry_result, list_result):
        result.assert_error(2, f"--saga {misspelled_name!r}", f"did you mean {saga_name}?")
    assert known_result.exit_code == 0
