#pragma once

#include <cstdint>

// The part of the DLPack 1.x binary interface that Shoal uses.
// https://dmlc.github.io/dlpack/latest/c_api.html

namespace shoal::dlpack {

constexpr uint32_t kMajorVersion = 1;
constexpr int32_t kCpu = 1;
constexpr int32_t kPinnedCpu = 3;

enum class Code : uint8_t {
  kInt = 0,
  kUInt = 1,
  kFloat = 2,
  kBFloat = 4,
  kComplex = 5,
  kBool = 6,
};

// A capsule named "dltensor" points to a structure that begins with this one.
struct Tensor {
  void* data;
  int32_t device_type;
  int32_t device_id;
  int32_t ndim;
  Code code;
  uint8_t bits;
  uint16_t lanes;
  int64_t* shape;
  int64_t* strides;  // In elements. Null means row-major.
  uint64_t byte_offset;
};

// A tensor with its owner.
struct ManagedTensor {
  uint32_t major_version;
  uint32_t minor_version;
  void* context;
  void (*free)(ManagedTensor* self);
  uint64_t flags;
  Tensor tensor;
};

// A tensor type's `__dlpack_c_exchange_api__` is a capsule that points to this table.
struct ExchangeApi {
  uint32_t major_version;
  uint32_t minor_version;
  const ExchangeApi* older;
  void* allocate;
  void* export_owned;
  // Makes a tensor of that type, which takes the memory over. It may set a Python exception.
  int (*import_owned)(ManagedTensor* managed, void** tensor);
  // Describes the tensor without allocating. Optional. On failure it sets a Python exception.
  int (*borrow)(void* tensor, Tensor* description);
  void* current_stream;
};

}  // namespace shoal::dlpack
