"""Peak GPU memory as the driver counts it, so with the CUDA context and TensorRT's own allocations."""

import os
import threading

import pynvml
import torch


class PeakMemory:
    """Polls while it is entered, which may be more than once. `gigabytes` stays None on the CPU."""

    def __init__(self, device: torch.device) -> None:
        self.gigabytes: float | None = None
        self._handle = None
        if device.type == "cuda":
            pynvml.nvmlInit()
            self._handle = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties(device).uuid}")
            torch.cuda.mem_get_info(device)  # Makes the context, which lists this process.

    def __enter__(self) -> None:
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._poll, daemon=True)
        self._thread.start()

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()

    def sample(self) -> None:
        if self._handle is not None:
            self.gigabytes = max(self.gigabytes or 0, self._used() / 1e9)

    def _used(self) -> int:
        for process in pynvml.nvmlDeviceGetComputeRunningProcesses(self._handle):
            if process.pid == os.getpid() and process.usedGpuMemory:
                return process.usedGpuMemory
        return pynvml.nvmlDeviceGetMemoryInfo(self._handle).used  # Containers hide the process; this overstates.

    def _poll(self) -> None:
        while not self._done.wait(0.01):
            self.sample()
