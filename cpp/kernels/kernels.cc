#include "kernels/kernels.h"

#include <algorithm>
#include <bit>
#include <stdexcept>
#include <type_traits>

#include "kernels/formats.h"
#include "kernels/instruction_sets.h"
#include "kernels/tiles.h"

namespace shoal {
namespace {

using instruction_sets::Portable;

bool adds(const Reduction& reduction) {
  return reduction.op == ReduceOp::kSum || reduction.op == ReduceOp::kAverage;
}

bool scales(const Reduction& reduction) {
  return reduction.prescale != 1 || reduction.postscale != reduction.divisor;
}

// Sums and products may use another format that gives the same bits, and so share its loops.
template <typename Set, typename Format, typename Arithmetic = Format>
void reduce_real(const Reduction& reduction) {
  if (adds(reduction)) {
    Set::template run<Arithmetic, tiles::Add>(reduction);
  } else if (reduction.op == ReduceOp::kProduct) {
    Set::template run<Arithmetic, tiles::Multiply>(reduction);
  } else if (reduction.op == ReduceOp::kMin) {
    Set::template run<Format, tiles::Min>(reduction);
  } else {
    Set::template run<Format, tiles::Max>(reduction);
  }
}

template <typename Set, typename Int>
void reduce_integer(const Reduction& reduction) {
  if (scales(reduction)) {
    reduce_real<Portable, formats::ScaledInteger<Int>>(reduction);
  } else {
    // GCC makes faster loops of the signed types.
    reduce_real<Set, formats::Integer<Int>, formats::Integer<std::make_signed_t<Int>>>(reduction);
  }
}

template <typename Set>
void reduce_bool(const Reduction& reduction) {
  if (scales(reduction)) {
    reduce_real<Portable, formats::ScaledBool>(reduction);
  } else if (adds(reduction) || reduction.op == ReduceOp::kMax) {
    Set::template run<formats::Integer<uint8_t>, tiles::Max>(reduction);
  } else {
    Set::template run<formats::Integer<uint8_t>, tiles::Min>(reduction);
  }
}

template <typename Set, typename Real>
void reduce_complex(const Reduction& reduction) {
  if (adds(reduction)) {
    Set::template run<formats::Float<Real>, tiles::Add>(reduction);
  } else if (reduction.op == ReduceOp::kProduct) {
    Portable::run<formats::Complex<Real>, tiles::Multiply>(reduction);
  } else {
    throw std::logic_error("complex numbers have no order");
  }
}

template <typename Set>
void reduce_with(const Reduction& reduction) {
  switch (reduction.dtype) {
    case DType::kBool:
      return reduce_bool<Set>(reduction);
    case DType::kInt8:
      return reduce_integer<Set, int8_t>(reduction);
    case DType::kInt16:
      return reduce_integer<Set, int16_t>(reduction);
    case DType::kInt32:
      return reduce_integer<Set, int32_t>(reduction);
    case DType::kInt64:
      return reduce_integer<Set, int64_t>(reduction);
    case DType::kUInt8:
      return reduce_integer<Set, uint8_t>(reduction);
    case DType::kUInt16:
      return reduce_integer<Set, uint16_t>(reduction);
    case DType::kUInt32:
      return reduce_integer<Set, uint32_t>(reduction);
    case DType::kUInt64:
      return reduce_integer<Set, uint64_t>(reduction);
    case DType::kFloat16:
      return reduce_real<Set, typename Set::Float16>(reduction);
    case DType::kBFloat16:
      return reduce_real<Set, formats::BFloat16>(reduction);
    case DType::kFloat32:
      return reduce_real<Set, formats::Float<float>>(reduction);
    case DType::kFloat64:
      return reduce_real<Set, formats::Float<double>>(reduction);
    case DType::kComplex64:
      return reduce_complex<Set, float>(reduction);
    case DType::kComplex128:
      return reduce_complex<Set, double>(reduction);
  }
}

template <typename Set, typename Format>
void mix_real(const Reduction& reduction) {
  const size_t count = reduction.weights.size();
  const auto is_share = [&](double weight) { return weight == 1 / static_cast<double>(count); };
  // Multiplying by a power of two is exact, and faster than dividing.
  if (!std::has_single_bit(count) && std::ranges::all_of(reduction.weights, is_share)) {
    Set::template run<Format, tiles::Mean>(reduction);
  } else {
    Set::template run<Format, tiles::Weigh>(reduction);
  }
}

template <typename Set>
void mix_with(const Reduction& reduction) {
  switch (reduction.dtype) {
    case DType::kInt32:
      mix_real<Portable, formats::WeighedInteger<int32_t>>(reduction);
      return;
    case DType::kInt64:
      mix_real<Portable, formats::WeighedInteger<int64_t>>(reduction);
      return;
    case DType::kFloat16:
      mix_real<Set, typename Set::Float16>(reduction);
      return;
    case DType::kBFloat16:
      mix_real<Set, formats::BFloat16>(reduction);
      return;
    case DType::kFloat32:
    case DType::kComplex64:
      mix_real<Set, formats::Float<float>>(reduction);
      return;
    case DType::kFloat64:
    case DType::kComplex128:
      mix_real<Set, formats::Float<double>>(reduction);
      return;
    default:
      throw std::logic_error("this dtype has no weighted sum");
  }
}

template <typename Set>
Kernels kernels_of(std::string_view name) {
  return {
      .name = name, .reduce = reduce_with<Set>, .mix = mix_with<Set>, .exchange = Set::exchange};
}

std::vector<Kernels> detect() {
  std::vector<Kernels> found;
#ifdef __x86_64__
  if (instruction_sets::Avx512::supported()) {
    found.push_back(kernels_of<instruction_sets::Avx512>("avx512"));
  }
  if (instruction_sets::Avx2::supported()) {
    found.push_back(kernels_of<instruction_sets::Avx2>("avx2"));
  }
#endif
  found.push_back(kernels_of<Portable>("portable"));
  return found;
}

}  // namespace

const std::vector<Kernels>& available_kernels() {
  static const std::vector<Kernels> found = detect();
  return found;
}

}  // namespace shoal
