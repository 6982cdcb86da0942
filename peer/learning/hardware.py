"""The device, precision and threads of a host. Every command chooses them here, alike."""

import ctypes
import os
import platform
from typing import NamedTuple

import torch

from peer.errors import UserError
from peer.settings import Settings

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
# Asked before anyone lowers it.
_DEFAULT_THREADS = torch.get_num_threads()


class Hardware(NamedTuple):
    device: torch.device
    precision: str  # as the user gave it
    threads: int

    @property
    def precisions(self) -> list[torch.dtype]:
        """Those to try, the preferred one first. This starts CUDA."""
        if self.precision != "auto":
            return [getattr(torch, self.precision)]
        return [torch.bfloat16, torch.float32] if _has_bfloat16(self.device) else [torch.float32]

    def activate(self) -> None:
        """To be called on the thread that trains."""
        torch.set_num_threads(self.threads)
        torch.backends.cudnn.deterministic = True
        if self.device.type == "cuda" and self.device.index is not None:
            torch.cuda.set_device(self.device)
        if platform.libc_ver()[0] == "glibc":
            # By default every activation is mapped and zeroed anew: a quarter of a step's time.
            libc = ctypes.CDLL(None)
            libc.mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
            libc.mallopt(_M_TRIM_THRESHOLD, 2**30)


def share_one_heap() -> None:
    """glibc gives each thread a heap that shrinks whatever the thresholds. Call before threads."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)


def choose_hardware(settings: Settings) -> Hardware:
    """Leaves CUDA unstarted, since a process that has started it cannot fork."""
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    gpus = torch.cuda.device_count()
    name = ("cuda" if gpus else "cpu") if settings.device == "auto" else settings.device
    known = ["cpu", *(["cuda"] if gpus else []), *(f"cuda:{index}" for index in range(gpus))]
    if name not in known:
        raise UserError(f"device = '{name}' is not on this host, which has {', '.join(known)}.")
    return Hardware(torch.device(name), settings.precision, settings.threads or _DEFAULT_THREADS)


def _has_bfloat16(device: torch.device) -> bool:
    """In hardware: emulated, it is slower than float32."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    capabilities = torch.cpu.get_capabilities()
    return any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
