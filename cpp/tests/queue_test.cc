#include <algorithm>
#include <deque>
#include <random>
#include <stdexcept>

#include "base/errors.h"
#include "queue/stalls.h"
#include "segment/node_lock.h"
#include "tests/node.h"

namespace shoal::testing {
namespace {

using Values = std::vector<int32_t>;
constexpr size_t kStreamed = 1000;

// One collective that every rank can derive, with its answer, from a seed.
class Scenario {
 public:
  Scenario(unsigned seed, int ranks) : seed_(seed), ranks_(ranks) {
    std::mt19937 random(seed);
    kind_ = static_cast<Kind>(random() % 3);
    root_ = kind_ == Kind::kBroadcast ? static_cast<int>(random() % ranks) : 0;
    count_ = random() % (random() % 2 == 0 ? 40 : 700);
  }

  Tensor& add_to(std::deque<Tensor>& tensors, const std::string& name, int rank) const {
    tensors.emplace_back(kind_, name, input(rank)).request.signature.root = root_;
    return tensors.back();
  }

  [[nodiscard]] Values expected() const {
    if (kind_ == Kind::kBroadcast) {
      return input(root_);
    }
    Values result = input(0);
    for (int rank = 1; rank < ranks_; ++rank) {
      const Values next = input(rank);
      if (kind_ == Kind::kAllgather) {
        result.insert(result.end(), next.begin(), next.end());
      } else {
        std::ranges::transform(result, next, result.begin(), std::plus{});
      }
    }
    return result;
  }

 private:
  [[nodiscard]] Values input(int rank) const {
    std::minstd_rand random((seed_ * 8) + rank + 1);
    Values values(kind_ == Kind::kAllgather ? random() % (count_ + 1) : count_);
    std::ranges::generate(values, [&] { return static_cast<int32_t>(random() % 100'000); });
    return values;
  }

  unsigned seed_;
  int ranks_;
  Kind kind_;
  int root_;
  size_t count_;
};

void run_random_batch(Node& node, int rank, unsigned batch, const std::string& prefix) {
  constexpr unsigned kRequests = 7;
  std::vector<unsigned> order(kRequests);
  std::iota(order.begin(), order.end(), 0);
  std::mt19937 random((batch * 8) + rank);
  std::ranges::shuffle(order, random);
  const auto scenario = [&](unsigned index) {
    return Scenario((batch * kRequests) + index, node.segment().ranks());
  };
  std::deque<Tensor> tensors;
  for (const unsigned index : order) {
    Request& request =
        scenario(index).add_to(tensors, prefix + std::to_string(index), rank).request;
    if (index == order.back()) {
      node[rank].submit_and_wait(request, at_the_latest());
    } else {
      node[rank].submit(request);
    }
  }
  for (size_t i = 0; i < kRequests; ++i) {
    if (random() % 3 == 0) {
      node[rank].poll(tensors[i].request);
    }
    CHECK(node.finish(rank, tensors[i]) == scenario(order[i]).expected());
  }
}

TEST_CASE("requests in any order give the reference result") {
  for (int ranks = 1; ranks <= 5; ++ranks) {
    Geometry geometry = tiny(ranks);
    geometry.crowded = ranks != 2;
    Node node(geometry);
    node.on_every_rank([&](int rank) {
      for (unsigned batch = 0; batch < 150; ++batch) {
        run_random_batch(node, rank, batch, "t");
      }
    });
  }
}

TEST_CASE("two threads of each rank can share its queue") {
  Node node(tiny(3));
  node.on_every_rank([&](int rank) {
    const auto run = [&](const std::string& prefix) {
      for (unsigned batch = 0; batch < 100; ++batch) {
        run_random_batch(node, rank, batch, prefix);
      }
    };
    const std::jthread other(run, "other");
    run("main");
  });
}

TEST_CASE("a rank that never waits still serves its peers") {
  Tensor ours = sum_of("x", kStreamed, 1);
  Tensor theirs = sum_of("x", kStreamed, 2);
  Node node(tiny(2));
  node[1].submit(theirs.request);
  node[0].submit(ours.request);
  CHECK(node.finish(0, ours) == Values(kStreamed, 3));
}

TEST_CASE("ready requests of one kind fuse up to the threshold") {
  Geometry geometry = tiny(1);
  geometry.fusion_bytes = 100;
  std::deque<Tensor> tensors;
  Node node(geometry);
  for (const Kind kind : {Kind::kAllreduce, Kind::kAllgather, Kind::kAllreduce, Kind::kAllreduce}) {
    node[0].submit(tensors.emplace_back(kind, std::nullopt, Values(10)).request);
  }
  node.finish(0, tensors.back());
  CHECK(node.segment().record(0).plan_length == 2);
  CHECK(node.segment().record(2).plan_length == 1);
  CHECK(node.segment().record(3).plan_length == 1);
}

TEST_CASE("a mismatch fails on every rank and leaves the queue usable") {
  Node node(tiny(3));
  node.on_every_rank([&](int rank) {
    Tensor uneven = sum_of("x", rank == 2 ? kStreamed : 4, 1);
    node[rank].submit(uneven.request);
    CHECK_THROWS_WITH_AS(
        node.finish(rank, uneven),
        "ranks disagree about allreduce \"x\": shape is (4,) on rank 0 but (1000,) on rank 2",
        Mismatch);
    Tensor even = sum_of("x", kStreamed, 1);
    node[rank].submit(even.request);
    CHECK(node.finish(rank, even) == Values(kStreamed, 3));
  });
}

TEST_CASE("a name in flight and a full table are refused") {
  std::deque<Tensor> tensors;
  Node node(tiny(2));
  const auto submit = [&](int rank, const std::string& name) -> Tensor& {
    node[rank].submit(tensors.emplace_back(Kind::kAllreduce, name, Values{1}).request);
    return tensors.back();
  };
  submit(0, "0");
  CHECK_THROWS_AS(submit(0, "0"), std::invalid_argument);
  for (uint32_t i = 1; i < node.segment().geometry().max_in_flight; ++i) {
    submit(0, std::to_string(i));
  }
  CHECK_THROWS_AS(submit(0, "one too many"), QueueFull);
  CHECK(node.finish(1, submit(1, "3")) == Values{2});
  submit(0, "one too many");
}

TEST_CASE("a withdrawn request leaves no trace") {
  Tensor regretted = sum_of(std::nullopt, 7, 100);
  Tensor first = sum_of(std::nullopt, 2, 1);
  Tensor second = sum_of(std::nullopt, 2, 2);
  Tensor third = sum_of(std::nullopt, 2, 4);
  Node node(tiny(3));
  CHECK_FALSE(node[0].submit_and_wait(regretted.request, soon()));
  node[1].submit(second.request);
  CHECK(node[0].withdraw(regretted.request));
  node[0].submit(first.request);
  node[2].submit(third.request);
  CHECK_FALSE(node[0].withdraw(first.request));
  CHECK(node.finish(0, first) == Values{7, 7});
}

TEST_CASE("a rank may leave as soon as it has its last result") {
  for (size_t round = 0; round < 100; ++round) {
    const size_t count = round % 2 == 0 ? 3 : kStreamed;
    Node node(tiny(4));
    node.on_every_rank([&](int rank) {
      Tensor tensor = sum_of("last", count, 1);
      node[rank].submit(tensor.request);
      CHECK(node.finish(rank, tensor) == Values(count, 4));
      node[rank].leave();
    });
  }
}

TEST_CASE("an abort at any moment ends every wait, and frees the memory for reuse") {
  for (int round = 0; round < 60; ++round) {
    Node node(tiny(3));
    const std::jthread daemon([&] {
      std::this_thread::sleep_for(std::chrono::microseconds(50 * round));
      node.segment().abort(AbortCause::kRankDied, 1);
    });
    node.on_every_rank([&](int rank) {
      const auto train = [&] {
        while (true) {
          Tensor tensor = sum_of("x", kStreamed, 1);
          node[rank].submit(tensor.request);
          const Values result = node.finish(rank, tensor);
          CHECK(result == Values(kStreamed, 3));
        }
      };
      CHECK_THROWS_WITH_AS(train(), doctest::Contains("rank 1 has died"), PeerLost);
    });
  }
}

TEST_CASE("a rank that died holding the lock is named, and an abort gets past it") {
  Tensor tensor = sum_of("x", 1, 1);
  Node node(tiny(2));
  const NodeLock dead(node.segment(), 1);
  const std::jthread daemon([&] {
    CHECK(find_stalls(node.segment()).at(0).missing_ranks == std::vector{1});
    node.segment().abort(AbortCause::kRankDied, 1);
  });
  CHECK_THROWS_AS(node[0].submit(tensor.request), PeerLost);
}

TEST_CASE("stalls name the request and the missing ranks") {
  Tensor tensor = sum_of(std::string(188, 'a') + "\u00e9\u00e9", 1, 1);
  Node node(tiny(3));
  CHECK(find_stalls(node.segment()).empty());
  node[1].submit(tensor.request);
  const auto stalls = find_stalls(node.segment());
  REQUIRE(stalls.size() == 1);
  CHECK(stalls[0].what == "allreduce \"" + std::string(187, 'a') + "...\"");
  CHECK(stalls[0].missing_ranks == std::vector{0, 2});
}

}  // namespace
}  // namespace shoal::testing
