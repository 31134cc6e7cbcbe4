#pragma once

#include <pybind11/pybind11.h>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "base/block.h"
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

// A quick way that most tensors can take: those that are not complex or empty, and raise nothing.
std::optional<TensorView> view_if_plain_and_real(pybind11::handle tensor);

constexpr size_t kMostAdoptedAxes = 8;

// A tensor that owns the block, and but for its rows is like one that `view_if_plain_and_real` has
// taken. This is quicker than the framework's own allocation, but the storage cannot be resized.
pybind11::object adopt_rows(Block block, size_t rows, pybind11::handle like);

// The memory of some tensors, and of one as long that gets their combination.
struct Operands {
  Operands(std::span<const pybind11::handle> source_tensors, pybind11::handle output_tensor);

  TensorView output;
  std::vector<TensorView> views;
  std::vector<const std::byte*> sources;
};

}  // namespace shoal
