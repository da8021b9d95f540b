// What the main loops need of a weight format. The element's header gives:
//   Word      a lane's share of a 16x16 fragment: eight codes
//   Codes     its four Words of a chunk, which it loads as PIECES pieces of 16 bytes
//   piece_at  where its first piece lies in the tile; a second one is 32 further on
//   Centered  turns a Word into the four operand registers, exactly, and without scales
#pragma once
#include "common.h"

#if FP8
#include "fp8.h"
#elif FP4 && defined(__AMDGCN__)
#include "fp4_rdna.h"
#elif FP4
#include "fp4_nvidia.h"
#else
#include "int4.h"
#endif

constexpr int TILE_PIECES = PIECES * LANES, CHUNK_PIECES = PANEL_TILES * TILE_PIECES;

// Scales are stored in cells: one for each pair of rows, or one for each tile.
#if SCALE_ROWS == 1
using ScaleCell = Pair<Scale>;
#else
using ScaleCell = float;
#endif
template <class S> DEVICE Pair<S> pair_in(Pair<S> cell) { return cell; }
DEVICE Pair<float> pair_in(float cell) { return {cell, cell}; }
constexpr u32 CELL_PAIRS = SCALE_ROWS == 1 ? 1 : TILE_ROWS / 2;
constexpr int PANEL_CELLS = PANEL_ROWS / 2 / CELL_PAIRS;

// Multiplies centered codes by their row's scale. The scale is used as stored, and only the product
// is rounded to Act. fp16 has the range only for MX weights with moderate scales.
template <class S> struct Scaler {
  u32 high[2], low[2];
  Pair<float> wide;

  DEVICE Scaler() {}

  DEVICE explicit Scaler(Pair<S> scales) : wide(widen(scales)) {
    u32 head, tail = 0;
    if constexpr (same<S, Act>) {
      head = scales.bits;
    } else if constexpr (same<S, e8m0>) {
      head = same<Act, bf16> ? as_bf16(scales).bits : round2<f16>(wide.first, wide.second);
    } else {
      // Two bf16 terms hold an fp16 scale exactly, and 16 bits of an fp32 one.
      head = round2<bf16>(wide.first, wide.second);
      const Pair<float> kept = widen(Pair<bf16>{head});
      tail = round2<bf16>(wide.first - kept.first, wide.second - kept.second);
    }
#pragma unroll
    for (int row = 0; row < 2; ++row) high[row] = splat(head, row), low[row] = splat(tail, row);
  }

  DEVICE Words operator()(Words codes) const {
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      u32& pair = codes.at[j];
      if constexpr (same<S, Act> || same<S, e8m0>) {
        pair = mul2<Act>(pair, high[j % 2]);
      } else if constexpr (same<Act, bf16>) {
        pair = fma2<Act>(pair, high[j % 2], mul2<Act>(pair, low[j % 2]));
      } else {  // fp16 lacks the range for the terms of a wider scale.
        const Pair<float> code = widen(Pair<Act>{pair});
        const float scale = j % 2 ? wide.second : wide.first;
        pair = round2<Act>(code.first * scale, code.second * scale);
      }
    }
    return codes;
  }
};
