#include "kernels/codecs.h"

#include <optional>
#include <span>
#include <stdexcept>

#include "bindings/parts.h"
#include "bindings/tensor_view.h"

namespace py = pybind11;

namespace shoal {
namespace {

std::span<float> floats_in(const TensorView& view) {
  if (view.dtype != DType::kFloat32) {
    throw std::invalid_argument("a codec takes float32");
  }
  return {reinterpret_cast<float*>(view.data), view.bytes / sizeof(float)};
}

void require_encoded_size(int bits, size_t values, const TensorView& encoded) {
  if ((bits != 4 && bits != 8) || encoded.bytes != encoded_bytes(bits, values)) {
    throw std::invalid_argument("the encoded bytes do not fit the values");
  }
}

void encode(int bits, py::handle values, py::handle residual, py::handle encoded) {
  const TensorView from = view_tensor(values, false);
  const TensorView to = view_tensor(encoded, true);
  const TensorView rest = residual.is_none() ? TensorView() : view_tensor(residual, true);
  Encoding job{.bits = bits, .values = floats_in(from), .output = to.data};
  require_encoded_size(bits, job.values.size(), to);
  if (!residual.is_none()) {
    if (floats_in(rest).size() != job.values.size()) {
      throw std::invalid_argument("the residual does not fit the values");
    }
    job.residual = floats_in(rest).data();
  }
  const py::gil_scoped_release released;
  available_codecs().front().encode(job);
}

void decode(int bits, py::handle encoded, float weight, bool adds, py::handle output) {
  const TensorView from = view_tensor(encoded, false);
  const TensorView to = view_tensor(output, true);
  const Decoding job{
      .bits = bits, .encoded = from.data, .weight = weight, .adds = adds, .output = floats_in(to)};
  require_encoded_size(bits, job.output.size(), from);
  const py::gil_scoped_release released;
  available_codecs().front().decode(job);
}

}  // namespace

void bind_codecs(py::module_& module) {
  module.def("encode", encode);
  module.def("decode", decode);
  module.def("encoded_bytes", encoded_bytes);
  module.attr("CODEC_BLOCK_VALUES") = kCodecBlockValues;
}

}  // namespace shoal
