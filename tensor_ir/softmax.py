"""The softmax reducers, with which one stage takes a mean of values that is weighted by a softmax.

    O[i,d] = softmax[j](exp(S[i,j] * c) * V[j,d])

stands for `sum[j](exp(S * c) * V) / sum[j](exp(S * c))`, computed so that nothing overflows. No
program can say this: the `running_softmax` rewrite makes it, and only a GPU runs it. A row whose
scores are all -inf gives NaN, or 0 with `safe_softmax`. With `quiet_softmax`, so does a row that has a
NaN or +inf among its scores.
"""

import math
from typing import NamedTuple

from tensor_ir.expression import Call, Const, Expr, IndexTest, Read
from tensor_ir.index import Index

SOFTMAX_REDUCERS = ("softmax", "safe_softmax", "quiet_softmax")
SOFTMAX, SAFE_SOFTMAX, QUIET_SOFTMAX = SOFTMAX_REDUCERS
_HIDDEN = Const(-math.inf)


class SoftmaxTerms(NamedTuple):
    """The parts of the body of a stage that has a softmax reducer."""

    score: Read
    value: Read
    scale: float  # of the score; it is positive
    masks: tuple[Index, ...]  # affine; a score counts as -inf where any of these is above 0

    @property
    def body(self) -> Expr:
        """The body `exp(where(masks <= 0, score, -inf) * scale) * value`."""
        visible: Expr = self.score
        for mask in reversed(self.masks):
            visible = Call("where", (IndexTest("le", mask), visible, _HIDDEN))
        return Call("mul", (Call("exp", (Call("mul", (visible, Const(self.scale))),)), self.value))

    @staticmethod
    def of(body: Expr) -> "SoftmaxTerms":
        """Takes apart what `body` gives."""
        match body:
            case Call("mul", (Call("exp", (Call("mul", (score, Const(scale))),)), Read() as value)):
                masks = []
                while isinstance(score, Call):
                    test, score, _ = score.arguments
                    assert isinstance(test, IndexTest)
                    masks.append(test.index)
                assert isinstance(score, Read)
                return SoftmaxTerms(score, value, scale, tuple(masks))
        raise AssertionError("a softmax reducer has a body of another form")
