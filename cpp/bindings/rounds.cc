#include "bindings/rounds.h"

#include <pybind11/stl.h>

#include <stdexcept>
#include <string>
#include <utility>

#include "bindings/tensor_view.h"

namespace py = pybind11;

namespace shoal {
namespace {

// From a dict of ranks and their weights.
template <typename Peer>
std::vector<Peer> read_peers(py::handle weights) {
  std::vector<Peer> peers;
  for (const auto [rank, weight] : weights.cast<py::dict>()) {
    peers.push_back({.rank = py::cast<int>(rank), .weight = py::cast<double>(weight)});
  }
  return peers;
}

Outgoing read_message(const py::tuple& fields, std::vector<py::object>& owners) {
  TensorView view = view_tensor(fields[0], false);
  const size_t rows = view.shape.empty() ? 1 : view.shape.front();
  owners.push_back(std::move(view.owner));
  Outgoing message{.data = view.data,
                   .bytes = view.bytes,
                   .rows = rows,
                   .recipients = read_peers<Recipient>(fields[1]),
                   .request = fields[2].cast<std::string>()};
  if (message.request.size() > kMaxNoteBytes) {
    throw std::invalid_argument("the request for a daemon is too long");
  }
  return message;
}

// Gives each recipient the next so many rows, which is far quicker than slicing tensors in Python.
void split_rows(const Outgoing& whole, const std::vector<size_t>& shares,
                std::vector<Outgoing>& messages) {
  const size_t row_bytes = whole.rows == 0 ? 0 : whole.bytes / whole.rows;
  size_t row = 0;
  for (size_t i = 0; i < shares.size(); row += shares[i++]) {
    if (shares[i] > whole.rows - row) {
      throw std::invalid_argument("the shares add up to more rows than the tensor has");
    }
    Outgoing& part = messages.emplace_back();
    part.data = whole.data + (row * row_bytes);
    part.bytes = shares[i] * row_bytes;
    part.rows = shares[i];
    part.recipients = {whole.recipients.at(i)};
  }
}

}  // namespace

std::vector<Round> read_rounds(py::handle rounds, std::vector<py::object>& owners) {
  std::vector<Round> read;
  for (const py::handle each : rounds) {
    const auto fields = each.cast<py::tuple>();
    Round& round = read.emplace_back();
    for (const py::handle message : fields[0]) {
      const auto parts = message.cast<py::tuple>();
      Outgoing whole = read_message(parts, owners);
      if (parts[3].is_none()) {
        round.messages.push_back(std::move(whole));
      } else {
        split_rows(whole, parts[3].cast<std::vector<size_t>>(), round.messages);
      }
    }
    round.inputs = read_peers<Input>(fields[1]);
    round.mode = static_cast<Round::Mode>(fields[2].cast<uint8_t>());
    if (!fields[3].is_none()) {
      TensorView view = view_tensor(fields[3], true);
      // A null output would ask for a new one.
      static std::byte nothing;
      round.output = view.bytes == 0 ? &nothing : view.data;
      round.output_bytes = view.bytes;
      owners.push_back(std::move(view.owner));
    }
  }
  if (read.empty()) {
    throw std::invalid_argument("a point-to-point operation needs a round");
  }
  return read;
}

}  // namespace shoal
