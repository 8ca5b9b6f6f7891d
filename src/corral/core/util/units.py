"""Byte sizes, as people read them. Every command imports this, so it takes no library."""

KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30


def format_bytes(count: float) -> str:
    if abs(count) >= GIB:
        return f"{count / GIB:.1f} GiB"
    if abs(count) >= MIB:
        return f"{count / MIB:.0f} MiB"
    if abs(count) >= KIB:
        return f"{count / KIB:.0f} KiB"
    return f"{count:.0f} bytes"
