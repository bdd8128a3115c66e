"""Running under a cap on memory, and saying so when it runs out."""

import ctypes
import os
import platform

M_ARENA_MAX = -8  # From glibc's malloc.h.
OUT_OF_MEMORY = (
    "There is not enough memory for this job. Raise any cap on it, such as `ulimit -v` or a "
    "container's, or give less data or a smaller model."
)


def spare_address_space() -> None:
    """`ulimit -v` counts as used what an allocator only reserves.

    glibc reserves 64 MB for each thread, and polars keeps the addresses of all that it has freed.
    """
    if platform.libc_ver()[0] == "glibc":
        import resource  # Windows has none.

        if resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY:
            ctypes.CDLL(None).mallopt(M_ARENA_MAX, 1)
            os.environ.setdefault("_RJEM_MALLOC_CONF", "retain:false")


def is_out_of_memory(error: Exception) -> bool:
    """Neither torch nor the system's loader raises a MemoryError."""
    signs = ("DefaultCPUAllocator: can't allocate", "failed to map segment from shared object")
    return isinstance(error, MemoryError) or any(sign in str(error) for sign in signs)
