#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <exception>
#include <optional>
#include <system_error>
#include <tuple>
#include <vector>

#include "base/errors.h"
#include "bindings/python_queue.h"
#include "kernels/kernels.h"
#include "queue/stalls.h"
#include "segment/segment.h"

namespace py = pybind11;

namespace shoal {
namespace {

void raise(const char* type, const std::exception& error) {
  py::set_error(py::module_::import("shoal.runtime.errors").attr(type), error.what());
}

void translate(std::exception_ptr thrown) {
  try {
    std::rethrow_exception(std::move(thrown));
  } catch (const PeerLost& error) {
    raise("PeerLost", error);
  } catch (const Mismatch& error) {
    raise("MismatchError", error);
  } catch (const QueueFull& error) {
    py::set_error(PyExc_RuntimeError, error.what());
  } catch (const std::system_error& error) {
    py::set_error(PyExc_OSError, error.what());
  }
}

void bind_segment(py::module_& module) {
  py::enum_<AbortCause>(module, "AbortCause")
      .value("RANK_LEFT", AbortCause::kRankLeft)
      .value("RANK_DIED", AbortCause::kRankDied)
      .value("DAEMON_LOST", AbortCause::kDaemonLost);

  module.def(
      "create_segment",
      [](const std::vector<int>& ranks, int cores, std::optional<size_t> fusion_bytes) {
        Geometry geometry = Geometry::for_node(static_cast<int>(ranks.size()), cores);
        geometry.fusion_bytes = fusion_bytes.value_or(geometry.fusion_bytes);
        return Segment::create(geometry, ranks);
      },
      py::arg("ranks"), py::arg("cores"), py::arg("fusion_bytes") = py::none());

  py::class_<Segment>(module, "Segment")
      .def(py::init<int>())
      .def("abort", &Segment::abort, py::arg("cause"), py::arg("rank") = -1)
      .def("culprit",
           [](const Segment& segment) {
             const int rank = segment.header().abort.load().rank;
             return rank < 0 ? std::nullopt : std::optional(rank);
           })
      .def("holdups", [](const Segment& segment) {
        std::vector<std::tuple<uint64_t, std::string, std::vector<int>>> holdups;
        for (Holdup& holdup : find_holdups(segment)) {
          holdups.emplace_back(holdup.identity, std::move(holdup.what),
                               std::move(holdup.missing_ranks));
        }
        return holdups;
      });
}

void bind_queue(const py::module_& module) {
  using py::handle;

  py::class_<Gathered>(module, "Gathered", py::buffer_protocol())
      .def_readonly("rows", &Gathered::rows)
      .def("__len__", [](const Gathered& gathered) { return gathered.block.size(); })
      .def_buffer([](Gathered& gathered) {
        return py::buffer_info(reinterpret_cast<uint8_t*>(gathered.block.data()),
                               static_cast<py::ssize_t>(gathered.block.size()));
      });

  py::class_<PythonQueue>(module, "Queue")
      .def(py::init<int, int>())
      .def("allreduce",
           [](PythonQueue& queue, handle input, handle output, int op, double prescale,
              double postscale, handle name, handle alias, handle finish, bool blocking) {
             return queue.allreduce(input, output, op, prescale, postscale,
                                    {name, alias, finish, blocking});
           })
      .def("broadcast",
           [](PythonQueue& queue, handle input, handle output, int root, handle name, handle alias,
              handle finish, bool blocking) {
             return queue.broadcast(input, output, root, {name, alias, finish, blocking});
           })
      .def("allgather",
           [](PythonQueue& queue, handle input, handle name, handle alias, handle finish,
              bool blocking) { return queue.allgather(input, {name, alias, finish, blocking}); })
      .def("barrier", &PythonQueue::barrier)
      .def("knows", &PythonQueue::knows)
      .def("poll", &PythonQueue::poll)
      .def("wait", &PythonQueue::wait)
      .def("leave", &PythonQueue::leave)
      .def_property_readonly("segment", &PythonQueue::segment);
}

}  // namespace
}  // namespace shoal

PYBIND11_MODULE(_core, module) {
  py::register_local_exception_translator(shoal::translate);
  shoal::bind_segment(module);
  shoal::bind_queue(module);
  module.attr("MAX_LOCAL_RANKS") = shoal::kMaxLocalRanks;
  module.attr("INSTRUCTION_SET") = shoal::kernels().name;
}
