"""Keeps the C library from handing each frame's memory back to the system, only to fault it in for the next."""


def raise_malloc_thresholds() -> None:
    """Freeing one large mapping raises glibc's thresholds for mapping and trimming; see mallopt(3).

    The heap may then keep up to twice this much unused. Thresholds that the user has set stay as they are.
    """
    bytes(24 << 20)  # never touched, so it costs no memory
