"""Brings single numbers from a device to the host, without making the host wait for the device."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch


class HostCopy:
    """Starts the copy behind the work that is queued. Values that are no tensors pass through."""

    def __init__(self, values: Iterable[Any]) -> None:
        self._values = list(values)
        self._copies: list[tuple[list[int], torch.Tensor]] = []
        self._arrivals: list[torch.Event] = []
        alike = defaultdict(list)
        for place, value in enumerate(self._values):
            if isinstance(value, torch.Tensor):
                if to_local := getattr(value, "to_local", None):  # a DTensor, as a norm is under FSDP
                    self._values[place] = value = to_local()
                alike[value.device, value.dtype, value.shape].append(place)
        for (device, _, _), places in alike.items():
            stacked = torch.stack([self._values[place] for place in places])
            self._copies.append((places, stacked.to("cpu", non_blocking=True)))
            if device.type != "cpu":
                self._arrivals.append(torch.accelerator.current_stream(device).record_event())

    @property
    def has_arrived(self) -> bool:
        return all(event.query() for event in self._arrivals)

    def numbers(self) -> list[Any]:
        """Waits until they have arrived."""
        for event in self._arrivals:
            # Or, in another thread, CUDA would take memory on the node's first GPU.
            with torch.accelerator.device_index(event.device.index):
                event.synchronize()
        numbers = self._values.copy()
        for places, copy in self._copies:
            for place, number in zip(places, copy.flatten().tolist(), strict=True):
                numbers[place] = number
        return numbers
