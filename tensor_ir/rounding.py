"""Whole-number division that rounds up, as counting tiles and padding buffers both need."""


def ceil_div(count: int, size: int) -> int:
    """Gives how many pieces of `size` it takes to cover `count`."""
    return -(-count // size)


def round_up(count: int, unit: int) -> int:
    """Gives the smallest multiple of `unit` that is at least `count`."""
    return -(-count // unit) * unit
