#include <pybind11/stl.h>

#include <memory>
#include <string_view>
#include <tuple>
#include <vector>

#include "bindings/parts.h"
#include "bindings/tensor_view.h"
#include "gateway/gateway.h"
#include "kernels/kernels.h"

namespace py = pybind11;

namespace shoal {
namespace {

using Released = py::call_guard<py::gil_scoped_release>;
using WindowRow =
    std::tuple<const Matched*, uint64_t, uint64_t, uint64_t, uint64_t, uint64_t, bool>;

// Combines buffers of equal length, in order, as elements of the named dtype.
void combine(std::string_view dtype, int op, const std::vector<py::handle>& sources,
             py::handle output) {
  const Operands operands(sources, output);
  const py::gil_scoped_release released;
  kernels().reduce({.dtype = dtype_named(dtype),
                    .op = static_cast<ReduceOp>(op),
                    .sources = operands.sources,
                    .outputs = {&operands.output.data, 1},
                    .bytes = operands.output.bytes});
}

uint64_t append(const Gateway& gateway, Route route, const std::vector<WindowRow>& rows) {
  std::vector<Gateway::Instruction> instructions;
  instructions.reserve(rows.size());
  for (const auto& [matched, offset, bytes, in_exchange, total, total_rows, finishes] : rows) {
    instructions.emplace_back(matched,
                              Window{offset, bytes, in_exchange, total, total_rows, finishes, 0});
  }
  return gateway.append(route, instructions);
}

}  // namespace

void bind_gateway(py::module_& module) {
  module.def("combine", combine);

  py::enum_<Route>(module, "Route")
      .value("CONTRIBUTE", Route::kContribute)
      .value("DELIVER", Route::kDeliver);

  const py::class_<Matched> matched(module, "Matched");

  py::class_<Gateway>(module, "Gateway", py::buffer_protocol())
      .def(py::init([](int descriptor) { return Gateway(std::make_shared<Segment>(descriptor)); }))
      .def("append", append, Released())
      .def("wait_until_run", &Gateway::wait_until_run, Released())
      .def_buffer([](const Gateway& gateway) {
        const Segment& segment = gateway.segment();
        return py::buffer_info(reinterpret_cast<uint8_t*>(segment.exchange()),
                               static_cast<py::ssize_t>(segment.geometry().exchange_bytes));
      });
}

}  // namespace shoal
