"""Learning from one rendered prompt what an item becomes, and using that in others."""

import numpy as np
import pytest

from extproc.prompts.expansions import Expansions, RenderedItem

IMAGE, PAD, NEWLINE = 90, 91, 92


def ids(*parts):
    return np.array([each for part in parts for each in ([part] if isinstance(part, int) else part)], np.uint32)


def expanded(expansions, ours, *keys):
    result = expansions.expand(ours, keys)
    return result and (result[0].tolist(), result[1])


def test_items_are_reused_in_another_order_and_place():
    expansions = Expansions()
    items = [RenderedItem("a", "A", 1, 3), RenderedItem("b", "B", 4, 5)]
    expansions.learn(ids(1, IMAGE, IMAGE, 2, 3), ids(1, [IMAGE] * 8, 2, 3), items)
    assert expanded(expansions, ids(IMAGE, 7, IMAGE), "b", "a") == (
        [IMAGE] * 5 + [7] + [IMAGE] * 3,
        [(0, "B"), (6, "A")],
    )
    assert expanded(expansions, ids(IMAGE, 7, IMAGE), "a") is None
    assert expanded(expansions, ids(IMAGE), "c") is None


def test_an_item_that_is_wrapped_in_ordinary_tokens_is_reused_only_beside_the_same_tokens():
    expansions = Expansions()
    wrapped = [NEWLINE, PAD, PAD, NEWLINE]
    expansions.learn(ids(1, IMAGE, 2, 3), ids(1, wrapped, 2, 3), [RenderedItem("a", "A", 2, 2)])
    assert expanded(expansions, ids(5, 1, IMAGE, 2, 4), "a") == ([5, 1, *wrapped, 2, 4], [(3, "A")])
    assert expanded(expansions, ids(NEWLINE, IMAGE, 2), "a") is None


@pytest.mark.parametrize("theirs", [ids(8, 9, PAD, PAD, 2, 3), ids(1, 4, PAD, PAD, 2, 3, 9), ids(1)])
def test_nothing_is_kept_if_our_ids_differ_in_more_than_the_item(theirs):
    expansions = Expansions()
    expansions.learn(ids(1, 4, IMAGE, 2, 3), theirs, [RenderedItem("a", "A", 2, 2)])
    assert expanded(expansions, ids(1, 4, IMAGE, 2, 3), "a") is None
