#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include "request/request.h"
#include "trace/timeline.h"

namespace shoal {

// The process's timeline, or null. The GIL guards it.
std::shared_ptr<Timeline>& current_timeline();

// A request's spans. The outer one begins at once, so that a request which hangs is seen.
class RequestTrace {
 public:
  RequestTrace(std::shared_ptr<Timeline> timeline, Request& request, int64_t handle);
  ~RequestTrace();
  RequestTrace(const RequestTrace&) = delete;
  RequestTrace& operator=(const RequestTrace&) = delete;
  RequestTrace(RequestTrace&&) = delete;
  RequestTrace& operator=(RequestTrace&&) = delete;

 private:
  std::shared_ptr<Timeline> timeline_;
  const Request& request_;
  uint64_t thread_ = Timeline::this_thread();
  Clock::time_point submitted_at_ = Clock::now();
  std::string_view kind_;
  std::string name_;
};

}  // namespace shoal
