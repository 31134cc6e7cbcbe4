#include <algorithm>
#include <array>
#include <atomic>
#include <functional>
#include <numeric>
#include <random>
#include <span>
#include <thread>

#include "base/errors.h"
#include "tests/node.h"

namespace shoal::testing {
namespace {

Geometry uncrowded(int ranks) {
  Geometry geometry = tiny(ranks);
  geometry.crowded = false;
  return geometry;
}

std::optional<std::string> name_for(int round) {
  return round % 2 == 0 ? std::optional<std::string>("x") : std::nullopt;
}

// As a blocking call goes. Returns whether the lane took it.
bool call(Queue& queue, Tensor& tensor) {
  if (queue.try_express(tensor.request)) {
    return true;
  }
  REQUIRE(queue.submit_and_wait(tensor.request, at_the_latest()));
  return false;
}

// Now and then the rank is late, or does not block. Returns whether the lane took the request.
bool play_round(Node& node, int rank, int ranks, int round, std::minstd_rand& random) {
  const auto kind = static_cast<Kind>(round % 3);
  const size_t count = kind == Kind::kAllgather ? rank + 1 : 1 + (round % 40);
  Tensor tensor(kind, name_for(round), std::vector<int32_t>(count, round + rank));
  if (random() % 16 == 0) {
    std::this_thread::sleep_for(std::chrono::microseconds(random() % 40));
  }
  bool took_lane = false;
  if (random() % 16 == 0) {
    node[rank].submit(tensor.request);
    node.finish(rank, tensor);
  } else {
    took_lane = call(node[rank], tensor);
  }
  const int32_t sum = (ranks * round) + (ranks * (ranks - 1) / 2);
  const int32_t last = kind == Kind::kAllgather ? round + ranks - 1 : round;
  REQUIRE(tensor.result().back() == (kind == Kind::kAllreduce ? sum : last));
  return took_lane;
}

TEST_CASE("ranks agree on the way that each request takes, however their timing varies") {
  constexpr int kRounds = 3000;
  for (const int ranks : {1, 2, 3}) {
    Node node(uncrowded(ranks));
    std::vector<std::atomic<int>> through_lane(kRounds);
    node.on_every_rank([&](int rank) {
      std::minstd_rand random(rank + 1);
      for (int round = 0; round < kRounds; ++round) {
        through_lane[round] += play_round(node, rank, ranks, round, random) ? 1 : 0;
      }
    });
    int rounds_in_lane = 0;
    for (const auto& count : through_lane) {
      REQUIRE(count % ranks == 0);
      rounds_in_lane += count / ranks;
    }
    CHECK((ranks > 1 || rounds_in_lane > kRounds / 2));
  }
}

// Ranks differ in their rows for an allgather, and one has none.
std::vector<int32_t> input_of(Kind kind, int rank, int ranks, int round) {
  std::vector<int32_t> values(kind == Kind::kAllgather ? rank * 3 : ranks * (1 + (round % 7)));
  std::iota(values.begin(), values.end(), (1000 * rank) + round);
  return values;
}

std::vector<int32_t> expected_of(Kind kind, int rank, int ranks, int round) {
  if (kind == Kind::kBroadcast) {
    return input_of(kind, round % ranks, ranks, round);
  }
  std::vector<int32_t> expected;
  for (int peer = 0; peer < ranks; ++peer) {
    const auto input = input_of(kind, peer, ranks, round);
    std::span part(input);
    if (kind == Kind::kAlltoall || kind == Kind::kReducescatter) {
      part = part.subspan(rank * (part.size() / ranks), part.size() / ranks);
    }
    if (peer > 0 && (kind == Kind::kAllreduce || kind == Kind::kReducescatter)) {
      std::ranges::transform(expected, part, expected.begin(), std::plus());
    } else {
      expected.insert(expected.end(), part.begin(), part.end());
    }
  }
  return expected;
}

std::vector<int32_t> through_lane(Express& lane, Kind kind, int rank, int ranks, int round) {
  Tensor tensor(kind, std::nullopt, input_of(kind, rank, ranks, round));
  tensor.request.signature.root = kind == Kind::kBroadcast ? round % ranks : 0;
  const bool is_in_place = round % 2 == 0 && kind < Kind::kAllgather;
  std::vector<int32_t> output(tensor.values.size() / (kind == Kind::kReducescatter ? ranks : 1));
  if (!is_in_place) {
    tensor.request.output = reinterpret_cast<std::byte*>(output.data());
  }
  REQUIRE(lane.run(tensor.request));
  return is_in_place || kind == Kind::kAllgather ? tensor.result() : output;
}

TEST_CASE("each kind gives the right result in the lane, with more ranks than cores too") {
  constexpr std::array kKinds{Kind::kAllreduce, Kind::kBroadcast, Kind::kAllgather, Kind::kAlltoall,
                              Kind::kReducescatter};
  for (const int ranks : {2, 3, 4}) {
    Node node(uncrowded(ranks));
    node.on_every_rank([&](int rank) {
      Express patient(node.segment(), rank, /*polls=*/uint64_t{1} << 30U);
      for (int round = 0; round < 70; ++round) {
        const Kind kind = kKinds.at(round % kKinds.size());
        CHECK(through_lane(patient, kind, rank, ranks, round) ==
              expected_of(kind, rank, ranks, round));
      }
    });
  }
}

TEST_CASE("the lane leaves a mismatch to the queue") {
  Node node(uncrowded(2));
  node.on_every_rank([&](int rank) {
    for (int round = 0; round < 500; ++round) {
      Tensor tensor = sum_of(name_for(round), 1 + rank, 1);
      REQUIRE_FALSE(call(node[rank], tensor));
      REQUIRE_THROWS_AS(tensor.request.throw_if_failed(), Mismatch);
    }
  });
}

}  // namespace
}  // namespace shoal::testing
