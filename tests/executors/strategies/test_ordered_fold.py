"""Threads go on behind a long item for as long as the waiting results stay small."""

import asyncio
import threading

import pytest

from fedexec.executors.strategies.ordered_fold import OrderedFold


@pytest.mark.parametrize(
    ("result_bytes", "window"), [(None, 4), (2**30, 4), (2**21, 128), (4, 512)]
)
def test_how_far_a_thread_goes_behind_a_long_item(result_bytes, window):
    folded, leads, reached = [], [], threading.Event()

    async def produce(index):
        leads.append(index + 1 - len(folded))
        if index == window - 1:
            reached.set()
        assert index or reached.wait(60)
        return index

    async def consume(index, result):
        folded.append(result)

    asyncio.run(OrderedFold(1000, produce, consume, result_bytes).run(2, 1, may_block=True))
    assert folded == list(range(1000))
    assert max(leads) == window
