#include "transfers/exchange.h"

#include <algorithm>
#include <cstring>

namespace shoal {

void contribute_shares(const Plan& plan) {
  for (size_t request = 0; request < plan.requests.size(); ++request) {
    size_t start = 0;
    for (size_t rank = 0; rank < plan.me; ++rank) {
      start += plan.submission(request, rank).summary.bytes;
    }
    const Window& window = plan.window(request);
    const size_t from = std::max(start, window.offset);
    const size_t to = std::min(start + plan.submission(request, plan.me).summary.bytes,
                               window.offset + window.bytes);
    if (from < to) {
      std::memcpy(plan.segment.exchange() + window.in_exchange + (from - window.offset),
                  plan.requests[request]->input + (from - start), to - from);
    }
  }
}

void deliver(const Plan& plan) {
  for (size_t index = 0; index < plan.requests.size(); ++index) {
    Request& request = *plan.requests[index];
    const Window& window = plan.window(index);
    if (request.signature.kind == Kind::kAllgather && request.gathered.size() == 0) {
      request.gathered = Block(window.total_bytes);
      request.gathered_rows = window.total_rows;
      request.output = request.gathered.data();
    }
    if (window.bytes == 0 || request.output == nullptr) {
      continue;
    }
    const std::byte* source = plan.segment.exchange() + window.in_exchange;
    std::byte* output = request.output + window.offset;
    if (request.signature.kind == Kind::kAllreduce) {
      Reduction scaling = final_scaling(request.signature, plan.segment.geometry());
      scaling.sources = {&source, 1};
      scaling.outputs = {&output, 1};
      scaling.bytes = window.bytes;
      kernels().reduce(scaling);
    } else {
      std::memcpy(output, source, window.bytes);
    }
  }
}

std::string refusal(const Plan& plan, size_t request) {
  const Window& window = plan.window(request);
  return {reinterpret_cast<const char*>(plan.segment.exchange() + window.in_exchange),
          window.bytes};
}

}  // namespace shoal
