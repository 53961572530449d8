"""Peak GPU memory as the driver counts it, so with the CUDA context and TensorRT's own allocations."""

import os
import threading

import pynvml
import torch


class PeakMemory:
    """Polls while it is entered. `gigabytes` stays None on the CPU."""

    def __init__(self, device: torch.device) -> None:
        self.gigabytes: float | None = None
        self._device, self._done = device, threading.Event()
        self._thread = threading.Thread(target=self._poll, daemon=True)

    def __enter__(self) -> "PeakMemory":
        if self._device.type == "cuda":
            pynvml.nvmlInit()
            self._handle = pynvml.nvmlDeviceGetHandleByUUID(
                f"GPU-{torch.cuda.get_device_properties(self._device).uuid}"
            )
            torch.cuda.mem_get_info(self._device)  # Makes the context, which lists this process.
            self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        if self._thread.is_alive():
            self._thread.join()

    def _used(self) -> int:
        for process in pynvml.nvmlDeviceGetComputeRunningProcesses(self._handle):
            if process.pid == os.getpid() and process.usedGpuMemory:
                return process.usedGpuMemory
        return pynvml.nvmlDeviceGetMemoryInfo(self._handle).used  # Containers hide the process; this overstates.

    def _poll(self) -> None:
        while True:
            self.gigabytes = max(self.gigabytes or 0, self._used() / 1e9)
            if self._done.wait(0.01):
                return
