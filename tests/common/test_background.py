import asyncio

from meshcoord_common.background import BackgroundTasks, log_crash


def test_a_task_that_crashes_is_reported_and_one_that_is_cancelled_is_not(caplog):
    async def crash():
        raise KeyError("a bug")

    async def story():
        tasks = BackgroundTasks(log_crash)
        tasks.start(crash())
        tasks.start(asyncio.Event().wait())
        await asyncio.sleep(0)
        await tasks.cancel_and_wait()

    asyncio.run(story())
    assert [repr(record.exc_info[1]) for record in caplog.records] == ["KeyError('a bug')"]
