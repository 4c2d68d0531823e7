from unittest.mock import AsyncMock

from extproc.engines.recovery import Recovery
from extproc.engines.sequencer import Sequencer
from extproc.index.events import Batch


async def test_a_short_replay_that_runs_ahead_of_the_live_stream_loses_nothing():
    sequencer = Sequencer()
    batches = [(number, Batch(float(number), [])) for number in range(10)]
    unread = batches.copy()

    async def apply():
        sequencer.release(100)

    async def read_live():
        sequencer.add_live(*unread.pop(0))
        return True

    await read_live()
    await apply()
    recovery = Recovery(None, sequencer, AsyncMock(return_value=(batches[-3:], True)), apply, read_live, None, [])
    assert await recovery.fill_gap() == "replayed"
    assert (sequencer.sequence, sequencer.position.since) == (9, 0)
