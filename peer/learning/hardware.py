"""The device, precision and threads of a host. Every command chooses them here, alike."""

import os
from typing import NamedTuple

import torch

from peer.errors import UserError
from peer.settings import Settings

# Asked before anyone lowers it.
_DEFAULT_THREADS = torch.get_num_threads()


class Hardware(NamedTuple):
    device: torch.device
    precision: str  # as the user gave it
    threads: int  # the most
    threads_are_given: bool

    @property
    def precisions(self) -> list[torch.dtype]:
        """Those to try, the preferred one first. This starts CUDA."""
        if self.precision != "auto":
            return [getattr(torch, self.precision)]
        return [torch.bfloat16, torch.float32] if has_bfloat16(self.device) else [torch.float32]

    def seed(self, seed: int) -> None:
        if self.device.type == "cuda":
            torch.cuda.manual_seed(seed)

    def activate(self, threads: int) -> None:
        """To be called on the thread that trains."""
        torch.set_num_threads(threads)
        torch.backends.cudnn.deterministic = True
        if self.device.type == "cuda" and self.device.index is not None:
            torch.cuda.set_device(self.device)


def choose_hardware(settings: Settings) -> Hardware:
    """Leaves CUDA unstarted, since a process that has started it cannot fork."""
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    gpus = torch.cuda.device_count()
    name = ("cuda" if gpus else "cpu") if settings.device == "auto" else settings.device
    known = ["cpu", *(["cuda"] if gpus else []), *(f"cuda:{index}" for index in range(gpus))]
    if name not in known:
        raise UserError(f"device = '{name}' is not on this host, which has {', '.join(known)}.")
    threads = settings.threads or _DEFAULT_THREADS
    return Hardware(torch.device(name), settings.precision, threads, bool(settings.threads))


def has_bfloat16(device: torch.device) -> bool:
    """In hardware: emulated, it is slower than float32."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    capabilities = torch.cpu.get_capabilities()
    return any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
