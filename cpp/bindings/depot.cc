#include "post/depot.h"

#include <pybind11/stl.h>

#include <cstring>
#include <memory>
#include <string_view>
#include <tuple>
#include <utility>
#include <vector>

#include "bindings/parts.h"
#include "bindings/tensor_view.h"

namespace py = pybind11;

namespace shoal {
namespace {

// The fields of `shoal.runtime.post.messages.Label`. The data gives its size.
using LabelRow =
    std::tuple<py::bytes, uint64_t, uint64_t, uint64_t, int32_t, bool, bool, bool, py::bytes>;

// Each parcel's offset, label, recipients and data. The data is good until `release`.
py::list take(Depot& depot) {
  py::list taken;
  for (Parcel* parcel : depot.take()) {
    const Label& label = parcel->label;
    const py::dict recipients;
    for (const Address& address : parcel->addresses()) {
      if (!depot.counter().is_local(address.recipient.rank)) {
        recipients[py::int_(address.recipient.rank)] = address.recipient.weight;
      }
    }
    const LabelRow row(key_bytes(label.key), label.serial, label.total_bytes, label.rows,
                       label.source, label.opens, label.spoils, label.for_daemon,
                       py::bytes(parcel->note()));
    taken.append(
        py::make_tuple(depot.counter().offset_of(parcel), row, recipients,
                       py::memoryview::from_memory(depot.counter().data(*parcel), label.bytes)));
  }
  return taken;
}

std::optional<uint64_t> deliver(Depot& depot, const LabelRow& row, const py::dict& weights,
                                py::handle data) {
  const auto& [key, serial, total_bytes, rows, source, opens, spoils, for_daemon, note] = row;
  const TensorView view = view_tensor(data, false);
  if (py::len(key) != sizeof(Digest) || view.bytes > kParcelBytes) {
    throw std::invalid_argument("a parcel from another node is malformed");
  }
  Label label{.serial = serial,
              .total_bytes = total_bytes,
              .rows = rows,
              .bytes = static_cast<uint32_t>(view.bytes),
              .source = source,
              .opens = opens,
              .spoils = spoils};
  std::memcpy(static_cast<void*>(&label.key), std::string_view(key).data(), sizeof(Digest));
  std::vector<Recipient> recipients;
  for (const auto [rank, weight] : weights) {
    recipients.push_back({.rank = rank.cast<int>(), .weight = weight.cast<double>()});
  }
  return depot.deliver(label, recipients, std::string_view(note), view.data);
}

}  // namespace

void bind_depot(const py::module_& module) {
  module.attr("PARCEL_BYTES") = kParcelBytes;
  py::class_<Depot>(module, "Depot")
      .def(py::init([](int descriptor, int doorbell) {
        return std::make_unique<Depot>(std::make_shared<Segment>(descriptor), doorbell);
      }))
      .def("take", take)
      .def("release",
           [](Depot& depot, uint64_t offset) {
             depot.counter().release(depot.counter().parcel_at(offset));
           })
      .def("deliver", deliver)
      .def("take_returns", &Depot::take_returns);
}

}  // namespace shoal
