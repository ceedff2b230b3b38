"""Every threshold that stands between a measurement and a verdict, each with its reason."""

from __future__ import annotations

# --- The gate

# The relative error that a precision may cost. Below fp32 no gate is wider. It is also the gate where the noise
# could not be measured, and the widest for integers.
LIMITS = {
    "fp32": 1e-2,
    "fp32-strict": 1e-3,
    "fp16": 3e-2,
    "fp16-weak": 3e-2,
    "bf16": 1e-1,
    "int8": 2e-1,
    "fp8": 2e-1,
}
# Times the noise, over a whole output. Right engines on a GPU are at 1.2 to 4.
GATE = 10.0
# The same, where two independent draws tell the noise's size well, or where ten times it would pass the limit.
TIGHT_GATE = 6.0
# The same, where six times the noise would let nearly anything through.
LEAST_GATE = 3.0
# Times its own noise, for one channel, row or range of magnitudes. An output has many, so the worst lies further out.
SLICE_GATE = 15.0
# Before a slice alone fails a call, the reference is run with this many fewer bits, as right engines reach 4 times the
# noise. A probability next to 1 can then collapse, which no multiple of a small step foretells.
TAIL_BITS = 2
# Such a run shows a collapse about one time in three, so this many miss it once in a hundred times.
TAIL_DRAWS = 12
# An output is taken to have lost its mask if it is this many times nearer to the model's with no mask,
LOST_MASK = 3.0
# and is off by at least this much. A lost mask can hide under the gate, and rounding would not move it that way.
LEAST_LEAK = 1e-3

# --- Noise from other shapes. Measuring it takes three more reference runs, so a call that is plainly right skips that.

# No slice may be off by more than this share of itself, and no element by this share of the output's range.
PLAIN_SHARE = 0.05

# --- Power

# Noise above this share of an output hides faults.
COARSE = 0.2
# Above this share there is nothing to compare with.
WILD = 0.3
# A model that magnifies one rounding this many times is chaotic, however fine the format.
AMPLIFIED = 1e4
# An output whose range is under this many of the format's smallest steps is not chaotic, only too small.
HEADROOM = 1e4
# A sigmoid that never leaves this distance from 0 or 1 would be matched by an engine that never fires, or always does.
FIRING = 0.01
# An output is random if two runs of the reference differ by more than this.
REPEATABLE = 1e-4
# Draws of data at a shape that proves nothing. Other data often wakes a quiet output.
BLIND_DRAWS = 3
# An output that was judged at under this share of the shapes run has not been verified.
LEAST_JUDGED = 0.25
# This many shapes in a row along an axis, none of which could be judged, make a region with no evidence.
BLIND_RUN = 3

# --- Doubt

# Times the gate: the most that a right engine is off by chance.
NEAR = 3.0
# The reference is run with this many fewer bits to see if it sits at a tie. That is as far as the tight gate reaches.
TIE_BITS = 3
# Each such run tips a tie at least one time in three, so this many miss it once in a hundred times.
TIE_DRAWS = 12
# Fresh draws of data that a doubtful call needs.
DRAWS = 8
# The cap on the share of doubtful calls. Right engines on a GPU stay under one in a hundred.
RATE = 0.25

# --- Confirmation

# Calls on a recommended engine, where they are cheap. They miss a fault on one call in 20 once in 170 times.
LEAST_CALLS = 100
# Calls are cheap if that many take no longer than this.
CHEAP_SECONDS = 15.0
# Draws of data on a recommended engine, however slow its calls.
LEAST_DRAWS = 8

# --- The regression set

# A coarser precision is free of a finer one's fault if its error is this many times smaller. Errors add up.
CLEAR = 2.0
# If it is not, and its error is this many times its noise, it is said to have the fault too.
STANDS_OUT = 2.0
# An engine is free of a fault that comes and goes after this many replays. They miss one on 1% of calls once in 20,000.
REPLAYS = 1000
# With more regions of harmful first shapes than this, leaving them out is no cure.
MOST_HARMFUL = 6
# With more regions than this, a fault in one kind of kernels is not one of a few first shapes.
HARMFUL_BY_KERNELS = 2
# A fault sets in by degrees along an axis if this many sizes fail past the last right one,
EDGE_SIZES = 5
# and that size is under this many times the first wrong one.
EDGE_WIDTH = 4
# Profiles then end this many times short of the first wrong size, as rarer data fails sooner than any that was tried.
EDGE_MARGIN = 2

# --- Speed

# Two latencies differ only if they are further apart than this share, and than the spread of their runs.
TIMING_NOISE = 0.05
