#include "bindings/tracing.h"

#include <algorithm>
#include <cctype>
#include <utility>
#include <vector>

#include "bindings/parts.h"

namespace py = pybind11;

namespace shoal {

std::shared_ptr<Timeline>& current_timeline() {
  // Never destroyed: a forked child has no writer to join.
  static auto* timeline = new std::shared_ptr<Timeline>;
  return *timeline;
}

RequestTrace::RequestTrace(std::shared_ptr<Timeline> timeline, Request& request, int64_t handle)
    : timeline_(std::move(timeline)),
      request_(request),
      row_(name_of(request.signature.kind)),
      operation_(row_) {
  std::ranges::replace(row_, '_', '.');
  row_ += "." + request.name.value_or("noname." + std::to_string(handle));
  std::ranges::transform(operation_, operation_.begin(), [](char c) { return std::toupper(c); });
  request.is_timed = true;
  timeline_->begin(row_, "ENQUEUE_" + operation_, thread_, submitted_at_);
}

RequestTrace::~RequestTrace() {
  const bool has_run = request_.finished() && request_.finished_at != Clock::time_point();
  if (has_run) {
    timeline_->add_run(
        row_, operation_,
        {.submitted_at = submitted_at_, .started_at = request_.started_at, .fused = request_.fused},
        request_.finished_at);
  }
  timeline_->end(row_, thread_, has_run ? request_.finished_at : Clock::now());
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
  module.def("switch_activity", [](const py::list& rows, bool ends, std::string_view next) {
    const auto& timeline = current_timeline();
    const auto now = Clock::now();
    for (size_t i = 0; timeline && i < rows.size(); ++i) {
      const auto row = rows[i].cast<std::string>();
      if (ends) {
        timeline->end(row, Timeline::this_thread(), now);
      }
      if (!next.empty()) {
        timeline->begin(row, next, Timeline::this_thread(), now);
      }
    }
  });
  module.def("end_activity", [](std::string_view row) {
    if (const auto& timeline = current_timeline()) {
      timeline->end(row, Timeline::this_thread(), Clock::now());
    }
  });
}

}  // namespace shoal
