#pragma once

#include <cstddef>
#include <span>
#include <string_view>
#include <vector>

// Quantises float32 to 8 or 4 bits. A block of values becomes one float32 scale, and for each value
// the nearest whole multiple of that, in a range that is symmetric about zero. Every processor
// gives the same bits. A block with an infinity or a NaN decodes to NaNs.

namespace shoal {

// Fewer would follow the values' size more closely, and spend more on scales.
constexpr size_t kCodecBlockValues = 128;

constexpr size_t encoded_bytes(int bits, size_t values) {
  const size_t blocks = (values + kCodecBlockValues - 1) / kCodecBlockValues;
  return blocks * (sizeof(float) + (kCodecBlockValues * static_cast<size_t>(bits) / 8));
}

struct Encoding {
  int bits = 8;
  std::span<const float> values;
  // If not null, it is added to the values, and then gets what rounding has left out of them.
  float* residual = nullptr;
  std::byte* output = nullptr;
};

// output = weight * the decoded values, plus what it held if `adds`.
struct Decoding {
  int bits = 8;
  const std::byte* encoded = nullptr;
  float weight = 1;
  bool adds = false;
  std::span<float> output;
};

struct Codecs {
  std::string_view name;
  void (*encode)(const Encoding&);
  void (*decode)(const Decoding&);
};

// What this processor can run, fastest first.
const std::vector<Codecs>& available_codecs();

}  // namespace shoal
