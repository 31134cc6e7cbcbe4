#include "bindings/tracing.h"

#include <utility>
#include <vector>

#include "bindings/fast_call.h"
#include "bindings/parts.h"

namespace py = pybind11;

namespace shoal {
namespace {

std::string_view bytes_in(PyObject* bytes) {
  return {PyBytes_AS_STRING(bytes), static_cast<size_t>(PyBytes_GET_SIZE(bytes))};
}

// It runs between layers, where the caches are cold and pybind11's dispatch takes microseconds.
PyObject* switch_activity(PyObject* /*module*/, PyObject* const* arguments, Py_ssize_t count) {
  return result_or_exception([&] {
    if (count != 3 || PyBytes_CheckExact(arguments[0]) == 0 ||
        PyBytes_CheckExact(arguments[2]) == 0) {
      throw py::type_error("expected bytes, a bool and bytes");
    }
    if (const auto& timeline = current_timeline()) {
      timeline->switch_rows(bytes_in(arguments[0]), arguments[1] == Py_True,
                            bytes_in(arguments[2]));
    }
    return py::none();
  });
}

}  // namespace

std::shared_ptr<Timeline>& current_timeline() {
  // Never destroyed: a forked child has no writer to join.
  static auto* timeline = new std::shared_ptr<Timeline>;
  return *timeline;
}

RequestTrace::RequestTrace(std::shared_ptr<Timeline> timeline, Request& request, int64_t handle)
    : timeline_(std::move(timeline)),
      request_(request),
      kind_(name_of(request.signature.kind)),
      name_(request.name ? *request.name : "noname." + std::to_string(handle)) {
  request.is_timed = true;
  timeline_->begin_request(kind_, name_, thread_, submitted_at_);
}

RequestTrace::~RequestTrace() {
  if (request_.finished() && request_.finished_at != Clock::time_point()) {
    timeline_->end_request(
        kind_, name_, thread_,
        {.submitted_at = submitted_at_, .started_at = request_.started_at, .fused = request_.fused},
        request_.finished_at);
  } else {
    timeline_->end_request(kind_, name_, thread_, {}, Clock::now());
  }
}

void bind_timeline(py::module_& module) {
  module.def("start_timeline",
             [](int descriptor, bool ends_as_json, bool marks_plans, std::string path) {
               current_timeline() = std::make_shared<Timeline>(
                   descriptor, Timeline::Options{ends_as_json, marks_plans, std::move(path)});
             });
  module.def("stop_timeline", [] {
    if (const auto timeline = std::exchange(current_timeline(), nullptr)) {
      timeline->close();
    }
  });
  module.def("note_in_timeline", [](std::string_view name, std::string_view arguments) {
    if (const auto& timeline = current_timeline()) {
      timeline->note(name, arguments);
    }
  });
  // In a forked child.
  module.def("disown_timeline", [] {
    static auto* disowned = new std::vector<std::shared_ptr<Timeline>>;
    disowned->push_back(std::exchange(current_timeline(), nullptr));
  });
  module.def("begin_activity", [](std::string_view row, std::string_view activity) {
    if (const auto& timeline = current_timeline()) {
      timeline->begin(row, activity, Timeline::this_thread(), Clock::now());
    }
  });
  static PyMethodDef switching{
      "switch_activity",
      reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(switch_activity)), METH_FASTCALL,
      nullptr};
  module.attr("switch_activity") = owned(PyCFunction_New(&switching, nullptr));
  module.def("end_activity", [](std::string_view row) {
    if (const auto& timeline = current_timeline()) {
      timeline->end(row, Timeline::this_thread(), Clock::now());
    }
  });
}

}  // namespace shoal
