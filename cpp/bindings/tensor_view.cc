#include "bindings/tensor_view.h"

#include <algorithm>
#include <array>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>

#include "bindings/dlpack.h"

namespace py = pybind11;

namespace shoal {
namespace {

using dlpack::Code;

std::optional<DType> find_dtype(Code code, size_t bits) {
  struct Known {
    Code code;
    DType dtype;
  };
  constexpr std::array<Known, kDTypes.size()> kKnown{{
      {Code::kFloat, DType::kFloat32},
      {Code::kFloat, DType::kFloat64},
      {Code::kFloat, DType::kFloat16},
      {Code::kBFloat, DType::kBFloat16},
      {Code::kInt, DType::kInt64},
      {Code::kInt, DType::kInt32},
      {Code::kInt, DType::kInt16},
      {Code::kInt, DType::kInt8},
      {Code::kUInt, DType::kUInt8},
      {Code::kUInt, DType::kUInt16},
      {Code::kUInt, DType::kUInt32},
      {Code::kUInt, DType::kUInt64},
      {Code::kBool, DType::kBool},
      {Code::kComplex, DType::kComplex64},
      {Code::kComplex, DType::kComplex128},
  }};
  for (const Known& known : kKnown) {
    if (known.code == code && info(known.dtype).size * 8 == bits) {
      return known.dtype;
    }
  }
  return std::nullopt;
}

DType dtype_of(Code code, size_t bits) {
  if (const auto dtype = find_dtype(code, bits)) {
    return *dtype;
  }
  throw std::invalid_argument("the core has no such dtype");
}

size_t bits_of(const dlpack::Tensor& tensor) { return tensor.lanes == 1 ? tensor.bits : 0; }

bool is_on_host(const dlpack::Tensor& tensor) {
  return tensor.device_type == dlpack::kCpu || tensor.device_type == dlpack::kPinnedCpu;
}

// Nothing unless they lie one after another.
std::optional<size_t> count_elements(const dlpack::Tensor& tensor) {
  int64_t elements = 1;
  bool contiguous = tensor.data != nullptr;
  for (int32_t axis = tensor.ndim - 1; axis >= 0; --axis) {
    contiguous &=
        tensor.strides == nullptr || tensor.shape[axis] == 1 || tensor.strides[axis] == elements;
    elements *= tensor.shape[axis];
  }
  return elements == 0 || contiguous ? std::optional<size_t>(elements) : std::nullopt;
}

TensorView from_dlpack(const dlpack::Tensor& tensor, py::object owner) {
  if (!is_on_host(tensor)) {
    throw std::invalid_argument("the tensor is not in host memory");
  }
  const DType dtype = dtype_of(tensor.code, bits_of(tensor));
  const auto elements = count_elements(tensor);
  if (!elements) {
    throw std::invalid_argument("the tensor has no contiguous memory");
  }
  return {.data = static_cast<std::byte*>(tensor.data) + tensor.byte_offset,
          .bytes = *elements * info(dtype).size,
          .dtype = dtype,
          .shape = {tensor.shape, static_cast<size_t>(tensor.ndim)},
          .owner = std::move(owner)};
}

// The letters are those of Python's struct module.
Code code_of(std::string_view format) {
  format.remove_prefix(std::min(format.find_first_not_of("@=<"), format.size()));
  const auto is_one_of = [&](std::string_view letters) {
    return format.size() == 1 && letters.find(format[0]) != std::string_view::npos;
  };
  if (is_one_of("efd")) {
    return Code::kFloat;
  }
  if (is_one_of("bhilq")) {
    return Code::kInt;
  }
  if (is_one_of("BHILQ")) {
    return Code::kUInt;
  }
  if (format == "Zf" || format == "Zd") {
    return Code::kComplex;
  }
  if (format == "T{H:bfloat16:}") {  // NumPy has no such type, so a record stands in for it.
    return Code::kBFloat;
  }
  if (format == "?") {
    return Code::kBool;
  }
  throw std::invalid_argument("the core has no dtype for the format " + std::string(format));
}

TensorView from_buffer(py::handle tensor, bool writable) {
  auto owner = py::reinterpret_steal<py::object>(PyMemoryView_FromObject(tensor.ptr()));
  if (!owner) {
    throw py::error_already_set();
  }
  const Py_buffer& buffer = *PyMemoryView_GET_BUFFER(owner.ptr());
  if (PyBuffer_IsContiguous(&buffer, 'C') == 0 || (writable && buffer.readonly != 0)) {
    throw std::invalid_argument("the buffer is not contiguous, or is read-only");
  }
  return {.data = static_cast<std::byte*>(buffer.buf),
          .bytes = static_cast<size_t>(buffer.len),
          .dtype = dtype_of(code_of(buffer.format), static_cast<size_t>(buffer.itemsize) * 8),
          .shape = {buffer.shape, static_cast<size_t>(buffer.ndim)},
          .owner = std::move(owner)};
}

// Null for a type without one. The last answer is kept, under the GIL, since it rarely changes.
const dlpack::ExchangeApi* exchange_api(py::handle type) {
  static py::handle last_type;
  static const dlpack::ExchangeApi* last_api = nullptr;
  if (!type.is(last_type)) {
    constexpr const char* kCapsule = "dlpack_exchange_api";
    const py::object capsule = py::getattr(type, "__dlpack_c_exchange_api__", py::none());
    const dlpack::ExchangeApi* api = nullptr;
    if (PyCapsule_IsValid(capsule.ptr(), kCapsule) != 0) {
      api = static_cast<const dlpack::ExchangeApi*>(PyCapsule_GetPointer(capsule.ptr(), kCapsule));
    }
    while (api != nullptr && api->major_version != dlpack::kMajorVersion) {
      api = api->older;
    }
    last_api = api != nullptr && api->borrow != nullptr ? api : nullptr;
    // Held for good, so that no other type can take its address.
    last_type = type.inc_ref();
  }
  return last_api;
}

struct Adopted {
  dlpack::ManagedTensor managed;
  Block block;
  std::array<int64_t, kMostAdoptedAxes> shape;
  std::array<int64_t, kMostAdoptedAxes> strides;
};

}  // namespace

std::optional<TensorView> view_if_plain_and_real(py::handle tensor) {
  const auto* api = exchange_api(py::type::handle_of(tensor));
  dlpack::Tensor description{};
  if (api == nullptr || api->borrow(tensor.ptr(), &description) != 0) {
    PyErr_Clear();
    return std::nullopt;
  }
  if (!is_on_host(description) || description.code == Code::kComplex ||
      !find_dtype(description.code, bits_of(description)) ||
      count_elements(description).value_or(0) == 0) {
    return std::nullopt;
  }
  return from_dlpack(description, py::reinterpret_borrow<py::object>(tensor));
}

TensorView view_tensor(py::handle tensor, bool writable) {
  // Buffers first, so that they do not displace the tensors' type from `exchange_api`.
  if (PyObject_CheckBuffer(tensor.ptr()) != 0) {
    return from_buffer(tensor, writable);
  }
  if (const auto* api = exchange_api(py::type::handle_of(tensor))) {
    dlpack::Tensor description{};
    if (api->borrow(tensor.ptr(), &description) != 0) {
      throw py::error_already_set();
    }
    return from_dlpack(description, py::reinterpret_borrow<py::object>(tensor));
  }
  // The capsule is left unconsumed, so it frees the export when it goes.
  py::object capsule = tensor.attr("__dlpack__")();
  const void* description = PyCapsule_GetPointer(capsule.ptr(), "dltensor");
  if (description == nullptr) {
    throw py::error_already_set();
  }
  return from_dlpack(*static_cast<const dlpack::Tensor*>(description), std::move(capsule));
}

py::object adopt_rows(Block block, size_t rows, py::handle like) {
  const auto* api = exchange_api(py::type::handle_of(like));
  auto adopted = std::make_unique<Adopted>();
  dlpack::Tensor& tensor = adopted->managed.tensor;
  if (api->borrow(like.ptr(), &tensor) != 0) {
    throw py::error_already_set();
  }
  tensor.ndim = std::max(tensor.ndim, 1);
  int64_t stride = 1;
  for (int32_t axis = tensor.ndim - 1; axis >= 0; --axis) {
    adopted->shape.at(axis) = axis == 0 ? static_cast<int64_t>(rows) : tensor.shape[axis];
    adopted->strides.at(axis) = stride;
    stride *= adopted->shape.at(axis);
  }
  tensor.data = block.data();
  tensor.byte_offset = 0;
  tensor.device_type = dlpack::kCpu;
  tensor.shape = adopted->shape.data();
  tensor.strides = adopted->strides.data();
  adopted->block = std::move(block);
  adopted->managed.major_version = dlpack::kMajorVersion;
  adopted->managed.context = adopted.get();
  adopted->managed.free = [](dlpack::ManagedTensor* self) {
    delete static_cast<Adopted*>(self->context);
  };
  void* result = nullptr;
  if (api->import_owned(&adopted.release()->managed, &result) != 0) {
    throw py::error_already_set();
  }
  return py::reinterpret_steal<py::object>(static_cast<PyObject*>(result));
}

Operands::Operands(std::span<const py::handle> source_tensors, py::handle output_tensor)
    : output(view_tensor(output_tensor, true)) {
  for (const py::handle source : source_tensors) {
    sources.push_back(views.emplace_back(view_tensor(source, false)).data);
    if (views.back().bytes != output.bytes) {
      throw std::invalid_argument("the buffers differ in length");
    }
  }
  if (sources.empty()) {
    throw std::invalid_argument("there is nothing to combine");
  }
}

}  // namespace shoal
