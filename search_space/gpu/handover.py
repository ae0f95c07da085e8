"""Pairs of products in which the first hands its result to the second in registers.

The second is drawn and changed freely. The first must hold the same elements in each thread, so the
factors of its result's axes always follow from those of the second.
"""

from collections.abc import Mapping
from dataclasses import replace

from search_space.gpu.factors import WHOLE, Draft, Factors
from tensor_ir.expression import Read
from tensor_ir.flat_stage import FlatStage
from tensor_ir.plan.fusion import Group
from tensor_ir.plan.gpu.handover import producer_axes
from tensor_ir.plan.gpu.tile import MATRIX_COLUMNS


def taken_read(consumer: FlatStage, draft: Draft, producer: Group) -> Read | None:
    """Gives the read of a producer's result that a consumer's draft takes from registers, if any."""
    packed = {pack.read for pack in draft.packs}
    for number, read in enumerate(consumer.reads) if draft.matrix else ():
        is_plain = len({index.variable for index in read.indices} - {None}) == len(read.indices)
        is_taken = read.tensor == producer.write.tensor and number not in packed
        if is_taken and is_plain and set(draft.matrix[::2]) <= set(read.variables()):
            return read
    return None


def following(producer: Group, own: Draft, read: Read, consumer: Draft) -> Draft:
    """Gives a producer's draft with what must follow from the consumer that takes `read` from it."""
    if not own.matrix:
        return own
    axes, (row, _, inner) = producer_axes(producer.write, read), consumer.matrix
    factors = {axis: f for axis, f in own.factors.items() if axis not in axes.values()}
    is_whole = _covers(factors, producer.stage)
    factors |= {
        axes[a]: f._replace(group=1, rounds=1) for a, f in consumer.factors.items() if a in axes
    }
    columns = consumer.factors[inner].tile // MATRIX_COLUMNS
    factors[axes[inner]] = Factors(repeats=columns, width=MATRIX_COLUMNS)
    packs = own.packs
    if is_whole:  # its packs then move into the consumer's loops, and keep step with those there
        buffers = max((pack.buffers for pack in consumer.packs), default=1)
        moving = [axes[inner] in producer.stage.reads[pack.read].variables() for pack in packs]
        packs = tuple(
            p._replace(buffers=buffers if m else 1) for p, m in zip(packs, moving, strict=True)
        )
    return replace(
        own, factors=factors, packs=packs, matrix=(axes[row], axes[inner], own.matrix[-1])
    )


def _covers(factors: Mapping[str, Factors], stage: FlatStage) -> bool:
    """Tells whether one chunk holds all of these axes."""
    return all(
        f.rounds == WHOLE or f.rounds * f.tile >= stage.extents[a] for a, f in factors.items()
    )
