#include <atomic>
#include <random>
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

// As a blocking call goes. Returns whether the lane took it.
bool call(Queue& queue, Tensor& tensor) {
  if (queue.try_express(tensor.request)) {
    return true;
  }
  REQUIRE(queue.submit_and_wait(tensor.request, at_the_latest()));
  return false;
}

TEST_CASE("ranks agree on the way that each request takes, however their timing varies") {
  constexpr int kRounds = 3000;
  for (const int ranks : {1, 2, 3}) {
    Node node(uncrowded(ranks));
    std::vector<std::atomic<int>> through_lane(kRounds);
    node.on_every_rank([&](int rank) {
      std::minstd_rand random(rank + 1);
      for (int round = 0; round < kRounds; ++round) {
        const auto kind = static_cast<Kind>(round % 3);
        const auto name = round % 2 == 0 ? std::optional<std::string>("x") : std::nullopt;
        const size_t count = kind == Kind::kAllgather ? rank + 1 : 1 + (round % 40);
        Tensor tensor(kind, name, std::vector<int32_t>(count, round + rank));
        if (random() % 16 == 0) {
          std::this_thread::sleep_for(std::chrono::microseconds(random() % 40));
        }
        if (random() % 16 == 0) {
          node[rank].submit(tensor.request);
          node.finish(rank, tensor);
        } else if (call(node[rank], tensor)) {
          ++through_lane[round];
        }
        const int32_t sum = (ranks * round) + (ranks * (ranks - 1) / 2);
        const int32_t last = kind == Kind::kAllgather ? round + ranks - 1 : round;
        REQUIRE(tensor.result().back() == (kind == Kind::kAllreduce ? sum : last));
      }
    });
    for (const auto& count : through_lane) {
      REQUIRE(count % ranks == 0);
    }
    CHECK((ranks > 1 || std::ranges::count(through_lane, 1) > kRounds / 2));
  }
}

TEST_CASE("the lane leaves a mismatch to the queue") {
  Node node(uncrowded(2));
  node.on_every_rank([&](int rank) {
    for (int round = 0; round < 500; ++round) {
      Tensor tensor = sum_of(std::nullopt, 1 + rank, 1);
      REQUIRE_FALSE(call(node[rank], tensor));
      REQUIRE_THROWS_AS(tensor.request.throw_if_failed(), Mismatch);
    }
  });
}

}  // namespace
}  // namespace shoal::testing
