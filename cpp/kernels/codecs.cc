#include "kernels/codecs.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>

#include "kernels/instruction_sets.h"

namespace shoal {
namespace {

// Loops of a fixed length over local arrays are what compilers turn into vector instructions.
template <int Bits>
struct BlockCodec {
  static constexpr size_t kValues = kCodecBlockValues;
  static constexpr size_t kBytes = encoded_bytes(Bits, kValues);
  static constexpr size_t kHalf = kValues / 2;
  static constexpr int32_t kLargestCode = Bits == 8 ? 127 : 7;
  // Codes are stored with this added, so that they are never negative.
  static constexpr int32_t kBias = kLargestCode + 1;
  // Adding this rounds to a whole number, and leaves that in the lowest bits.
  static constexpr float kRounder = 0x1.8p23F + kBias;
  // Below this, the inverse of a scale could overflow.
  static constexpr float kSmallest = 0x1p-120F;

  using Values = std::array<float, kValues>;
  using Codes = std::array<uint8_t, kBytes - sizeof(float)>;

  // As integers, magnitudes keep their order, and NaN is the largest.
  static float largest_magnitude(const Values& values) {
    int32_t largest = 0;
    for (const float value : values) {
      largest = std::max(largest, std::bit_cast<int32_t>(std::abs(value)));
    }
    return std::bit_cast<float>(largest);
  }

  // Leaves the remainders in `values`.
  static void encode_block(Values& values, std::byte* output) {
    const float largest = largest_magnitude(values);
    float scale = largest / kLargestCode;
    float inverse = 0;
    if (!(largest <= std::numeric_limits<float>::max())) {
      values.fill(0);  // Or the residual would spoil every later step.
      scale = std::numeric_limits<float>::quiet_NaN();
    } else if (largest >= kSmallest) {
      inverse = kLargestCode / largest;
    }
    const float step = inverse == 0 ? 0 : scale;
    std::array<uint32_t, kValues> wide;
    for (size_t i = 0; i < kValues; ++i) {
      const float rounded = (values[i] * inverse) + kRounder;
      wide[i] = std::bit_cast<uint32_t>(rounded);
      values[i] -= (rounded - kRounder) * step;
    }
    Codes codes;
    for (size_t i = 0; i < codes.size(); ++i) {
      codes[i] =
          static_cast<uint8_t>(Bits == 8 ? wide[i] : wide[i] | (wide[(i % kHalf) + kHalf] << 4U));
    }
    std::memcpy(output, &scale, sizeof scale);
    std::memcpy(output + sizeof scale, codes.data(), codes.size());
  }

  static void encode_part(const Encoding& job, size_t start, size_t count) {
    Values values;
    std::fill(values.begin() + count, values.end(), 0.0F);
    std::copy_n(&job.values[start], count, values.begin());
    for (size_t i = 0; job.residual != nullptr && i < count; ++i) {
      values[i] += job.residual[start + i];
    }
    encode_block(values, job.output + (start / kValues * kBytes));
    if (job.residual != nullptr) {
      std::copy_n(values.begin(), count, job.residual + start);
    }
  }

  static void decode_part(const Decoding& job, size_t start, size_t count) {
    const std::byte* block = job.encoded + (start / kValues * kBytes);
    float scale = 0;
    Codes codes;
    std::memcpy(&scale, block, sizeof scale);
    std::memcpy(codes.data(), block + sizeof scale, codes.size());
    scale *= job.weight;
    Values values;
    for (size_t i = 0; i < codes.size(); ++i) {
      const int32_t code = codes[i];
      values[i] = static_cast<float>((Bits == 8 ? code : code % 16) - kBias) * scale;
      if constexpr (Bits == 4) {
        const int32_t high = code / 16;
        values[i + kHalf] = static_cast<float>(high - kBias) * scale;
      }
    }
    float* output = &job.output[start];
    if (job.adds) {
      for (size_t i = 0; i < count; ++i) {
        output[i] += values[i];
      }
    } else {
      std::copy_n(values.begin(), count, output);
    }
  }

  template <typename Job>
  static void run(const Job& job, size_t count, auto part) {
    size_t start = 0;
    for (; start + kValues <= count; start += kValues) {
      part(job, start, kValues);
    }
    if (start < count) {
      part(job, start, count - start);
    }
  }

  static void run(const Encoding& job) {
    run(job, job.values.size(), [](auto&&... parts) { encode_part(parts...); });
  }

  static void run(const Decoding& job) {
    run(job, job.output.size(), [](auto&&... parts) { decode_part(parts...); });
  }
};

template <typename Job>
[[gnu::flatten]] void run_codec(const Job& job) {
  job.bits == 8 ? BlockCodec<8>::run(job) : BlockCodec<4>::run(job);
}

#ifdef __x86_64__

template <typename Job>
[[gnu::target("avx2"), gnu::flatten]] void run_codec_with_avx2(const Job& job) {
  run_codec(job);
}

template <typename Job>
[[gnu::target("avx512f,avx512bw,avx512dq,avx512vl"), gnu::flatten]] void run_codec_with_avx512(
    const Job& job) {
  run_codec(job);
}

#endif

}  // namespace

const std::vector<Codecs>& available_codecs() {
  static const std::vector<Codecs> available = [] {
    std::vector<Codecs> found;
#ifdef __x86_64__
    if (instruction_sets::Avx512::supported()) {
      found.push_back({"avx512", run_codec_with_avx512<Encoding>, run_codec_with_avx512<Decoding>});
    }
    if (instruction_sets::Avx2::supported()) {
      found.push_back({"avx2", run_codec_with_avx2<Encoding>, run_codec_with_avx2<Decoding>});
    }
#endif
    found.push_back({"portable", run_codec<Encoding>, run_codec<Decoding>});
    return found;
  }();
  return available;
}

}  // namespace shoal
