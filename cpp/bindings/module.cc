#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <exception>
#include <optional>
#include <system_error>
#include <utility>
#include <vector>

#include "base/errors.h"
#include "bindings/parts.h"
#include "bindings/python_queue.h"
#include "bindings/tensor_view.h"
#include "kernels/kernels.h"
#include "queue/stalls.h"
#include "segment/segment.h"

namespace py = pybind11;

namespace shoal {
namespace {

void raise(const char* type, const std::exception& error) {
  py::set_error(py::module_::import("shoal.runtime.base.errors").attr(type), error.what());
}

void translate(std::exception_ptr thrown) {
  try {
    std::rethrow_exception(std::move(thrown));
  } catch (const PeerLost& error) {
    raise("PeerLost", error);
  } catch (const Mismatch& error) {
    raise("MismatchError", error);
  } catch (const UnsupportedOp& error) {
    raise("UnsupportedOpError", error);
  } catch (const QueueFull& error) {
    py::set_error(PyExc_RuntimeError, error.what());
  } catch (const std::system_error& error) {
    py::set_error(PyExc_OSError, error.what());
  }
}

py::list listed(const std::vector<Stall>& stalls) {
  py::list rows;
  for (const Stall& stall : stalls) {
    rows.append(
        py::make_tuple(stall.identity, key_bytes(stall.key), stall.what, stall.missing_ranks));
  }
  return rows;
}

void bind_segment(py::module_& module) {
  py::enum_<AbortCause>(module, "AbortCause")
      .value("RANK_LEFT", AbortCause::kRankLeft)
      .value("RANK_DIED", AbortCause::kRankDied)
      .value("DAEMON_LOST", AbortCause::kDaemonLost)
      .value("NETWORK_FAILED", AbortCause::kNetworkFailed)
      .value("STALLED", AbortCause::kStalled)
      .value("MEMBER_LOST", AbortCause::kMemberLost);

  module.def(
      "create_segment",
      [](const std::vector<int>& ranks, int job_ranks, int cores, size_t fusion_bytes,
         size_t exchange_bytes) {
        Geometry geometry = Geometry::for_node(static_cast<int>(ranks.size()), job_ranks, cores);
        geometry.fusion_bytes = fusion_bytes;
        geometry.exchange_bytes = exchange_bytes;
        return Segment::create(geometry, ranks);
      },
      py::arg("ranks"), py::arg("job_ranks"), py::arg("cores"), py::arg("fusion_bytes"),
      py::arg("exchange_bytes"));

  py::class_<Segment>(module, "Segment")
      .def(py::init<int>())
      .def("abort", &Segment::abort, py::arg("cause"), py::arg("rank") = -1)
      .def("abort_reason", &Segment::abort_reason)
      .def("ending",
           [](const Segment& segment) {
             const Abort abort = segment.header().abort.load();
             const std::pair ending(static_cast<AbortCause>(abort.cause), abort.rank);
             return abort.cause == 0 ? std::nullopt : std::optional(ending);
           })
      .def(
          "wait_for_abort",
          [](const Segment& segment) {
            while (!segment.header().ended.wait([&] { return segment.aborted(); },
                                                WaitPolicy::kNone, kNever)) {
            }
          },
          py::call_guard<py::gil_scoped_release>())
      .def("wait_for_death", &Segment::wait_for_death, py::call_guard<py::gil_scoped_release>())
      .def("stalls", [](const Segment& segment) { return listed(find_stalls(segment)); })
      .def("noticed_waits",
           [](const Segment& segment) { return listed(find_noticed_waits(segment)); })
      .def("notice_mutex_wait",
           [](const Segment& segment, int local_rank, uint64_t identity, std::string_view what,
              int holder) {
             segment.wait_notice(local_rank, WaitNotice::kMutex)
                 .publish(identity, what, {&holder, 1});
           })
      .def("counters",
           [](const Segment& segment) {
             std::vector<std::pair<uint64_t, uint64_t>> counters;
             for (const RankState& state : segment.rank_table()) {
               counters.emplace_back(state.steps.load(), state.waited_ns.load());
             }
             return counters;
           })
      .def("loan_counts",
           [](const Segment& segment) {
             std::pair<std::vector<uint64_t>, std::vector<uint64_t>> counts;
             for (const RankState& state : segment.rank_table()) {
               counts.first.push_back(state.loan_steps.load());
               counts.second.push_back(state.loans_finished.load());
             }
             return counts;
           })
      .def("note_departure", &Segment::note_departure)
      .def("note_exit", &Segment::note_exit)
      .def("has_left", &Segment::has_left)
      .def("break_off", &Segment::break_off)
      .def("is_broken", &Segment::is_broken)
      .def("is_p2p_used",
           [](const Segment& segment) { return segment.header().is_p2p_used.load(); });
}

void bind_queue(const py::module_& module) {
  using py::handle;

  py::enum_<Kind>(module, "Kind")
      .value("ALLREDUCE", Kind::kAllreduce)
      .value("BROADCAST", Kind::kBroadcast)
      .value("ALLGATHER", Kind::kAllgather)
      .value("BARRIER", Kind::kBarrier)
      .value("NEIGHBOR_ALLREDUCE", Kind::kNeighborAllreduce)
      .value("NEIGHBOR_ALLGATHER", Kind::kNeighborAllgather)
      .value("HIERARCHICAL_NEIGHBOR_ALLREDUCE", Kind::kHierarchicalNeighborAllreduce)
      .value("PAIR_GOSSIP", Kind::kPairGossip)
      .value("WINDOW", Kind::kWindow)
      .value("ALLTOALL", Kind::kAlltoall)
      .value("REDUCESCATTER", Kind::kReducescatter)
      .value("SEND", Kind::kSend)
      .value("TABLE", Kind::kTable);

  py::class_<Gathered>(module, "Gathered", py::buffer_protocol())
      .def(py::init([](size_t bytes, size_t rows) {
        Gathered empty{.block = Block(bytes), .rows = rows};
        if (empty.block.data() == nullptr) {
          throw std::bad_alloc();
        }
        return empty;
      }))
      .def_readonly("rows", &Gathered::rows)
      .def_readonly("rows_by_source", &Gathered::rows_by_source)
      .def("__len__", [](const Gathered& gathered) { return gathered.block.size(); })
      .def_buffer([](Gathered& gathered) {
        return py::buffer_info(reinterpret_cast<uint8_t*>(gathered.block.data()),
                               static_cast<py::ssize_t>(gathered.block.size()));
      });

  py::class_<MissingContribution>(module, "MissingContribution")
      .def("for_engine", [](const MissingContribution& missing_contribution) {
        const Submission& theirs = missing_contribution.submission;
        const Signature& signature = theirs.signature;
        const std::tuple work(signature.alias.view(), theirs.tensor_bytes,
                              static_cast<int>(signature.op));
        const bool is_wanted =
            theirs.summary.route == Route::kDelegated && signature.kind == Kind::kAllreduce;
        return is_wanted ? std::optional(work) : std::nullopt;
      });

  py::class_<PythonQueue>(module, "Queue")
      .def(py::init<int, int, int, int>())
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
      .def("delegate",
           [](PythonQueue& queue, Kind kind, std::vector<int64_t> shape, size_t bytes, int op,
              double prescale, double postscale, int root, uint64_t ticket, handle name,
              handle alias, handle finish, bool blocking) {
             return queue.delegate(
                 {kind, std::move(shape), bytes, op, prescale, postscale, root, ticket},
                 {name, alias, finish, blocking});
           })
      .def("p2p",
           [](PythonQueue& queue, Kind kind, handle like, handle rounds, std::string_view channel,
              handle edges, int op, double prescale, double postscale, int root, handle name,
              handle alias, handle finish, bool blocking) {
             return queue.p2p({kind, like, rounds, channel, edges, op, prescale, postscale, root},
                              {name, alias, finish, blocking});
           })
      .def(
          "next_delegated", [](PythonQueue& queue) { return queue.queue().outbox().take(); },
          py::call_guard<py::gil_scoped_release>())
      .def("lend_from", &PythonQueue::lend_from, py::return_value_policy::reference_internal)
      .def("count_join", [](PythonQueue& queue) { return queue.queue().count_join(); })
      .def("missing_contributions",
           [](PythonQueue& queue, uint64_t joins) {
             return queue.queue().missing_contributions(joins);
           })
      .def("count_step", &PythonQueue::count_step)
      .def("senders", &PythonQueue::senders)
      .def("fill", &PythonQueue::fill)
      .def("is_idle", [](PythonQueue& queue) { return queue.queue().is_idle(); })
      .def("knows", &PythonQueue::knows)
      .def("poll", &PythonQueue::poll)
      .def("wait", &PythonQueue::wait)
      .def("finishes_within", &PythonQueue::finishes_within)
      .def("write_traces", &PythonQueue::write_traces)
      .def("leave", &PythonQueue::leave)
      .def_property_readonly("segment", &PythonQueue::segment);
}

}  // namespace
}  // namespace shoal

PYBIND11_MODULE(_core, module) {
  py::register_local_exception_translator(shoal::translate);
  shoal::bind_segment(module);
  shoal::bind_loans(module);
  shoal::bind_queue(module);
  shoal::bind_express(module);
  shoal::bind_codecs(module);
  shoal::bind_gateway(module);
  shoal::bind_gloo_threads(module);
  shoal::bind_daemon_endpoint(module);
  shoal::bind_relay(module);
  shoal::bind_tables(module);
  shoal::bind_timeline(module);
  shoal::bind_windows(module);
  shoal::bind_xla_handler(module);
  module.def("is_plain_and_real",
             [](py::handle tensor) { return shoal::view_if_plain_and_real(tensor).has_value(); });
  module.attr("MAX_LOCAL_RANKS") = shoal::kMaxLocalRanks;
  module.attr("INSTRUCTION_SET") = shoal::kernels().name;
}
