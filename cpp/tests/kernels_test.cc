#include "kernels/kernels.h"

#include <doctest/doctest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <random>
#include <vector>

#include "kernels/half.h"

namespace shoal {
namespace {

using Bytes = std::vector<std::byte>;

// Random bits, but never a NaN, whose payload may differ between instruction sets.
Bytes random_tensor(DType dtype, size_t count, std::mt19937& random) {
  Bytes bytes(1 + (count * info(dtype).size));
  const unsigned number_mask = dtype >= DType::kFloat16 ? 0xBF : 0xFF;
  const unsigned mask = dtype == DType::kBool ? 1 : number_mask;
  std::ranges::generate(bytes, [&] { return static_cast<std::byte>(random() & mask); });
  return bytes;
}

// The data starts one byte in, so that it is misaligned.
Bytes reduce_with(const Kernels& set, Reduction reduction, const std::vector<Bytes>& inputs) {
  std::vector<const std::byte*> sources;
  sources.reserve(inputs.size());
  for (const Bytes& input : inputs) {
    sources.push_back(input.data() + 1);
  }
  Bytes output(inputs.front().size());
  const std::array outputs{output.data() + 1};
  reduction.sources = sources;
  reduction.outputs = outputs;
  reduction.bytes = output.size() - 1;
  set.reduce(reduction);
  return output;
}

TEST_CASE("every instruction set gives the same bits") {
  constexpr std::array kOps{ReduceOp::kSum, ReduceOp::kProduct, ReduceOp::kMin, ReduceOp::kMax};
  for (unsigned seed = 0; seed < 2000; ++seed) {
    std::mt19937 random(seed);
    Reduction reduction;
    reduction.dtype = static_cast<DType>(seed % kDTypes.size());
    reduction.op = kOps.at(random() % (is_complex(reduction.dtype) ? 2 : 4));
    reduction.prescale = random() % 3 == 0 ? 0.3 : 1;
    reduction.divisor = random() % 3 == 0 ? 3 : 1;
    std::vector<Bytes> inputs(1 + (random() % 4));
    const size_t count = random() % 600;
    std::ranges::generate(inputs, [&] { return random_tensor(reduction.dtype, count, random); });
    const Bytes expected = reduce_with(available_kernels().back(), reduction, inputs);
    for (const Kernels& set : available_kernels()) {
      CAPTURE(seed);
      CHECK(reduce_with(set, reduction, inputs) == expected);
    }
  }
}

TEST_CASE("exchange moves both ways on every instruction set") {
  for (const Kernels& set : available_kernels()) {
    for (const size_t bytes : {1, 256, 1000}) {
      Bytes outgoing(bytes);
      Bytes buffer(bytes, std::byte{1});
      const Bytes incoming(bytes, std::byte{2});
      set.exchange({.outgoing = outgoing.data(),
                    .buffer = buffer.data(),
                    .incoming = incoming.data(),
                    .bytes = bytes});
      CHECK(outgoing == Bytes(bytes, std::byte{1}));
      CHECK(buffer == incoming);
    }
  }
}

// Each value converts back to itself, and the point halfway to the next rounds to the even one.
template <float (*Widen)(uint16_t), uint16_t (*Narrow)(float)>
void check_rounding(uint16_t infinity) {
  int wrong = 0;
  for (uint16_t bits = 0; bits + 1 < infinity; ++bits) {
    const float value = Widen(bits);
    const float halfway = value + ((Widen(bits + 1) - value) / 2);
    const bool right = Narrow(value) == bits && Narrow(-value) == (bits | 0x8000U) &&
                       Narrow(halfway) == bits + (bits % 2) &&
                       Narrow(std::nextafter(halfway, 0.0F)) == bits &&
                       Narrow(std::nextafter(halfway, INFINITY)) == bits + 1;
    wrong += right ? 0 : 1;
  }
  CHECK(wrong == 0);
  CHECK(Narrow(INFINITY) == infinity);
  CHECK(std::isinf(Widen(infinity)));
  CHECK(std::isnan(Widen(Narrow(NAN))));
}

TEST_CASE("16-bit floats round to nearest even") {
  check_rounding<from_float16, to_float16>(0x7C00);
  check_rounding<from_bfloat16, to_bfloat16>(0x7F80);
  CHECK(from_float16(0x3C00) == 1.0F);
  CHECK(from_float16(1) == 0x1p-24F);
  CHECK(to_float16(65519.0F) == 0x7BFF);
  CHECK(to_float16(65520.0F) == 0x7C00);
}

}  // namespace
}  // namespace shoal
