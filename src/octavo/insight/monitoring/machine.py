"""Reads the GPU's state through NVML, and this process's through psutil."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch

# The bits of nvmlClocksEventReasons that mean a slowdown. Being idle, or clocks that the user set, do not.
THROTTLES = {0x4: "power cap", 0x8: "hardware slowdown", 0x20: "heat", 0x40: "heat", 0x80: "power brake"}


class Gpu:
    def __init__(self, device: torch.device) -> None:
        import pynvml

        self.nvml = pynvml
        pynvml.nvmlInit()
        try:
            self.handle = self._find(str(torch.cuda.get_device_properties(device).uuid))
        except BaseException:
            self.close()
            raise

    def _find(self, uuid: str) -> Any:
        """Finds the GPU by its UUID, since NVML ignores CUDA_VISIBLE_DEVICES and has an order of its own."""
        uuid = uuid.removeprefix("GPU-").removeprefix("MIG-")
        try:
            return self.nvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")
        except self.nvml.NVMLError:
            return self.nvml.nvmlDeviceGetHandleByUUID(f"MIG-{uuid}")

    def read(self) -> dict[str, Any]:
        """Returns the readings. One that the GPU or driver lacks is None, as utilisation is under MIG."""
        nvml, handle = self.nvml, self.handle
        # Drivers before 535 have only the older name.
        reasons = self._query(lambda: nvml.nvmlDeviceGetCurrentClocksEventReasons(handle))
        if reasons is None:
            reasons = self._query(lambda: nvml.nvmlDeviceGetCurrentClocksThrottleReasons(handle))
        throttles = {name for bit, name in THROTTLES.items() if (reasons or 0) & bit}
        return {
            "utilisation": self._query(lambda: nvml.nvmlDeviceGetUtilizationRates(handle).gpu / 100),
            "memory_bytes": self._query(lambda: nvml.nvmlDeviceGetMemoryInfo(handle).used),
            "watts": self._query(lambda: nvml.nvmlDeviceGetPowerUsage(handle) / 1000),
            "clock_mhz": self._query(lambda: nvml.nvmlDeviceGetClockInfo(handle, nvml.NVML_CLOCK_SM)),
            "max_clock_mhz": self._query(lambda: nvml.nvmlDeviceGetMaxClockInfo(handle, nvml.NVML_CLOCK_SM)),
            "throttles": None if reasons is None else sorted(throttles),
        }

    def _query(self, query: Callable[[], Any]) -> Any:
        try:
            return query()
        except (self.nvml.NVMLError, AttributeError):  # an old binding lacks the function itself
            return None

    def close(self) -> None:
        """Releases NVML, which counts its users, so other users in this process are not affected."""
        with contextlib.suppress(self.nvml.NVMLError):
            self.nvml.nvmlShutdown()


class Host:
    def __init__(self) -> None:
        import psutil

        self.process = psutil.Process()
        self.process.cpu_percent()  # each call gives the CPU usage since the one before

    def read(self) -> dict[str, Any]:
        return {"cores": self.process.cpu_percent() / 100, "memory_bytes": self.process.memory_info().rss}
