#include "p2p/daemon_endpoint.h"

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

// A ChunkHeader and the note, as the daemon sends them. The data gives its size.
using HeaderRow =
    std::tuple<py::bytes, uint64_t, uint64_t, uint64_t, int32_t, bool, bool, bool, py::bytes>;

// Each chunk's offset, header, recipients and data. The data is good until `release`.
py::list take(DaemonEndpoint& daemon) {
  py::list taken;
  for (Chunk* chunk : daemon.take()) {
    const ChunkHeader& header = chunk->header;
    const py::dict recipients;
    for (const InboxEntry& inbox_entry : chunk->inbox_entries()) {
      if (!daemon.endpoint().is_local(inbox_entry.recipient.rank)) {
        recipients[py::int_(inbox_entry.recipient.rank)] = inbox_entry.recipient.weight;
      }
    }
    const HeaderRow row(key_bytes(header.key), header.serial, header.total_bytes, header.rows,
                        header.source, header.opens, header.is_error, header.for_daemon,
                        py::bytes(chunk->note()));
    taken.append(
        py::make_tuple(daemon.endpoint().offset_of(chunk), row, recipients,
                       py::memoryview::from_memory(daemon.endpoint().data(*chunk), header.bytes)));
  }
  return taken;
}

std::optional<uint64_t> deliver(DaemonEndpoint& daemon, const HeaderRow& row,
                                const py::dict& weights, py::handle data) {
  const auto& [key, serial, total_bytes, rows, source, opens, is_error, for_daemon, note] = row;
  const TensorView view = view_tensor(data, false);
  if (py::len(key) != sizeof(Digest) || view.bytes > kP2pChunkBytes) {
    throw std::invalid_argument("a chunk from another node is malformed");
  }
  ChunkHeader header{.serial = serial,
                     .total_bytes = total_bytes,
                     .rows = rows,
                     .bytes = static_cast<uint32_t>(view.bytes),
                     .source = source,
                     .opens = opens,
                     .is_error = is_error};
  std::memcpy(static_cast<void*>(&header.key), std::string_view(key).data(), sizeof(Digest));
  std::vector<Recipient> recipients;
  for (const auto [rank, weight] : weights) {
    recipients.push_back({.rank = rank.cast<int>(), .weight = weight.cast<double>()});
  }
  return daemon.deliver(header, recipients, std::string_view(note), view.data);
}

}  // namespace

void bind_daemon_endpoint(const py::module_& module) {
  module.attr("CHUNK_BYTES") = kP2pChunkBytes;
  py::class_<DaemonEndpoint>(module, "DaemonEndpoint")
      .def(py::init([](int descriptor, int doorbell) {
        return std::make_unique<DaemonEndpoint>(std::make_shared<Segment>(descriptor), doorbell);
      }))
      .def("take", take)
      .def("release",
           [](DaemonEndpoint& daemon, uint64_t offset) {
             daemon.endpoint().release(daemon.endpoint().chunk_at(offset));
           })
      .def("deliver", deliver)
      .def("take_returns", &DaemonEndpoint::take_returns);
}

}  // namespace shoal
