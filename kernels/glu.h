// The function between an MLP's products: see vllm_ckq/glu.py. The host defines FUNCTION, ALPHA,
// BETA and LIMIT, which is 0 for none.
#pragma once
#include "common.h"

enum Function { SILU, GELU, GELU_TANH };

DEVICE float exponential(float x) { return power_of_two(x * 1.44269504f); }
DEVICE float sigmoid(float x) { return reciprocal(1 + exponential(-x)); }

// The normal distribution, from formula 7.1.26 of Abramowitz and Stegun. It is off by at most 1e-7.
DEVICE float normal_share(float x) {
  const float z = (x < 0 ? -x : x) * 0.70710678f, t = reciprocal(1 + 0.3275911f * z);
  const float series =
      0.254829592f +
      t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f)));
  const float tail = 0.5f * t * series * exponential(-z * z);
  return x < 0 ? tail : 1 - tail;
}

// Comparisons, unlike min and max, let a NaN through.
DEVICE float glu(float gate, float up) {
  if (LIMIT > 0) {
    gate = gate > LIMIT ? LIMIT : gate;
    up = up > LIMIT ? LIMIT : up < -LIMIT ? -LIMIT : up;
  }
  const float share = FUNCTION == SILU ? sigmoid(ALPHA * gate)
                      : FUNCTION == GELU
                          ? normal_share(gate)
                          : sigmoid(1.59576912f * (gate + 0.044715f * gate * gate * gate));
  return gate * share * (up + BETA);
}
