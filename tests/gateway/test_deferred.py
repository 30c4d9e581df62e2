import asyncio

from dandyroll_gateway.proxy.deferred import Deferred


async def test_jobs_advance_in_step_and_one_that_fails_stops_no_other(caplog):
    deferred, steps = Deferred(), []

    def job(name, count):
        for step in range(count):
            steps.append(f"{name}{step}")
            yield
            assert name != "b"

    for name, count in (("a", 3), ("b", 3), ("c", 2)):
        deferred.add(job(name, count))
    assert not steps
    await asyncio.sleep(0.1)
    assert steps == ["a0", "b0", "c0", "a1", "c1", "a2"]
    assert caplog.messages == ["a record could not be made"]
