// The int4 dequant operation. A word holds one lane's share of a 16x16 fragment: nibbles j and
// j + 4 are the two neighbours along K in operand register j, which belongs to the lane's row j
// % 2.
#pragma once
#include "common.h"

constexpr u32 SYMMETRIC_ZEROS = 0x0808;

// A code placed in the low mantissa bits of a power of two reads as that power plus the code, so
// one logic instruction converts two codes. fp16 has room for the second row's nibble where it
// lies, under the power 64; that saves two of the three shifts.
template <class T> struct Biased {
  static constexpr bool HALF = same<T, f16>;

  DEVICE static constexpr int power(int row) { return !HALF ? 128 : row ? 64 : 1024; }
  DEVICE static constexpr u32 power_bits(int row) {
    return !HALF ? 0x43004300 : row ? 0x54005400 : 0x64006400;
  }
  DEVICE static constexpr int place(int row) { return HALF ? 4 * row : 0; }

  // Operand register j, as power + code.
  DEVICE static u32 pair(u32 word, int j) {
    return and_or(word >> (4 * j - place(j % 2)), 0xF000F << place(j % 2), power_bits(j % 2));
  }
};

// `zeros` holds the zero points of a lane's two rows in its low bytes.
DEVICE u32 zero_of(u32 zeros, int row) { return zeros >> 8 * row & 0xFF; }

// Turns codes into (code - zero point), exactly.
struct Centered {
  using Codes = Biased<Act>;
  u32 minus[2];

  DEVICE explicit Centered(u32 zeros = SYMMETRIC_ZEROS) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      minus[row] = zero_of(zeros, row) * (0x10001 << Codes::place(row)) +
                   (Codes::power_bits(row) | 0x80008000);
    }
  }

  DEVICE Words operator()(u32 word) const {
    Words out;
#pragma unroll
    for (int j = 0; j < 4; ++j) out.at[j] = add2<Act>(Codes::pair(word, j), minus[j % 2]);
    return out;
  }
};

// Multiplies centered codes by their row's scale. The scale is used as stored, and only the product
// is rounded to Act.
template <class S> struct Scaler {
  u32 high[2], low[2];
  Pair<float> wide;

  DEVICE Scaler() {}

  DEVICE explicit Scaler(Pair<S> scales) : wide(widen(scales)) {
    u32 head, tail = 0;
    if constexpr (same<S, Act>) {
      head = scales.bits;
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
      if constexpr (same<S, Act>) {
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
