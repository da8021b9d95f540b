// What a tile multiplies, and where its sums go. decode.h and wmma.h each give THREADS, FEATURES
// and
//
//     multiply_tile(x, weight, first_feature, token_tile, output)
//
// which hands every sum to `output.store(token, feature, sums)`, a few neighbouring features at
// once.
#pragma once
#include "weights.h"
#ifdef FUNCTION
#include "glu.h"
#endif

#ifndef GATHER
#define GATHER 0
#endif

// A tile's tokens. With GATHER, they are the rows of x that `slots` belong to, GATHER slots a row.
struct Tokens {
  const Act* values;
  i64 stride;
  int m, k;
  const int* slots;

  DEVICE u32 row(u32 token) const {
#if GATHER
    return u32(slots[min(token, u32(m - 1))]) / GATHER;
#else
    return token;
#endif
  }
};

struct Weight {
  const Words* words;
  const ScaleCell* scales;
  const u16* zeros;
  int n, k;

  DEVICE Weight from_panel(i64 panel) const {
    const int chunks = ceil_div(k, CHUNK_K);
    const i64 group = panel * group_count(chunks);
    return {words + panel * chunks * CHUNK_PIECES, scales + group * PANEL_CELLS,
            zeros + group * (PANEL_ROWS / 2), n, k};
  }
};

template <int COUNT> struct alignas(2 * COUNT) Run {
  Act at[COUNT];
};

// `bias` may be null.
template <int COUNT> DEVICE void add_bias(float (&sums)[COUNT], const Act* bias, u64 first) {
  if (!bias) return;
  const auto run = *reinterpret_cast<const Run<COUNT>*>(bias + first);
#pragma unroll
  for (int i = 0; i < COUNT; ++i) sums[i] += widen(run.at[i]);
}

template <int COUNT> DEVICE void store_rounded(Act* to, const float (&values)[COUNT]) {
  if constexpr (COUNT == 1) {
    *to = {u16(round2<Act>(values[0], 0))};
  } else {
    struct alignas(2 * COUNT) Pairs {
      u32 at[COUNT / 2];
    } pairs;
#pragma unroll
    for (int i = 0; i < COUNT / 2; ++i) pairs.at[i] = round2<Act>(values[2 * i], values[2 * i + 1]);
    *reinterpret_cast<Pairs*>(to) = pairs;
  }
}

// y = sums + bias.
struct PlainOutput {
  static constexpr int WIDTH = 1;  // the fewest features that `store` takes
  const Act* bias;
  Act* y;
  int n;

  template <int COUNT> DEVICE void store(u32 token, u32 feature, float (&sums)[COUNT]) const {
    add_bias(sums, bias, feature);
    store_rounded(y + i64(token) * n + feature, sums);
  }
};

#ifdef FUNCTION
// y = glu(sums + bias), where the n features are gates and ups in turn.
struct GatedOutput {
  static constexpr int WIDTH = 2;
  const Act* bias;
  Act* y;
  int n;

  template <int COUNT> DEVICE void store(i64 token, u32 feature, float (&sums)[COUNT]) const {
    float inner[COUNT / 2];
    add_bias(sums, bias, feature);
    for (int i = 0; i < COUNT / 2; ++i) inner[i] = glu(sums[2 * i], sums[2 * i + 1]);
    store_rounded(y + (token * n + feature) / 2, inner);
  }
};
#endif
