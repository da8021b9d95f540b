"""Global memory: the bytes of CPU tensors at their real addresses, and nothing else."""

import ctypes

import numpy as np

from tests.amd.fault import Fault

POISON = 0x7FC07FC0
"""What unwritten registers and memory hold: a NaN as fp32, and twice over as fp16 or bf16."""


def poisoned(size):
    return np.full(-(-size // 4), POISON, np.uint32).view(np.uint8)[:size]


class Memory:
    def __init__(self, tensors):
        self._tensors = list(tensors)  # Keeps the bytes alive.
        self._regions = []
        for tensor in self._tensors:
            if tensor.numel():
                # A view owns its first element to its last, and not the rest of its storage.
                steps = zip(tensor.shape, tensor.stride(), strict=True)
                size = (1 + sum((n - 1) * step for n, step in steps)) * tensor.element_size()
                raw = (ctypes.c_uint8 * size).from_address(tensor.data_ptr())
                self._regions.append((tensor.data_ptr(), np.frombuffer(raw, np.uint8)))

    def read(self, addresses, size):
        """Return the bytes [lanes, size] at int64 addresses."""
        data = np.empty((len(addresses), size), np.uint8)
        for lanes, region, span in self._locate(addresses, size, "read"):
            data[lanes] = region[span]
        return data

    def write(self, addresses, data):
        for lanes, region, span in self._locate(addresses, data.shape[1], "write"):
            region[span] = data[lanes]

    def _locate(self, addresses, size, verb):
        left = np.ones(len(addresses), bool)
        while left.any():
            first = int(addresses[left.argmax()])
            for start, region in self._regions:
                if start <= first <= start + len(region) - size:
                    break
            else:
                raise Fault(f"out-of-bounds global {verb}: {size} bytes at {self._describe(first)}")
            lanes = left & (addresses >= start) & (addresses <= start + len(region) - size)
            yield lanes, region, (addresses[lanes] - start)[:, None] + np.arange(size)
            left &= ~lanes

    def _describe(self, address):
        start, region = min(self._regions, key=lambda r: abs(r[0] + len(r[1]) // 2 - address))
        return f"{address:#x}, offset {address - start} from a tensor of {len(region)} bytes"
