"""Random events, gaps and restarts through several replicas, against a plain model of the engine's cache."""

import random
from collections import Counter

import pytest

from tests.support import until
from tests.support.fleets import hashes_of, removed, stored
from tests.support.rig import COMPLETIONS
from tests.support.scripted import ScriptedEngine

REPLICAS, BLOCKS = 3, 5


class World:
    def __init__(self, rig, redis, engine, rng):
        self.rig, self.redis, self.engine, self.rng = rig, redis, engine, rng
        self.prompts = [[token for _ in range(BLOCKS) for token in [rng.randrange(2)] * 16] + [0] for _ in range(8)]
        self.copies = Counter()
        self.replicas = {}

    async def start(self, number):
        settings = {"endpoint": (self.engine.spec(number),), "secure_serving": False, **self.redis.settings}
        self.replicas[number] = await self.rig.picker([], **settings)
        await self.engine.subscribed(number)

    async def stop(self, number, gently):
        app = self.replicas.pop(number).app
        if gently:
            await app.drain()
        await app.__aexit__()

    def events(self):
        events = []
        for _ in range(self.rng.randrange(1, 4)):
            prompt, first, chance = self.rng.choice(self.prompts), self.rng.randrange(BLOCKS), self.rng.random()
            hashes = hashes_of(prompt)
            if chance < 0.02:
                events.append({"type": "AllBlocksCleared"})
                self.copies.clear()
            elif chance < 0.5:
                events.append(removed(gone := [each for each in hashes[first:] if self.copies[each]]))
                self.copies.subtract(gone)
            else:
                first = min(first, self.depth(prompt))
                events.append(stored(prompt[16 * first :], hashes[first:], hashes[first - 1] if first else None))
                self.copies.update(hashes[first:])
        return events

    def depth(self, prompt):
        return [self.copies[each] > 0 for each in [*hashes_of(prompt), None]].index(False)

    async def agree(self):
        """A last batch to everyone reveals any gap. Then every replica must come to equal the model."""
        await self.engine.publish(*self.events())
        expected = (self.engine.sequence, len(+self.copies), [16 * self.depth(prompt) for prompt in self.prompts])
        for replica in self.replicas.values():

            async def equal(replica=replica):
                (state,) = (await replica.endpoints()).values()
                held = [(await replica.holds(COMPLETIONS, {"prompt": p}))[self.engine.address] for p in self.prompts]
                return (state["sequence"], state["blocks"], held) == expected

            await until(equal)

    async def step(self):
        rng, action = self.rng, self.rng.random()
        if action < 0.55:
            await self.engine.publish(*self.events())
        elif action < 0.7:
            # One replica hears everything, since what nobody has heard and no buffer holds is lost for good.
            witness, *others = rng.sample(range(REPLICAS), REPLICAS)
            for _ in range(rng.randrange(1, 8)):
                await self.engine.publish(*self.events(), to=[witness, *rng.sample(others, rng.randrange(2))])
            await self.agree()
        elif action < 0.8:
            app = self.replicas[rng.randrange(REPLICAS)].app
            await app.pools[0].replicator.snapshots.store_now(list(app.pools[0].parts.pool))
        elif action < 0.85:
            self.engine.restart()
            self.copies.clear()
            for number in self.replicas:
                await self.engine.subscribed(number)
        elif action < 0.96:
            await self.stop(number := rng.randrange(REPLICAS), gently=rng.random() < 0.5)
            for _ in range(rng.randrange(6)):
                await self.engine.publish(*self.events())
            await self.start(number)
            await self.agree()
        else:
            await self.agree()
            for number in range(REPLICAS):
                await self.stop(number, gently=True)
            for number in range(REPLICAS):
                await self.start(number)


@pytest.mark.parametrize(
    ("seed", "redis", "engine"),
    [
        (1, "redis", {}),
        (2, "valkey", {"replay_buffer": 3}),
        (3, "redis", {"replay_buffer": 3, "tells_start": False}),
        (4, "valkey", {}),
    ],
    indirect=["redis"],
)
async def test_every_replica_ends_equal_to_the_model(rig, redis, seed, engine):
    engine = await rig.enter_async_context(ScriptedEngine(REPLICAS, **engine))
    world = World(rig, redis, engine, random.Random(seed))
    for number in range(REPLICAS):
        await world.start(number)
    for _ in range(100):
        await world.step()
    await world.agree()
