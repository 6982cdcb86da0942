"""A visit keeps its working memory from update to update, and an idle peer gives it back."""

import ctypes
import platform

import torch

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8
_MAX_IDLE_GPU_BYTES = 2**28
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def tune_allocator() -> None:
    """Call before any thread starts."""
    if _GLIBC:
        # By default every activation is mapped and zeroed anew: a quarter of a step's time.
        _GLIBC.mallopt(_M_MMAP_MAX, 0)
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, -1)  # never
        # A thread's own heap would shrink whatever the thresholds.
        _GLIBC.mallopt(_M_ARENA_MAX, 1)


def leave_gpu_to_others() -> None:
    """For the end of a visit: the next peer may be on the same GPU, and start at once."""
    if torch.cuda.memory_reserved() - torch.cuda.memory_allocated() > _MAX_IDLE_GPU_BYTES:
        torch.cuda.empty_cache()


def release_working_memory() -> None:
    if _GLIBC:
        _GLIBC.malloc_trim(0)
    torch.cuda.empty_cache()  # nothing, unless CUDA has started
