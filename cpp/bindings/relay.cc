#include "net/relay.h"

#include <pybind11/stl.h>

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "bindings/parts.h"

namespace py = pybind11;

namespace shoal {
namespace {

using Frames = std::vector<std::pair<py::bytes, py::bytes>>;

void* as_pointer(py::handle address) { return PyLong_AsVoidPtr(address.ptr()); }

// `zmq` has a function that gives the address of a function of libzmq's, the addresses of the two
// sockets, and the frames that came early.
std::unique_ptr<Relay> start_relay(int segment, const py::tuple& zmq, uint64_t generation, int node,
                                   int nodes, size_t fusion_bytes,
                                   std::pair<std::string, std::string> join_names,
                                   std::pair<int, int> bells) {
  ZmqSockets sockets([&](const char* name) { return as_pointer(zmq[0](name)); }, as_pointer(zmq[1]),
                     as_pointer(zmq[2]));
  std::vector<ZmqSockets::Frame> early;
  for (const auto& [route, bytes] : zmq[3].cast<Frames>()) {
    early.push_back({route, bytes});
  }
  Relay::Options options{.sequencer = {node, nodes, fusion_bytes, std::move(join_names.first),
                                       std::move(join_names.second)},
                         .generation = generation,
                         .doorbell = bells.first,
                         .event_bell = bells.second};
  return std::make_unique<Relay>(std::make_shared<Segment>(segment), std::move(sockets),
                                 std::move(options), std::move(early));
}

py::object next_work(Relay& relay) {
  auto next = [&] {
    const py::gil_scoped_release released;
    return relay.next_work();
  }();
  if (!next) {
    return py::none();
  }
  if (const auto* opening = std::get_if<Relay::Opening>(&*next)) {
    return py::cast(*opening);
  }
  auto& [shipment, requests] = std::get<Relay::Plan>(*next);
  const auto& [dtype, op, openers, items] = shipment;
  py::list described;
  for (const Shipment::Item& item : items) {
    described.append(py::make_tuple(item.sizes, item.rows));
  }
  const py::object number = op ? py::object(py::int_(static_cast<int>(*op))) : py::none();
  return py::make_tuple(described, info(dtype).name, number, openers, std::move(requests));
}

py::list take_events(Relay& relay) {
  py::list events;
  for (const auto& [type, node, text] : relay.take_events()) {
    events.append(py::make_tuple(static_cast<int>(type), node, py::bytes(text)));
  }
  return events;
}

py::list waiting_requests(Relay& relay, double seconds) {
  py::list found;
  for (const auto& [serial, key, what] :
       relay.waiting(std::chrono::round<Clock::duration>(std::chrono::duration<double>(seconds)))) {
    found.append(py::make_tuple(serial, key_bytes(key), what));
  }
  return found;
}

Frames stop_relay(Relay& relay) {
  const auto early = [&] {
    const py::gil_scoped_release released;
    return relay.stop();
  }();
  Frames frames;
  for (const auto& [route, bytes] : early) {
    frames.emplace_back(route, bytes);
  }
  return frames;
}

}  // namespace

void bind_relay(py::module_& module) {
  module.attr("INBOX_BYTES") = Inbox::kBytes;
  module.def("place_in_tree", [](int node, int nodes) {
    TreePlace place = TreePlace::of(node, nodes);
    return std::pair(place.parent, std::move(place.children));
  });
  module.attr("OPENING_BYTES") = kOpeningBytes;
  py::class_<Relay::Opening>(module, "Opening")
      .def_readonly("size", &Relay::Opening::bytes)
      .def_readonly("position", &Relay::Opening::position);
  py::class_<Relay>(module, "Relay")
      .def(py::init(&start_relay))
      .def("tell", &Relay::tell)
      .def("take_events", take_events)
      .def("next_work", next_work)
      .def("allow_openings", &Relay::allow_openings)
      .def("finish_shipment", &Relay::finish_shipment)
      .def_property_readonly("shipments", &Relay::shipments)
      .def("waiting", waiting_requests)
      .def("stop", stop_relay);
}

}  // namespace shoal
