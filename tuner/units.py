"""Formats quantities for people to read."""


def format_seconds(seconds: float) -> str:
    """Gives a time in s, ms or us, to three digits."""
    for unit, size in (("s", 1), ("ms", 1e-3)):
        if seconds >= 0.9995 * size:  # from here it rounds to 1 of this unit
            return f"{seconds / size:.3g} {unit}" if seconds < 999 else f"{seconds:,.0f} s"
    return f"{seconds * 1e6:.3g} us"


def format_flops(per_second: float) -> str:
    return f"{per_second / 1e9:,.1f} GFLOP/s"
