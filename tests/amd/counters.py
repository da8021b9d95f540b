"""What a wave has asked of memory and not yet waited for.

A load fills its registers at once here, so a missing wait would go unseen without this record.
"""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import numpy as np


class Request(NamedTuple):
    registers: int = 0  # As in Operand.bits.
    lds_read: np.ndarray | None = None
    writes_lds: bool = False
    on_completion: Callable[[], None] | None = None


class Counters:
    def __init__(self):
        self.queues = {"vector": deque(), "lds": deque(), "scalar": deque()}
        self.pending = 0

    def issue(self, queue, request):
        self.queues[queue].append(request)
        self.pending |= request.registers

    def wait(self, queue, most):
        """Wait until `most` requests at most are left."""
        if queue == "scalar" and most:
            return  # Scalar loads return in any order, so only zero proves anything.
        requests = self.queues[queue]
        while len(requests) > most:
            if finish := requests.popleft().on_completion:
                finish()
        self.pending = self.pending_outside(None)

    def pending_outside(self, queue):
        registers = 0
        for name, requests in self.queues.items():
            if name != queue:
                for request in requests:
                    registers |= request.registers
        return registers
