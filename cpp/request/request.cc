#include "request/request.h"

#include <bit>
#include <charconv>
#include <cmath>
#include <new>

#include "base/errors.h"

namespace shoal {
namespace {

std::string text_of(double value) {
  std::array<char, 32> digits{};
  return {digits.data(), std::to_chars(digits.begin(), digits.end(), value).ptr};
}

}  // namespace

std::string_view name_of(Kind kind) {
  constexpr std::array kNames{"allreduce",
                              "broadcast",
                              "allgather",
                              "barrier",
                              "neighbor_allreduce",
                              "neighbor_allgather",
                              "hierarchical_neighbor_allreduce",
                              "pair_gossip",
                              "window transfer",
                              "alltoall",
                              "reducescatter",
                              "send",
                              "table request",
                              "join"};
  return kNames.at(static_cast<size_t>(kind));
}

std::string Shape::text() const {
  std::string text = "(";
  for (size_t i = 0; i < std::min(dimensions_, kShown); ++i) {
    text += i == 0 ? "" : ", ";
    text += shown_.at(i) == kAny ? "*" : std::to_string(shown_.at(i));
  }
  if (dimensions_ > kShown) {
    text += ", and " + std::to_string(dimensions_ - kShown) + " more with checksum " +
            std::to_string(digest() % 1'000'000);
  }
  return text + (dimensions_ == 1 ? ",)" : ")");
}

uint64_t Signature::digest() const {
  const uint64_t codes = static_cast<uint64_t>(kind) | static_cast<uint64_t>(dtype) << 8U |
                         static_cast<uint64_t>(op) << 16U | static_cast<uint64_t>(root) << 32U;
  return Digest{}
      .add(codes)
      .add(std::bit_cast<uint64_t>(prescale))
      .add(std::bit_cast<uint64_t>(postscale))
      .add(shape.digest())
      .add(alias.view())
      .low;
}

size_t set_shape(Signature& signature, std::span<const int64_t> shape) {
  size_t rows = 0;
  if (signature.kind == Kind::kAllgather || signature.kind == Kind::kNeighborAllgather ||
      signature.kind == Kind::kAlltoall) {
    rows = shape.empty() ? 1 : static_cast<size_t>(shape.front());
    shape = shape.subspan(shape.empty() ? 0 : 1);
    signature.shape.append(Shape::kAny);
  }
  for (const int64_t extent : shape) {
    signature.shape.append(extent);
  }
  return rows;
}

void validate(const Signature& signature, int job_ranks) {
  if (is_complex(signature.dtype) &&
      (signature.op == ReduceOp::kMin || signature.op == ReduceOp::kMax)) {
    throw UnsupportedOp("complex numbers have no Min or Max");
  }
  if (!std::isfinite(signature.prescale) || !std::isfinite(signature.postscale)) {
    throw std::invalid_argument("prescale_factor and postscale_factor must be finite");
  }
  if (signature.root < 0 || signature.root >= job_ranks) {
    throw std::invalid_argument("root_rank is " + std::to_string(signature.root) +
                                ", but the job has ranks 0 to " + std::to_string(job_ranks - 1));
  }
}

Properties properties_of(const Signature& signature) {
  const std::string_view alias = signature.alias.view();
  return {std::string(name_of(signature.kind)),
          std::string(alias.empty() ? info(signature.dtype).name : alias),
          signature.shape.text(),
          std::string(name_of(signature.op)),
          std::to_string(signature.root),
          text_of(signature.prescale),
          text_of(signature.postscale)};
}

std::string describe_mismatch(const std::string& request, const Properties& first, int first_rank,
                              const Properties& second, int second_rank) {
  constexpr std::array kNames{"operation", "dtype",           "shape",           "op",
                              "root_rank", "prescale_factor", "postscale_factor"};
  size_t at = 0;
  while (at + 1 < first.size() && first.at(at) == second.at(at)) {
    ++at;
  }
  return "ranks disagree about " + request + ": " + kNames.at(at) + " is " + first.at(at) +
         " on rank " + std::to_string(first_rank) + " but " + second.at(at) + " on rank " +
         std::to_string(second_rank);
}

void Request::throw_if_failed() const {
  switch (status.load()) {
    case Status::kMismatch:
      throw Mismatch(failure);
    case Status::kAborted:
      throw PeerLost(failure);
    case Status::kOutOfMemory:
      throw std::bad_alloc();
    case Status::kPending:
    case Status::kDone:
      break;
  }
}

std::string Request::describe() const { return describe_request(signature.kind, name, number); }

std::invalid_argument name_in_flight(const Request& request) {
  return std::invalid_argument(request.describe() +
                               " is still in flight; synchronize it, or use another name");
}

std::string describe_request(Kind kind, std::optional<std::string_view> name, uint64_t number) {
  const std::string operation(name_of(kind));
  if (name) {
    return operation + " \"" + std::string(*name) + "\"";
  }
  return (kind == Kind::kBarrier ? "" : "unnamed ") + operation +
         (number == 0 ? "" : " #" + std::to_string(number));
}

}  // namespace shoal
