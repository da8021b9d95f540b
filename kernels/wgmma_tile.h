// A block's tile on Hopper's warpgroup matrix instruction: its sizes, and each thread's share.
//
// The instruction's rows are features and its columns tokens, and a warpgroup owns OWN_PANELS
// panels of 64 rows by COLUMNS. With TOKEN_ROWS, it owns 64 tokens by OWN_PANELS blocks of COLUMNS
// features. A tile with few tokens may use a narrower instruction, of WIDTH columns.
#pragma once
#include "hopper.h"
#include "weights.h"

constexpr int PANELS =
    TOKEN_ROWS ? OWN_PANELS * COLUMNS / PANEL_ROWS : WARPGROUPS * OWN_PANELS;  // of features
constexpr int STEP_K = CHUNKS * CHUNK_K, PAIRS = PANEL_ROWS / 2;

template <int WIDTH> using Sums = float[OWN_PANELS][WIDTH / 2];
using TokenRows = u32[TOKENS][32];  // 64 16-bit values a token, under the 128-byte swizzle

// A matrix in the order of vllm_ckq/layouts/.
template <class Cell> struct Matrix {
  const Words* words;
  const Cell* scales;
  const u16* zeros;
};

struct Problem {
  Matrix<ScaleCell> weights;
  const Pair<Act>* bias;
  Pair<Act>* y;
  int m, n, chunks, splits, band;
};

// A block's current tile, and the steps of K that it computes. A kernel's Schedule adds store_rows
// and next_tile, which one thread may call unless it needs the WHOLE_WARP.
struct Work {
  Problem p;
  u32 first_step, end_step, rank;
  int token, panel;
};

struct TilePlace {
  u32 token_tile, feature_tile;
};

// Tiles come in bands of `band` token tiles, which stay in L2 while the weights stream past.
DEVICE TilePlace banded(u32 index, u32 band, u32 token_tiles, u32 feature_tiles) {
  const u32 first = index / (band * feature_tiles) * band, inside = index - first * feature_tiles;
  const u32 width = min(band, token_tiles - first);
  return {first + inside % width, inside / width};
}

// Where a thread of the math warps stands.
struct Place {
  u32 warp, lane;
  DEVICE u32 warpgroup() const { return warp / 4; }
  DEVICE u32 panel(int own) const {
    return TOKEN_ROWS ? warpgroup() : warpgroup() * OWN_PANELS + own;
  }
  DEVICE u32 pair() const { return warp % 4 * 8 + lane / 4; }  // two rows of the panel
  DEVICE u32 quad() const { return lane % 4; }
};

// Every lane that has read a stage frees it. Only with TOKEN_ROWS do lanes read what the other block
// of a cluster fetched; otherwise the matrix unit does, and one lane speaks for it.
constexpr int RELEASES = LANES + (SHARERS - 1) * (TOKEN_ROWS ? LANES : 1);  // for each warp

DEVICE void release(Barrier& emptied, u32 lane, bool wanted = true) {
  if (wanted) emptied.arrive();
  if (SHARERS > 1) emptied.arrive_at(cluster_rank() ^ 1, wanted && (TOKEN_ROWS || lane == 0));
}
