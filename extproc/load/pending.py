"""Finds prompts in flight that share a prefix with a new prompt, before KV events have announced that prefix."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from extproc.index.prefix_index import Index
from extproc.load.endpoint import InFlightPrompt
from extproc.types import BlockKeys, RequestKeys


@dataclass(slots=True)
class _Node:
    """A run of blocks in a radix tree. It begins where its parent ends."""

    blocks: BlockKeys  # This is any prompt that has the run.
    end: int
    waiting: dict[int, int] = field(default_factory=dict)  # For each slot, how many prompts there wait for the run.
    children: dict[int, "_Node"] = field(default_factory=dict)  # Each is listed under the key of its first block.

    def shared_end(self, blocks: BlockKeys) -> int:
        """Where the prompt parts from this run, or the run's end if it has all of it."""
        if self.end <= len(blocks.keys) and blocks.keys[self.end - 1] == self.blocks.keys[self.end - 1]:
            return self.end
        return blocks.shared(self.blocks) // blocks.block_size

    def descend(self, blocks: BlockKeys, limit: int) -> "_Node":
        """The child with the prompt's next blocks, and with none past `limit`. It is made or split as needed."""
        key = blocks.keys[self.end]
        child = self.children.get(key)
        if child is None:
            child = _Node(blocks, limit)
            self.children[key] = child
        elif (end := min(child.shared_end(blocks), limit)) < child.end:
            child = _Node(blocks, end, child.waiting.copy(), {child.blocks.keys[end]: child})
            self.children[key] = child
        return child

    def tidy(self, key: int) -> None:
        """Remove a child that is empty, or whose only child can stand for both."""
        child = self.children[key]
        if not child.children and not child.waiting:
            del self.children[key]
        elif len(child.children) == 1:
            (grandchild,) = child.children.values()
            if grandchild.waiting == child.waiting:
                self.children[key] = grandchild


class PendingPrefixes:
    """Keeps the unconfirmed blocks of the prompts in flight in a radix tree, with one tree for each block size.

    Thousands of prompts may begin with the same system prompt, and without KV events none is ever confirmed. In the
    tree they share one node, so a lookup visits only the few places where the new prompt parts from the others.
    """

    def __init__(self, index: Index) -> None:
        self._index = index
        self._roots: dict[int, _Node] = {}
        self._starts: dict[InFlightPrompt, int] = {}  # The position from which each prompt is counted in the tree.

    def update(self, prompt: InFlightPrompt) -> None:
        """Add the prompt, or shorten it if more of its blocks have been confirmed."""
        if self._starts.get(prompt) == prompt.confirmed:
            return
        self.remove(prompt)
        if prompt.confirmed < len(prompt.blocks.keys):
            self._starts[prompt] = prompt.confirmed
            self._count(prompt, prompt.confirmed, 1)

    def remove(self, prompt: InFlightPrompt) -> None:
        if prompt in self._starts:
            self._count(prompt, self._starts.pop(prompt), -1)

    def shared(self, keys: RequestKeys, row: int) -> Iterator[tuple[dict[int, int], int, bool]]:
        """Yields the prompts that wait on each slot, and how many tokens of the request's prompt `row` they share.

        The third value says that they end there. A slot may repeat.
        """
        for block_size, node in self._roots.items():
            blocks = self._index.block_keys(keys, block_size)[row]
            while node.end < blocks.reusable and (child := node.children.get(blocks.keys[node.end])):
                end = child.shared_end(blocks)
                if child.waiting:
                    yield child.waiting, min(end, blocks.reusable) * block_size, end >= child.blocks.reusable
                if end < child.end:
                    break
                node = child

    def _count(self, prompt: InFlightPrompt, start: int, change: int) -> None:
        """Change the number of prompts that wait for each of this prompt's blocks from `start` on."""
        blocks = prompt.blocks
        slot = prompt.endpoint.slot
        root = self._roots.get(blocks.block_size) or _Node(blocks, 0)
        node = root
        parents = []
        while node.end < start:
            parents.append(node)
            node = node.descend(blocks, start)
        while node.end < len(blocks.keys):
            parents.append(node)
            node = node.descend(blocks, len(blocks.keys))
            if count := node.waiting.pop(slot, 0) + change:
                node.waiting[slot] = count
        for parent in reversed(parents):
            parent.tidy(blocks.keys[parent.end])
        if root.children:
            self._roots[blocks.block_size] = root
        else:
            del self._roots[blocks.block_size]
