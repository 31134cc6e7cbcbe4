#include <fcntl.h>
#include <pybind11/stl.h>

#include <chrono>
#include <stdexcept>
#include <utility>
#include <vector>

#include "base/mapping.h"
#include "bindings/parts.h"
#include "bindings/tensor_view.h"
#include "kernels/kernels.h"
#include "windows/ledger.h"

namespace py = pybind11;

namespace shoal {
namespace {

// Below this, letting go of the GIL costs more than the arithmetic.
constexpr size_t kQuickBytes = 64 * kKiB;

// Each output becomes the weighted sum of the sources, as elements of the named dtype.
void mix(std::string_view dtype, const py::list& sources, const std::vector<double>& weights,
         const py::list& outputs) {
  std::vector<TensorView> views;
  views.reserve(sources.size() + outputs.size());
  std::vector<const std::byte*> from;
  std::vector<std::byte*> to;
  for (const py::handle source : sources) {
    from.push_back(views.emplace_back(view_tensor(source, false)).data);
  }
  for (const py::handle output : outputs) {
    to.push_back(views.emplace_back(view_tensor(output, true)).data);
  }
  const auto differs = [&](const TensorView& view) { return view.bytes != views.front().bytes; };
  const DType known = dtype_named(dtype);
  if (from.empty() || from.size() != weights.size() || std::ranges::any_of(views, differs) ||
      !can_mix(known)) {
    throw std::invalid_argument("a weighted sum needs weights, and numbers of one length");
  }
  const size_t bytes = views.front().bytes;
  std::optional<py::gil_scoped_release> released;
  if (bytes > kQuickBytes) {
    released.emplace();
  }
  if (from.size() == 1 && to.size() == 1 && weights[0] == 1 && bytes > 0) {
    std::memmove(to[0], from[0], bytes);
  } else {
    kernels().mix(
        {.dtype = known, .sources = from, .outputs = to, .bytes = bytes, .weights = weights});
  }
}

bool lock(const Ledger& ledger, size_t peer, Ledger::Lock which, int rank, const Segment& segment,
          double seconds) {
  if (const bool is_held = ledger.try_lock(peer, which, rank, segment); is_held || seconds == 0) {
    return is_held;
  }
  const py::gil_scoped_release released;
  const auto timeout = std::chrono::duration<double>(seconds);
  return ledger.lock(peer, which, rank, segment,
                     Clock::now() + std::chrono::duration_cast<Clock::duration>(timeout));
}

}  // namespace

void bind_windows(py::module_& module) {
  module.def("mix", mix);
  module.def("address_of", [](py::handle tensor) {
    return reinterpret_cast<uintptr_t>(view_tensor(tensor, false).data);
  });

  module.def(
      "punch_hole",
      [](int descriptor, off_t offset, off_t bytes) {
        fallocate(descriptor, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset, bytes);
      },
      py::call_guard<py::gil_scoped_release>());

  py::class_<Mapping>(module, "Mapping", py::buffer_protocol(),
                      py::release_gil_before_calling_cpp_dtor())
      .def(py::init<int, uint64_t, size_t>())
      .def("discard", [](const Mapping& mapping) { mapping.discard(); })
      .def_buffer([](const Mapping& mapping) {
        return py::buffer_info(reinterpret_cast<uint8_t*>(mapping.data()),
                               static_cast<py::ssize_t>(mapping.size()));
      });

  py::enum_<Ledger::Lock>(module, "Lock")
      .value("MUTEX", Ledger::kMutex)
      .value("READING", Ledger::kReading);

  py::class_<Ledger>(module, "Ledger")
      .def(py::init([](const Mapping& mapping, size_t ranks) {
             if (mapping.size() < Ledger::bytes_for(ranks)) {
               throw std::invalid_argument("the memory is too small for a ledger");
             }
             return Ledger(mapping.data(), ranks);
           }),
           py::keep_alive<1, 2>())
      .def_static("bytes_for", Ledger::bytes_for)
      .def("lock", lock)
      .def("unlock", &Ledger::unlock)
      .def("holder", [](const Ledger& ledger, size_t peer,
                        Ledger::Lock which) { return ledger[peer].holders.at(which).load() - 1; })
      .def("version", [](const Ledger& ledger, size_t peer) { return ledger[peer].version.load(); })
      .def("count_version", [](const Ledger& ledger, size_t peer) { ++ledger[peer].version; })
      .def("clear_versions",
           [](const Ledger& ledger, const std::vector<size_t>& peers) {
             for (const size_t peer : peers) {
               ledger[peer].version.store(0);
             }
           })
      .def("p", [](const Ledger& ledger, size_t peer) { return ledger[peer].p.load(); })
      .def("set_p", [](const Ledger& ledger, size_t peer, double p) { ledger[peer].p.store(p); });
}

}  // namespace shoal
