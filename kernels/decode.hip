// y = x * W^T + bias for at most TOKENS tokens, where reading W is the whole cost.
//
// A block computes TILES tiles of 16 output features over all of K. Its warps take steps of CHUNKS
// chunks in turn, and keep DEPTH steps of weights in flight, straight into registers:
//
//              step 0   step 1   step 2   step 3   step 4
//     tile 0  | warp 0 | warp 1 | warp 2 | warp 0 | warp 1 | ...    a chunk of a tile is
//     tile 1  | warp 0 | warp 1 | warp 2 | warp 0 | warp 1 | ...    32 lanes x 16 bytes
//
// Scales multiply each group's fp32 sum, so no weight is ever rounded. The warps' sums are added in
// a fixed order.
#include "int4.h"

constexpr int STEP_K = CHUNKS * CHUNK_K, STEP_GROUPS = groups_in_step<STEP_K>();
constexpr int STEP_WORDS = STEP_K / 16, GROUP_WORDS = STEP_WORDS / STEP_GROUPS;
constexpr int TOKEN_TILES = ceil_div(TOKENS, 8), ROWS = TILES * TILE_ROWS;
static_assert(PANEL_TILES % TILES == 0, "a block stays inside one panel");

// What one lane holds of one step. The four lanes of a quad need the same scales, one pair for each
// group and tile, so they take turns to hold them.
constexpr int STEP_PAIRS = STEP_GROUPS * TILES, HELD_PAIRS = ceil_div(STEP_PAIRS, 4);

struct Step {
  Words words[CHUNKS][TILES];
  Pair<Scale> scales[HELD_PAIRS];
  u32 zeros[HELD_PAIRS];
};

// Pieces of 8 values. Each token's are permuted differently, so that a column spans all banks.
// Padding the rows instead would misalign the copies, which costs a quarter of the speed at 8 tokens.
struct StagedTokens {
  Words pieces[TOKENS][STEP_K / 8];
  DEVICE Words* at(u32 token, u32 piece) { return &pieces[token][piece ^ token % 8]; }
};

union alignas(128) WarpMemory {
  StagedTokens x[DEPTH];
  float sums[TOKENS][ROWS + 4];
};

using Sums = float[TILES][TOKEN_TILES][4];

DEVICE void stage_tokens(StagedTokens& to, const Act* x, i64 stride, int m, int k, int step) {
  constexpr int PIECES = STEP_K / 8;
#pragma unroll
  for (int first = 0; first < TOKENS * PIECES; first += LANES) {
    const u32 piece = first + thread_index() % LANES, token = piece / PIECES;
    const int column = step * STEP_K + piece % PIECES * 8;
    if (token < TOKENS) {
      copy_async(to.at(token, piece % PIECES), x + token * stride + column, token < m && column < k);
    }
  }
}

DEVICE void accumulate(Sums& sums, const Step& step, StagedTokens& staged) {
  const u32 lane = thread_index() % LANES;
  Words x[TOKEN_TILES];
#pragma unroll
  for (int g = 0; g < STEP_GROUPS; ++g) {
    Sums unscaled = {};
    Centered center[TILES];
#pragma unroll
    for (int t = 0, pair = g * TILES; ZEROS && t < TILES; ++t, ++pair) {
      center[t] = Centered(from_quad(step.zeros[pair / 4], pair % 4));
    }
#pragma unroll
    for (int word = g * GROUP_WORDS; word < (g + 1) * GROUP_WORDS; ++word) {
#pragma unroll
      for (int i = 0; i < TOKEN_TILES && word % 2 == 0; ++i) {
        x[i] = load_matrices(staged.at((8 * i + lane % 8) % TOKENS, 2 * word + lane / 8));
      }
#pragma unroll
      for (int t = 0; t < TILES; ++t) {
        const Words weights = center[t](step.words[word / 4][t].at[word % 4]);
#pragma unroll
        for (int i = 0; i < TOKEN_TILES; ++i) {
          multiply_add<Act>(unscaled[t][i], weights, x[i].at[word % 2 * 2], x[i].at[word % 2 * 2 + 1]);
        }
      }
    }
#pragma unroll
    for (int t = 0, pair = g * TILES; t < TILES; ++t, ++pair) {
      const Pair<float> scale = widen(from_quad(step.scales[pair / 4], pair % 4));
#pragma unroll
      for (int i = 0; i < TOKEN_TILES * 4; ++i) {
        sums[t][i / 4][i % 4] += unscaled[t][i / 4][i % 4] * (i % 4 < 2 ? scale.first : scale.second);
      }
    }
  }
}

KERNEL(WARPS * LANES, BLOCKS)
decode(const Act* x, i64 x_stride, const Words* words, const Pair<Scale>* scales, const u16* zeros,
       const Act* bias, Act* y, int m, int n, int k) {
  DYNAMIC_SHARED(shared);
  static_assert(WARPS * sizeof(WarpMemory) <= SHARED_BYTES);
  WarpMemory* memory = reinterpret_cast<WarpMemory*>(shared);
  const u32 lane = thread_index() % LANES, first_tile = block_index() * TILES;
  const int warp = warp_index(), chunks = ceil_div(k, CHUNK_K), steps = u32(chunks) / CHUNKS;
  const i64 panel = first_tile / PANEL_TILES;
  words += (panel * chunks * PANEL_TILES + first_tile % PANEL_TILES) * LANES;
  const i64 first_pair = (panel * group_count(chunks) * PANEL_TILES + first_tile % PANEL_TILES) * 8;
  scales += first_pair, zeros += first_pair;
  const u32 quad = lane % 4, own_pair = (quad / TILES * PANEL_TILES + quad % TILES) * 8 + lane / 4;

  auto fetch = [&](Step& to, u32 step) {
    const Words* from = words + step * (CHUNKS * PANEL_TILES * LANES) + lane;
    const u32 pair = step * STEP_K / GROUP * (PANEL_ROWS / 2) + own_pair;
#pragma unroll
    for (int i = 0; i < CHUNKS * TILES; ++i) {
      to.words[i / TILES][i % TILES] = load_once(from + (i / TILES * PANEL_TILES + i % TILES) * LANES);
    }
#pragma unroll
    for (int i = 0; i < HELD_PAIRS; ++i) {
      if (4 * i + quad >= STEP_PAIRS) break;
      const int offset = 4 * i / TILES * (PANEL_ROWS / 2);
      to.scales[i] = load_once(scales + pair + offset);
      if (ZEROS) to.zeros[i] = load_once(zeros + pair + offset);
    }
  };

  Step ring[DEPTH];
#pragma unroll
  for (int slot = 0; slot < DEPTH; ++slot) {
    if (warp + slot * WARPS < steps) fetch(ring[slot], warp + slot * WARPS);
  }
  wait_for_inputs();
  let_next_kernel_start();

  WarpMemory& mine = memory[warp];
#pragma unroll
  for (int slot = 0; slot < DEPTH; ++slot) {
    stage_tokens(mine.x[slot], x, x_stride, m, k, warp + slot * WARPS);
    close_copy_batch();
  }

  Sums sums = {};
#pragma unroll 1
  for (int first = warp; first < steps; first += DEPTH * WARPS) {
#pragma unroll
    for (int slot = 0; slot < DEPTH; ++slot) {
      const int step = first + slot * WARPS, next = step + DEPTH * WARPS;
      if (step >= steps) break;
      wait_for_copy_batches<DEPTH - 1>();
      sync_warp();
      accumulate(sums, ring[slot], mine.x[slot]);
      sync_warp();
      if (next < steps) {
        stage_tokens(mine.x[slot], x, x_stride, m, k, next);
        fetch(ring[slot], next);
      }
      close_copy_batch();
    }
  }
  wait_for_copy_batches<0>();
  sync_warp();

#pragma unroll
  for (int t = 0; t < TILES; ++t) {
#pragma unroll
    for (int i = 0; i < TOKEN_TILES * 4; ++i) {
      const u32 token = i / 4 * 8 + lane % 4 * 2 + i % 2, row = t * TILE_ROWS + lane / 4 * 2 + i % 4 / 2;
      if (token < TOKENS) mine.sums[token][row] = sums[t][i / 4][i % 4];
    }
  }
  sync_block();
#pragma unroll 1
  for (u32 i = thread_index(); i < m * ROWS; i += WARPS * LANES) {
    const u32 token = i / ROWS, row = i % ROWS, feature = first_tile * TILE_ROWS + row;
    if (feature >= n) continue;
    float sum = bias ? widen(bias[feature]) : 0;
#pragma unroll
    for (int w = 0; w < WARPS; ++w) sum += memory[w].sums[token][row];
    y[i64(token) * n + feature] = {u16(round2<Act>(sum, 0))};
  }
}
