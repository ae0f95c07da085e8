"""Units of memory, and how a size is written for people."""

KIB, MIB = 2**10, 2**20


def format_bytes(size: float) -> str:
    """Writes a size with three digits in the largest unit that suits it, such as `1.5 MiB`."""
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1000:
            return f"{size:.3g} {unit}"
        size /= 1024
    return f"{size:.3g} TiB"
