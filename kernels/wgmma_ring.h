// A block's shared memory and the roles of its warps. Loader warps fill a ring of stages, and each
// of the WARPGROUPS others multiplies its share of a stage:
//
//     weight loader --> | panel 0: chunks, scales | --> warpgroup 0 --+
//                       | panel 1: chunks, scales | --> warpgroup 1 --+--> y
//     token loaders --> | TOKENS rows of 64 k     | --> both
//
// Each product gives Tokens, unit_token and multiply_tile.
#pragma once
#if FP8_TOKENS
#include "wgmma_fp8.h"
#else
#include "wgmma_dequant.h"
#endif

constexpr int MATH_WARPS = 4 * WARPGROUPS, MAX_SPLITS = 8;

// Large tiles need the registers that a whole loader warpgroup can hand over.
constexpr bool LARGE = THREADS % WARPGROUP == 0;
constexpr int LOADER_REGISTERS = WARPGROUPS == 2 ? 40 : 32;
constexpr int MATH_REGISTERS = (512 - LOADER_REGISTERS) / WARPGROUPS / 8 * 8;

// A panel's results for each token, under the swizzle of a row's size. GATED halves them.
constexpr int PANEL_RESULTS = PANEL_ROWS >> GATED;
using Results = u32[TOKENS][PANEL_RESULTS / 2];

constexpr int STAGING_BYTES = STAGED ? PANELS * sizeof(Results) : 0;
constexpr int STAGES =
    (SHARED_BYTES - STAGING_BYTES - 16) / (sizeof(Tokens) + sizeof(Weights) + 2 * sizeof(Barrier));
static_assert(STAGES >= 2, "the ring needs two stages");

// A unit is what a warp holds of 8 tokens: 16 features, four sums a lane.
constexpr int WARP_UNITS = OWN_PANELS * COLUMNS / 8, UNITS = MATH_WARPS * WARP_UNITS;

struct Memory {
  union {
    struct {
#if STAGED
      Results y[PANELS];
#endif
      Tokens x[STAGES];
      Weights weights[STAGES];
    };
    float4 parts[UNITS + MAX_SPLITS][LANES];  // once the ring has drained
  };
  Barrier filled[STAGES], emptied[STAGES], gathered;
};
static_assert(sizeof(Memory) <= SHARED_BYTES);

struct Cursor {
  u32 stage = 0, parity = 0;
  DEVICE void advance() {
    if (++stage == STAGES) stage = 0, parity ^= 1;
  }
};

// A stage is filled when the weight loader and `token_loaders` threads have arrived.
DEVICE Memory& prepare_ring(int token_loaders) {
  DYNAMIC_SHARED(shared);
  Memory& memory = *reinterpret_cast<Memory*>(shared);
  if (thread_index() < STAGES) {
    memory.filled[thread_index()].init(1 + token_loaders);
    memory.emptied[thread_index()].init(MATH_WARPS * RELEASES);
    if (thread_index() == 0) memory.gathered.init(1);
    Barrier::publish();
  }
  sync_block();
  if (SHARERS > 1) meet_cluster();
  return memory;
}

// Every loader's loop over a tile: `fill(stage, step)` runs once the math warps have freed the stage.
template <class Fill>
DEVICE void each_step(Memory& memory, const Work& work, Cursor& at, Fill fill) {
#pragma unroll 1
  for (u32 step = work.first_step; step < work.end_step; ++step, at.advance()) {
    memory.emptied[at.stage].wait(at.parity ^ 1);
    fill(at.stage, step);
  }
}

template <bool PASSES_ONCE, class Schedule>
DEVICE void load_weights(Memory& memory, Schedule work) {
  const Problem& p = work.p;
  for (Cursor at; work.next_tile();) {
    each_step(memory, work, at, [&](u32 stage, u32 step) {
      if (Schedule::WHOLE_WARP && !elected()) return;
      memory.weights[stage].fetch<1>(p.weights, work.panel * PANEL_ROWS, p.n, p.chunks, step, 0,
                                     PASSES_ONCE, memory.filled[stage]);
    });
  }
}
