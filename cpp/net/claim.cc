#include "net/claim.h"

#include <algorithm>
#include <utility>

#include "kernels/kernels.h"
#include "queue/descriptions.h"

namespace shoal {
namespace {

// False if the ranks agree.
bool find_refusal(std::span<Claim> parts) {
  Claim& first = parts.front();
  const auto refused = std::ranges::find(parts, Route::kMismatch, &Claim::route);
  const auto other = std::ranges::find_if(parts, [&](const Claim& part) {
    return part.submission.summary.signature != first.submission.summary.signature;
  });
  if (refused != parts.end()) {
    first.payload = std::string(refused->payload);
  } else if (other != parts.end()) {
    first.payload =
        describe_mismatch(describe(first.submission), properties_of(first.submission.signature),
                          first.rank, properties_of(other->submission.signature), other->rank);
  }
  return refused != parts.end() || other != parts.end();
}

void reduce_payloads(std::span<Claim> parts) {
  Claim& first = parts.front();
  std::vector<const std::byte*> sources;
  for (const Claim& part : parts) {
    if (part.payload.size() != first.payload.size()) {
      throw std::invalid_argument("another node has sent data of the wrong length");
    }
    sources.push_back(reinterpret_cast<const std::byte*>(part.payload.data()));
  }
  auto* output = reinterpret_cast<std::byte*>(first.payload.data());
  kernels().reduce({.dtype = first.submission.signature.dtype,
                    .op = first.submission.signature.op,
                    .sources = sources,
                    .outputs = {&output, 1},
                    .bytes = first.payload.size()});
}

}  // namespace

Claim Claim::read(RecordReader& reader) {
  Claim claim;
  reader.read(claim.key, claim.submission, claim.rank, claim.route, claim.rows, claim.openers,
              claim.sizes, claim.payload);
  return claim;
}

Claim Claim::join(std::span<Claim> parts) {
  Claim& all = parts.front();
  if (find_refusal(parts)) {
    all.route = Route::kMismatch;
    return std::move(all);
  }
  for (const Claim& part : parts.subspan(1)) {
    // An opening by a worker's engine is of no use to the daemons'.
    all.openers =
        (all.route >= part.route ? all.openers : 0) | (part.route >= all.route ? part.openers : 0);
    all.route = common_route(all.submission.signature.kind, all.route, part.route);
    all.rows += part.rows;
    if (!all.reduces()) {
      all.sizes.insert(all.sizes.end(), part.sizes.begin(), part.sizes.end());
      all.payload += part.payload;
    }
  }
  if (all.route == Route::kEager && all.payload.size() > kMostPayloadBytes) {
    all.route = Route::kStreamed;
  }
  if (all.route != Route::kEager) {
    all.payload.clear();
  } else if (all.reduces() && parts.size() > 1) {
    reduce_payloads(parts);
  }
  return std::move(all);
}

}  // namespace shoal
