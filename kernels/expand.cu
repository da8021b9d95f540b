// Writes a 4-bit weight out as fp8, exactly, so that a long prompt can use the fp8 unit.
//
//     int4    code - zero point, as e4m3. The scales stay as they are.
//     e2m1    code * scale / row scale, as e5m2. Its range holds a group whose scale is up to
//             2^27 under the row's largest, and smaller ones read as zero.
//
// A block takes 16 rows, and its warps take the chunks in turn. Act is f16, which holds both.
#include "weights.h"

constexpr int THREADS = WARPS * LANES, AT_ONCE = 4, PAIRS = PANEL_ROWS / 2;

#if FP4
using Fp8 = e5m2;
constexpr int HEADROOM = 13;  // 6 * 2^13 is e5m2's last such value.
constexpr int CHUNK_GROUPS = CHUNK_K / GROUP;

// The scales of a lane's two rows.
struct Rescaler {
  const ScaleCell* cells;
  int largest[2] = {};

  DEVICE static int exponent(ScaleCell cell, int row) { return cell.bits >> 8 * row & 0xFF; }

  DEVICE void include(ScaleCell cell) {
    for (int row = 0; row < 2; ++row) largest[row] = max(largest[row], exponent(cell, row));
  }

  DEVICE Rescaler(const ScaleCell* cells, int chunks, u32 pair) : cells(cells) {
    DYNAMIC_SHARED(shared);
    ScaleCell(*found)[4 * WARPS] = reinterpret_cast<ScaleCell(*)[4 * WARPS]>(shared);
    const int way = 4 * warp_index() + thread_index() % 4;
#pragma unroll 8
    for (int group = way; group < chunks * CHUNK_GROUPS; group += 4 * WARPS)
      include(cells[group * PAIRS]);
    found[pair][way] = {u16(largest[0] | largest[1] << 8)};
    sync_block();
#pragma unroll
    for (ScaleCell cell : found[pair]) include(cell);
  }

  DEVICE Pair<float> row_scales() const {
    const Pair<float> scales = widen(ScaleCell{u16(largest[0] | largest[1] << 8)});
    return {scales.first / (1 << HEADROOM), scales.second / (1 << HEADROOM)};
  }

  DEVICE u32 factors(ScaleCell cell, int row) const {
    return max(exponent(cell, row) - largest[row] + HEADROOM + 15, 0) * 0x04000400;  // as two f16
  }
};
#else
using Fp8 = e4m3;
constexpr int CHUNK_GROUPS = 1;
#endif

KERNEL(THREADS, 4)
expand(const Words* words, const ScaleCell* scales, const u16* zeros, Words* out,
       Pair<float>* out_scales, int chunks, int tiles) {
  // The product starts with the first rows, so those come last and are still in L2.
  const u32 tile = tiles - 1 - block_index(), lane = thread_index() % LANES;
  const u64 panel = tile / PANEL_TILES;
  const u32 pair = tile % PANEL_TILES * 8 + lane / 4;
  const u64 first_cell = panel * group_count(chunks) * PAIRS + pair;
  const u64 first_piece = panel * chunks * CHUNK_PIECES + tile % PANEL_TILES * TILE_PIECES;
#if FP4
  const Rescaler rescaler(scales + first_cell, chunks, lane / 4);
#endif
  wait_for_inputs();  // Earlier kernels may still use this memory.
  let_next_kernel_start();
#if FP4
  if (thread_index() == lane / 4 * 4) out_scales[panel * PAIRS + pair] = rescaler.row_scales();
#endif

#pragma unroll 1
  for (int first = warp_index(); first < chunks; first += AT_ONCE * WARPS) {
    Words codes[AT_ONCE];
    u32 cells[AT_ONCE][CHUNK_GROUPS];
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i) {
      const u32 chunk = min(first + i * WARPS, chunks - 1), group = chunk * CHUNK_K / GROUP;
      codes[i] = load_once(words + first_piece + chunk * CHUNK_PIECES + lane);
#if FP4
      for (int g = 0; g < CHUNK_GROUPS; ++g)
        cells[i][g] = load_once(scales + first_cell + (group + g) * PAIRS).bits;
#else
      cells[i][0] = ZEROS ? load_once(zeros + first_cell + group * PAIRS) : SYMMETRIC_ZEROS;
#endif
    }
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i) {
      const int chunk = first + i * WARPS;
      if (chunk >= chunks) break;
      Words rows[2];
#pragma unroll
      for (int fragment = 0; fragment < 4; ++fragment) {
        const u32 cell = cells[i][fragment * CHUNK_GROUPS / 4];
        Words values = Centered(cell)(codes[i].at[fragment]);
#if FP4
        for (int j = 0; j < 4; ++j)
          values.at[j] = mul2<f16>(values.at[j], rescaler.factors({u16(cell)}, j % 2));
#endif
        for (int row = 0; row < 2; ++row)
          rows[row].at[fragment] = to_fp8<Fp8>(values.at[row], values.at[row + 2]);
      }
      // See the fp8 order in vllm_ckq/layouts/orders.py.
      Words* to = out + 2 * (first_piece + chunk * CHUNK_PIECES) + (lane ^ lane >> 3);
      to[0] = rows[0], to[LANES] = rows[1];
    }
  }
}
