"""The tree of unconfirmed prompts, against comparing a new prompt with every one of them."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from extproc.load.endpoint import InFlightPrompt
from extproc.load.pending import PendingPrefixes
from extproc.types import Prompt
from tests.support.fleets import Bench, ids

# With two token ids and short prompts, most prompts share a prefix, and some are equal.
PROMPTS = st.lists(st.integers(0, 1), min_size=1, max_size=9)
STEPS = st.tuples(st.sampled_from(["add", "add", "confirm", "remove"]), PROMPTS, st.integers(0, 11))


def keys_of(bench, tokens):
    return bench.index.request_keys(Prompt("given", [np.array(tokens, np.uint32)], len(tokens)), None)


def in_flight(bench, slot, tokens, block_size, confirmed=0):
    (blocks,) = bench.index.block_keys(keys_of(bench, tokens), block_size)
    return InFlightPrompt(bench.endpoints[slot], blocks, True, confirmed, 0)


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.lists(STEPS, min_size=10, max_size=40))
def test_a_prompt_counts_once_a_new_one_shares_an_unconfirmed_block_with_it(steps):
    bench = Bench(3)
    pending = PendingPrefixes(bench.index)
    prompts = []
    for action, tokens, number in steps:
        if action == "add" or not prompts:
            slot = number % 3
            prompts.append(in_flight(bench, slot, tokens, block_size=2 if slot == 2 else 1, confirmed=number // 4))
            pending.update(prompts[-1])
        elif action == "confirm":
            prompts[number % len(prompts)].confirmed += 1
            pending.update(prompts[number % len(prompts)])
        else:
            pending.remove(prompts.pop(number % len(prompts)))

        keys = keys_of(bench, tokens)
        expected = [0, 0, 0]
        for prompt in prompts:
            (blocks,) = bench.index.block_keys(keys, prompt.blocks.block_size)
            shared = min(blocks.shared(prompt.blocks), blocks.reusable * blocks.block_size)
            if shared > prompt.confirmed * blocks.block_size:
                expected[prompt.endpoint.slot] = max(expected[prompt.endpoint.slot], shared)
        found = [0, 0, 0]
        for slots, shared, _ in pending.shared(keys, 0):
            for slot in slots:
                found[slot] = max(found[slot], shared)
        assert found == expected


def test_prompts_that_have_left_leave_nothing_beside_one_that_stays():
    bench = Bench(1)
    pending = PendingPrefixes(bench.index)
    tokens = ids(300)
    pending.update(in_flight(bench, 0, tokens, block_size=1))
    for length in range(1, 300):
        passing = in_flight(bench, 0, tokens[:length] + ids(5), block_size=1, confirmed=length // 2)
        pending.update(passing)
        pending.remove(passing)
    assert len(list(pending.shared(keys_of(bench, tokens), 0))) == 1
