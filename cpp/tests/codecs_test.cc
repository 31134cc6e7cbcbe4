#include "kernels/codecs.h"

#include <doctest/doctest.h>

#include <algorithm>
#include <cmath>
#include <random>
#include <vector>

namespace shoal {
namespace {

struct RoundTrip {
  std::vector<std::byte> encoded;
  std::vector<float> decoded;
  std::vector<float> residual;

  RoundTrip(const Codecs& codecs, int bits, const std::vector<float>& values)
      : encoded(encoded_bytes(bits, values.size())),
        decoded(values.size()),
        residual(values.size()) {
    codecs.encode(
        {.bits = bits, .values = values, .residual = residual.data(), .output = encoded.data()});
    codecs.decode({.bits = bits, .encoded = encoded.data(), .output = decoded});
  }
};

TEST_CASE("every instruction set encodes alike, to within half a step") {
  std::mt19937 generator(1);  // NOLINT(cert-msc32-c,cert-msc51-cpp,bugprone-random-generator-seed)
  std::uniform_real_distribution<float> uniform(-1, 1);
  for (const size_t count : {1, 127, 128, 1000}) {
    std::vector<float> values(count);
    std::ranges::generate(values, [&] { return uniform(generator); });
    for (const int bits : {4, 8}) {
      const RoundTrip portable(available_codecs().back(), bits, values);
      for (size_t i = 0; i < count; ++i) {
        CHECK(std::abs(portable.residual[i]) <= (bits == 4 ? 0.5001F / 7 : 0.5001F / 127));
        CHECK(portable.residual[i] == values[i] - portable.decoded[i]);
      }
      for (const Codecs& codecs : available_codecs()) {
        const RoundTrip own(codecs, bits, values);
        CHECK(own.encoded == portable.encoded);
        CHECK(own.decoded == portable.decoded);
        CHECK(own.residual == portable.residual);
      }
    }
  }
}

}  // namespace
}  // namespace shoal
