"""Allocates KV slots, and remembers in a radix tree which prefixes they hold.

A KV slot holds the keys and values of one token, like a vLLM block of size 1. The tree compares
cache keys, one for each token. For plain text, a token's cache key is its id.
"""

from __future__ import annotations

import itertools
from array import array
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

Slots: TypeAlias = "array[int]"


def empty_slots() -> Slots:
    return array("i")


@dataclass(eq=False, repr=False)
class Node:
    """A run of cached tokens. The path from the root to the node spells a prefix."""

    keys: list[int]
    slots: Slots
    # Only the root has no parent.
    parent: Node | None
    # Each child is listed under its first key.
    children: dict[int, Node] = field(default_factory=dict)
    # This counts the sequences that have locked this node or one below it.
    ref_count: int = 0


def find_shared_prefix(node: Node, length: int) -> tuple[Node, int]:
    """Finds the longest part of a sequence's prefix that another sequence has locked too.

    Args:
        node: The last node of the prefix.
        length: The number of tokens in the prefix.

    Returns:
        The last node of the shared part, and that part's length, which may be 0.
    """
    while node.parent and node.ref_count < 2:
        length -= len(node.slots)
        node = node.parent
    return node, length


def list_prefix_keys(node: Node) -> list[int]:
    """Returns the keys of the prefix that ends with `node`."""
    runs = []
    while node.parent:
        runs.append(node.keys)
        node = node.parent
    return list(itertools.chain.from_iterable(reversed(runs)))


def _count_common_keys(first: list[int], second: list[int]) -> int:
    if first == second:
        return len(first)
    for index, (one, other) in enumerate(zip(first, second, strict=False)):
        if one != other:
            return index
    return min(len(first), len(second))


class RadixCache:
    """The allocator of KV slots, with prefix caching.

    Each slot is free, private to one sequence, or in the tree. Nodes that no sequence has locked
    are evicted when their slots are needed.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        # Slots from this index on have never been allocated, so they need no memory yet.
        self.high_water_mark = 0
        self._free_slots = empty_slots()
        self.root = Node([], empty_slots(), parent=None)
        # The least recently used node comes first, and children come before their parents.
        self._evictable_nodes: OrderedDict[Node, None] = OrderedDict()
        self._num_evictable_slots = 0

    @property
    def num_free_slots(self) -> int:
        return self.capacity - self.high_water_mark + len(self._free_slots)

    @property
    def num_available_slots(self) -> int:
        """The number of slots that are free or can be evicted."""
        return self.num_free_slots + self._num_evictable_slots

    def allocate(self, count: int) -> Slots:
        """Returns `count` slots. Freed slots are reused first, because they already have memory."""
        while count > self.num_free_slots:
            self._evict_node()
        first_reused = max(0, len(self._free_slots) - count)
        slots = self._free_slots[first_reused:]
        del self._free_slots[first_reused:]
        first_new = self.high_water_mark
        self.high_water_mark += count - len(slots)
        slots.frombytes(np.arange(first_new, self.high_water_mark, dtype=slots.typecode).tobytes())
        return slots

    def free(self, slots: Slots) -> None:
        self._free_slots += slots

    def lock_prefix(self, keys: list[int]) -> tuple[Node, Slots]:
        """Finds the longest cached prefix of `keys`, and protects it from eviction until `unlock`.

        Returns:
            The prefix's last node, and a new array with the prefix's slots.
        """
        node = self.root
        slots = empty_slots()
        while len(slots) < len(keys):
            start = len(slots)
            child = node.children.get(keys[start])
            if child is None:
                break
            num_common = _count_common_keys(child.keys, keys[start : start + len(child.keys)])
            if num_common < len(child.keys):
                child = self._split_node(node, child, num_common)
            if child.ref_count == 0:
                self._evictable_nodes.pop(child, None)
                self._num_evictable_slots -= len(child.slots)
            child.ref_count += 1
            slots += child.slots
            node = child
        return node, slots

    def insert(self, prefix_node: Node, keys: list[int], slots: Slots) -> Node:
        """Caches the tokens that follow a prefix from `lock_prefix`.

        Returns:
            The last node of the longer prefix. Unlock it instead of `prefix_node`.
        """
        if not keys:
            return prefix_node
        node = Node(keys, slots, parent=prefix_node, ref_count=1)
        prefix_node.children[keys[0]] = node
        return node

    def unlock(self, node: Node) -> None:
        """Gives up one lock on the prefix that ends with `node`."""
        while node.parent:
            node.ref_count -= 1
            if node.ref_count == 0:
                self._evictable_nodes[node] = None
                self._num_evictable_slots += len(node.slots)
            node = node.parent

    def dismantle(self) -> None:
        """Breaks the tree's cycles, which would keep its keys until a garbage collection."""
        nodes = [self.root]
        while nodes:
            children = nodes.pop().children
            nodes += children.values()
            children.clear()

    def _split_node(self, parent: Node, node: Node, length: int) -> Node:
        """Moves the first `length` tokens of `node` into a new node above it, and returns that."""
        head = Node(node.keys[:length], node.slots[:length], parent, ref_count=node.ref_count)
        node.keys = node.keys[length:]
        node.slots = node.slots[length:]
        node.parent = head
        head.children[node.keys[0]] = node
        parent.children[head.keys[0]] = head
        return head

    def _evict_node(self) -> None:
        node, _ = self._evictable_nodes.popitem(last=False)
        assert node.parent and not node.children
        del node.parent.children[node.keys[0]]
        self._num_evictable_slots -= len(node.slots)
        self._free_slots += node.slots
