// y = x * W^T + bias on Hopper's warpgroup matrix instruction, for any number of tokens.
//
// A block computes tiles of PANELS x 64 features by TOKENS tokens, as wgmma_ring.h shows. The copy
// engine fetches both operands.
//
// With splits == 1 a block stays resident and takes tile after tile. Otherwise the `splits` blocks
// of a cluster share one tile's K, and add their sums in rank order through shared memory.
// With SHARERS == 2, the two blocks of a cluster take neighbouring features of the same tokens, and
// fetch those once. That saves L2 traffic, and so power, which is the limit on long prompts.
#include "wgmma_store.h"

struct Schedule : Work {
  u32 index, stride, token_tiles, feature_tiles;
  static constexpr bool WHOLE_WARP = false;

  DEVICE explicit Schedule(const Problem& problem) {
    p = problem, rank = cluster_rank();
    const u32 steps = u32(p.chunks) / CHUNKS, cluster = SHARERS * p.splits;
    first_step = SHARERS > 1 ? 0 : steps * rank / p.splits;
    end_step = SHARERS > 1 ? steps : steps * (rank + 1) / p.splits;
    index = blockIdx.x / cluster, stride = gridDim.x / cluster;
    token_tiles = ceil_div(p.m, TOKENS);
    feature_tiles = ceil_div(p.n, SHARERS * PANELS * PANEL_ROWS);
  }

  DEVICE bool next_tile() {
    if (index >= token_tiles * feature_tiles) return false;
    const TilePlace tile = banded(index, p.band, token_tiles, feature_tiles);
    token = tile.token_tile * TOKENS;
    panel = (tile.feature_tile * SHARERS + rank % SHARERS) * PANELS;
    index += stride;
    return true;
  }

  DEVICE void store_rows(const TensorMap& y, int column, int row, const void* from) const {
    store_box<2>(y, column, token + row, 0, from, large_y(p));
  }
};

// Blocks that share their tokens each fetch a part, for all of them.
#if FP8_TOKENS
using TokenSource = Matrix<Pair<float>>;

DEVICE void fetch(Tokens& to, const TokenSource& x, const Work& work, u32 step, Barrier& filled) {
  to.fetch<SHARERS>(x, work.token, work.p.m, work.p.chunks, step, work.rank, false, filled);
}
#else
using TokenSource = TensorMap;

DEVICE void fetch(Tokens& to, const TokenSource& x, const Work& work, u32 step, Barrier& filled) {
  const int first = work.rank % SHARERS * (TOKENS / SHARERS);
  filled.arrive_expecting(sizeof(to));
#pragma unroll
  for (int c = 0; c < CHUNKS; ++c)
    load_box<SHARERS>(to.chunks[c][first], x, step * STEP_K + c * CHUNK_K, work.token + first,
                      filled);
}
#endif

DEVICE void load_tokens(Memory& memory, const TokenSource& x, Schedule work) {
#if !FP8_TOKENS
  prefetch_map(x);
#endif
  work.next_tile();
  wait_for_inputs();
  let_next_kernel_start();
  Cursor at;
  do {
    each_step(memory, work, at, [&](u32 stage, u32 step) {
      fetch(memory.x[stage], x, work, step, memory.filled[stage]);
    });
  } while (work.next_tile());
}

// Block u % splits owns unit u, and receives rank r's part of it in slot u - u % splits + r.
// Sending is the slow part, so the owner's own part goes there by a plain store, and the thread
// that stored it adds the others.
DEVICE void gather_tile(Sums<COLUMNS>& sums, Memory& memory, const Work& work, Place place) {
  const Problem& p = work.p;
  const u32 splits = p.splits, first = place.warp * WARP_UNITS;
  u32 owner = first % splits;
  const u32 first_owned = work.rank + (work.rank < owner ? splits : 0) - owner;
  meet_cluster();  // Every ring has drained, so `parts` is free.
#pragma unroll
  for (int i = 0; i < WARP_UNITS; ++i, owner = owner + 1 == splits ? 0 : owner + 1) {
    float4* slot = &memory.parts[first + i - owner + work.rank][place.lane];
    const float* part = &sums[i / (TOKENS / 8)][i % (TOKENS / 8) * 4];
    if (owner == work.rank) {
      *slot = {part[0], part[1], part[2], part[3]};
    } else {
      send(slot, part, memory.gathered, owner);
    }
  }
  memory.gathered.wait(0);
#pragma unroll 2
  for (u32 i = first_owned; i < WARP_UNITS; i += splits) {
    const u32 pair = (work.panel + place.panel(i / (TOKENS / 8))) * PAIRS + place.pair();
    const Pair<float> bias = bias_of(p, pair);
    float total[4] = {};
#pragma unroll
    for (int rank = 0; rank < MAX_SPLITS; ++rank) {
      if (rank >= splits) break;
      const float4 part = memory.parts[first + i - work.rank + rank][place.lane];
      total[0] += part.x, total[1] += part.y, total[2] += part.z, total[3] += part.w;
    }
    store_unit(p, total, work.token + unit_token(i % (TOKENS / 8), place), pair, bias);
  }
}

DEVICE void compute(Memory& memory, const TensorMap& y, Schedule work, Place place) {
  const Problem& p = work.p;
  if (p.splits > 1 && threadIdx.x == 0) {
    const u32 owned_units = (UNITS - work.rank + p.splits - 1) / p.splits;
    memory.gathered.arrive_expecting(owned_units * (p.splits - 1) * sizeof(memory.parts[0]));
  }
  for (Cursor at; work.next_tile();) {
    Sums<COLUMNS> sums = {};
    multiply_tile<COLUMNS>(sums, memory, work, at, place);
    wait_for_inputs();
    if constexpr (SHARERS == 1 && !TOKEN_ROWS) {
      if (p.splits > 1) return gather_tile(sums, memory, work, place);
    }
    // Or the addresses of all results are worked out early, in registers that these tiles lack.
    if (EXPANDED || (MX && FP8)) pin(place.lane);
    store_tile<COLUMNS>(sums, memory, y, work, place);
  }
  if (STAGED) wait_until_boxes_are_read();
  if (SHARERS > 1) meet_cluster();  // A peer may still arrive on this block's barriers.
}

KERNEL(THREADS, BLOCKS)
wgmma(
#if FP8_TOKENS
    const Words* x_words, const Pair<float>* x_scales,
#else
    const __grid_constant__ TensorMap x,
#endif
    const __grid_constant__ TensorMap y_map, const Words* words, const ScaleCell* scales,
    const u16* zeros, const Pair<Act>* bias, Pair<Act>* y, int m, int n, int chunks, int splits,
    int band) {
#if FP8_TOKENS
  const TokenSource x{x_words, x_scales};
#endif
  const Problem p{{words, scales, zeros}, bias, y, m, n, chunks, splits, band};
  const Place place{u32(warp_index()), threadIdx.x % LANES};
  Memory& memory = prepare_ring(1);

  if (place.warp >= MATH_WARPS) {
    if constexpr (LARGE) give_registers<LOADER_REGISTERS>();
    if (place.warp == MATH_WARPS && elected()) {
      if (EXPANDED) wait_for_inputs();  // The kernel before writes them: see expand.cu.
      // The hint gains 4% for fp8 at 16 and 64 tokens, but costs int4 more than that at 64.
      const bool once = FP8 && p.m <= (FP8_TOKENS ? p.band : 1) * TOKENS;
      once ? load_weights<true>(memory, Schedule(p)) : load_weights<false>(memory, Schedule(p));
    }
    if (place.warp == MATH_WARPS + 1 && elected()) load_tokens(memory, x, Schedule(p));
  } else {
    if constexpr (LARGE) take_registers<MATH_REGISTERS>();
    compute(memory, y_map, Schedule(p), place);
  }
}
