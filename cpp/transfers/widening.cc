#include "transfers/widening.h"

#include <bit>
#include <cstring>

namespace shoal {
namespace {

static_assert(std::endian::native == std::endian::little);

bool is_signed(DType dtype) { return dtype >= DType::kInt8 && dtype <= DType::kInt64; }

}  // namespace

bool Widening::is_needed(const Signature& signature) {
  const bool scales =
      signature.op == ReduceOp::kAverage || signature.prescale != 1 || signature.postscale != 1;
  return scales && signature.dtype < DType::kFloat16 && info(signature.dtype).size < 8;
}

Widening::Widening(Request& request)
    : dtype_(request.signature.dtype),
      output_(request.output),
      values_(request.bytes / info(dtype_).size) {
  const size_t size = info(dtype_).size;
  const uint64_t sign = is_signed(dtype_) ? uint64_t{1} << ((8 * size) - 1) : 0;
  for (size_t i = 0; i < values_.size(); ++i) {
    std::memcpy(&values_[i], request.input + (i * size), size);
    values_[i] = static_cast<int64_t>((static_cast<uint64_t>(values_[i]) ^ sign) - sign);
  }
  if (request.signature.alias.view().empty()) {
    request.signature.alias.assign(info(dtype_).name);
  }
  request.signature.dtype = is_signed(dtype_) ? DType::kInt64 : DType::kUInt64;
  request.input = request.output = reinterpret_cast<std::byte*>(values_.data());
  request.bytes = values_.size() * sizeof(int64_t);
}

void Widening::write_back() const {
  const size_t size = info(dtype_).size;
  for (size_t i = 0; i < values_.size(); ++i) {
    const int64_t value = dtype_ == DType::kBool && values_[i] != 0 ? 1 : values_[i];
    std::memcpy(output_ + (i * size), &value, size);
  }
}

}  // namespace shoal
