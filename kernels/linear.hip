// y = x * W^T + bias. With ONE_TOKEN_TILE, M is at most TOKENS, and a block starts without
// dividing.
#include "product.h"

#ifdef FUNCTION
static_assert(ONE_TOKEN_TILE);
using Output = GatedOutput;
#else
using Output = PlainOutput;
#endif

KERNEL(THREADS, BLOCKS)
linear(const Act* x, i64 x_stride, const Words* words, const ScaleCell* scales, const u16* zeros,
       const Act* bias, Act* y, int m, int n, int k) {
  const Tokens tokens{x, x_stride, m, k};
  const Weight weight{words, scales, zeros, n, k};
  if (ONE_TOKEN_TILE) {
    multiply_tile(tokens, weight, block_index() * FEATURES, 0, Output{bias, y, n});
  } else {
    multiply_block(block_index(), tokens, weight, bias, y);
  }
}
