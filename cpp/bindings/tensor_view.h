#pragma once

#include <pybind11/pybind11.h>

#include <cstddef>
#include <cstdint>
#include <span>

#include "kernels/types.h"

namespace shoal {

// A contiguous host tensor, as DLPack or the buffer protocol describes it.
struct TensorView {
  std::byte* data = nullptr;
  size_t bytes = 0;
  DType dtype = DType::kUInt8;
  // Valid only until Python code runs again.
  std::span<const int64_t> shape;
  // Keeps `data` alive.
  pybind11::object owner;
};

// Throws std::invalid_argument for memory that the core cannot use as it lies. Plugins copy such
// tensors first.
TensorView view_tensor(pybind11::handle tensor, bool writable);

// A quick test that most tensors pass. If true, `view_tensor` takes it, and it is not complex.
bool is_plain_and_real(pybind11::handle tensor);

}  // namespace shoal
