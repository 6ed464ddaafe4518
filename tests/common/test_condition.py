import asyncio

from meshcoord_common.condition import Condition


def test_a_wait_ends_with_a_change_or_its_timeout_even_if_another_was_just_cancelled():
    async def wait():
        state, news = Condition(), []
        cancelled, waiting = (asyncio.create_task(state.until(lambda: news)) for _ in range(2))
        assert not await state.until(lambda: news, timeout=0.01)
        cancelled.cancel()
        news.append("something")
        state.changed()
        assert await waiting
        assert cancelled.cancelled()

    asyncio.run(wait())
