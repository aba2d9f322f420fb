"""The little that the engine asks of CUDA. On the CPU, work is done by the time it has been submitted."""

import gc

import torch

from baton.engine.sizing import GpuMemory


class Fence:
    """A point in the device's queue of work."""

    def __init__(self, device: torch.device) -> None:
        self._event = torch.cuda.Event(blocking=True) if device.type == "cuda" else None

    def record(self) -> None:
        """Puts the fence after the work that has been queued so far, without waiting for it."""
        if self._event is not None:
            self._event.record()

    def wait(self) -> None:
        """Waits for the work that was queued before the latest `record`, and for no later work."""
        if self._event is not None:
            self._event.synchronize()


def gpu_memory(device: torch.device) -> GpuMemory | None:
    if device.type != "cuda":
        return None
    free, total = torch.cuda.mem_get_info()
    return GpuMemory(total, free + torch.cuda.memory_reserved(), torch.cuda.max_memory_reserved())


def release_memory(device: torch.device) -> None:
    """Returns torch's unused memory to the driver, and resets the recorded peak."""
    if device.type == "cuda":
        torch.cuda.synchronize()
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
