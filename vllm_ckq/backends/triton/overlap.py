"""How a kernel that starts `EARLY` waits for its inputs, and lets the next one start.

The next kernel must wait in its turn. The order says what it may read before that.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def start_next_then_wait(EARLY: tl.constexpr) -> None:
    """The next kernel starts soonest, while this one's inputs may still be unwritten."""
    if EARLY:
        gdc_launch_dependents()
        gdc_wait()


@triton.jit
def wait_then_start_next(EARLY: tl.constexpr) -> None:
    """The next kernel may read this one's inputs at once."""
    if EARLY:
        gdc_wait()
        gdc_launch_dependents()
