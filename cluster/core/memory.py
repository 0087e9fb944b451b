"""A check on sizes that files claim. A sparse file can back any claim."""

import os

# An allocation can succeed and the process be killed as it is filled, so this is checked first.
MACHINE_BYTES = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def check_fits(size: int) -> None:
    """Raises MemoryError for more bytes than this machine has."""
    if size > MACHINE_BYTES:
        raise MemoryError(f"{size:,} bytes are needed, and this machine has {MACHINE_BYTES:,}")
