#pragma once

#include <bit>
#include <cstdint>

// Conversions of the 16-bit floats. They round to nearest even, and are written so that compilers
// can vectorise loops over them.

namespace shoal {

inline float from_bfloat16(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16U); }

inline uint16_t to_bfloat16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  const uint32_t rounded = bits + 0x7FFFU + ((bits >> 16U) & 1U);
  const bool is_nan = (bits & 0x7FFFFFFFU) > 0x7F800000U;
  return static_cast<uint16_t>((is_nan ? bits | 0x00400000U : rounded) >> 16U);
}

// float32's exponent bias less float16's, in the position of float32's exponent.
constexpr uint32_t kHalfRebias = (127U - 15U) << 23U;

inline float from_float16(uint16_t half) {
  const uint32_t sign = (half & 0x8000U) << 16U;
  const uint32_t magnitude = half & 0x7FFFU;
  uint32_t bits = (magnitude << 13U) + kHalfRebias;
  if (magnitude >= 0x7C00U) {  // Infinity or NaN.
    bits += kHalfRebias;
  } else if (magnitude < 0x0400U) {  // Subnormal.
    bits = std::bit_cast<uint32_t>(static_cast<float>(magnitude) * 0x1p-24F);
  }
  return std::bit_cast<float>(sign | bits);
}

inline uint16_t to_float16(float value) {
  const uint32_t sign = (std::bit_cast<uint32_t>(value) >> 16U) & 0x8000U;
  const uint32_t magnitude = std::bit_cast<uint32_t>(value) & 0x7FFFFFFFU;
  uint32_t half = (magnitude - kHalfRebias + 0x0FFFU + ((magnitude >> 13U) & 1U)) >> 13U;
  if (magnitude > 0x7F800000U) {
    half = 0x7E00U | ((magnitude >> 13U) & 0x03FFU);
  } else if (magnitude >= std::bit_cast<uint32_t>(0x1p16F)) {
    half = 0x7C00U;
  } else if (magnitude < std::bit_cast<uint32_t>(0x1p-14F)) {
    // Floats next to 0.5 are 2^-24 apart, as subnormal halves are, so the addition rounds for us.
    half = std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) + 0.5F) -
           std::bit_cast<uint32_t>(0.5F);
  }
  return static_cast<uint16_t>(sign | half);
}

}  // namespace shoal
