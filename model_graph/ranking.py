"""Finds the places of each row's largest elements, in a tournament.

A row is cut into blocks, each of which sends its best `count` elements on to the next round. Within a
block every pair is compared, which vectorizes. So the work is about `6 * count` for each element.
"""

import math
import operator

import numpy as np

from model_graph.movement import Movement
from model_graph.nodes import GroupScope, Kind, UnsupportedError, Value
from tensor_ir.expression import Expr
from tensor_ir.ops import ranks
from tensor_ir.ops.formulas import where
from tensor_ir.ops.integers import differs
from tensor_ir.ops.operands import At
from tensor_ir.rounding import ceil_div

_MAX_COUNT = 4096
_BLOCK_PER_WINNER, _LEAST_BLOCK = 4, 64


class Ranking(Movement):
    """Ranking adds the tournament to a network."""

    def top_places(self, x: Value, count: int, axis: int, is_largest: bool) -> Value:
        """Gives the int64 places of the largest or smallest floats along `axis`, the extreme one first.

        Of equal elements the earlier one comes first, and NaN counts as infinity.
        """
        if count > _MAX_COUNT:
            raise UnsupportedError(f"it picks {count:,} elements; the limit is {_MAX_COUNT:,}")
        order = list(range(len(x.shape)))
        order[axis], order[-1] = order[-1], order[axis]

        def key(x: Expr) -> Expr:
            number = where(differs(x, x), math.inf, x)
            return number if is_largest else -number

        turned = self.transpose(x, order)
        keys = self.reshape(self.map(key, turned), [x.size // x.shape[axis], x.shape[axis]])
        places = self.reshape(self._tournament(keys, count), [*turned.shape[:-1], count])
        return self.transpose(places, order)

    def _tournament(self, keys: Value, count: int) -> Value:
        """Gives the places of the `count` largest keys in each row of a matrix."""
        (rows, size), block = keys.shape, max(_BLOCK_PER_WINNER * count, _LEAST_BLOCK)
        if size <= block:
            return self._winners(keys, count)
        # The padding comes last, so it loses even to a key that is minus infinity too.
        blocks = ceil_div(size, block)
        padded = self.pad(keys, [0, 0], [rows, blocks * block], -math.inf)
        in_block = self._winners(self.reshape(padded, [rows, blocks, block]), count)
        starts = self.table(block * self.places(blocks)[:, np.newaxis])
        in_row = self.map(operator.add, in_block, starts, dtype="int64")
        places = self.reshape(in_row, [rows, blocks * count])
        later = self._tournament(self.gather_elements(padded, places, 1), count)
        return self.gather_elements(places, later, 1)

    def _winners(self, keys: Value, count: int) -> Value:
        """Gives the places of the `count` largest keys along the last dimension, by comparing all pairs."""
        size = keys.shape[-1]
        numbers = self.table(self.places(size).astype(np.int32))

        def rank(scope: GroupScope, at: At) -> Expr:
            return ranks.rank(scope, scope.operand(keys), at)

        def place(scope: GroupScope, at: At) -> Expr:
            return ranks.place_of_rank(scope, scope.operand(ranked), scope.operand(numbers), at)

        ranked = self._add(Kind.WINDOW, [keys], keys.shape, rank, size, "int32")
        shape = [*keys.shape[:-1], count]
        return self._add(Kind.WINDOW, [ranked, numbers], shape, place, size, "int64")
