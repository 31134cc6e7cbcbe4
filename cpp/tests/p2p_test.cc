#include <deque>
#include <random>

#include "base/errors.h"
#include "p2p/messenger.h"
#include "tests/node.h"
#include "windows/ledger.h"

namespace shoal::testing {
namespace {

constexpr size_t kPerChunk = kP2pChunkBytes / sizeof(int32_t);

// Little enough that senders are held back all the time.
Geometry tight(int ranks, bool crowded) {
  Geometry geometry = tiny(ranks);
  geometry.crowded = crowded;
  geometry.p2p_bytes = 2 * kP2pChunkBytes;
  geometry.heap_bytes = 64 * kP2pChunkBytes;
  return geometry;
}

// Sends the tensor to `to`, and adds what `from` sends to it, in place.
Messenger::Spec pass_on(const Tensor& tensor, int own, int to, int from) {
  const Request& request = tensor.request;
  Round round{.messages = {},
              .inputs = {},
              .mode = Round::Mode::kMix,
              .output = request.output,
              .output_bytes = request.bytes};
  Outgoing& message = round.messages.emplace_back();
  message.data = request.input;
  message.bytes = request.bytes;
  message.recipients = {{.rank = own}, {.rank = to}};
  round.inputs.emplace_back().rank = own;
  round.inputs.emplace_back().rank = from;
  return {.rounds = {round}, .channel = "test"};
}

TEST_CASE("operations finish in any order, however little room their chunks have") {
  constexpr int kRanks = 3;
  for (const bool crowded : {false, true}) {
    Node node(tight(kRanks, crowded));
    node.on_every_rank([&](int rank) {
      Messenger messenger(node[rank], rank, -1);
      std::mt19937 own_choice(rank);
      const int before = (rank + kRanks - 1) % kRanks;
      for (int round = 0; round < 4; ++round) {
        std::vector<int> numbers{0, 1, 2, 3, 4, 5};
        std::ranges::shuffle(numbers, own_choice);
        std::deque<Tensor> tensors;
        for (const int number : numbers) {
          const size_t count = (number * kPerChunk) + (round * number % 3);
          tensors.emplace_back(Kind::kNeighborAllreduce, std::to_string(number),
                               std::vector<int32_t>(count, rank * rank));
          messenger.submit(tensors.back().request,
                           pass_on(tensors.back(), rank, (rank + 1) % kRanks, before));
        }
        for (; !tensors.empty(); tensors.pop_back()) {
          REQUIRE(messenger.wait(tensors.back().request, at_the_latest()));
          const auto result = tensors.back().result();
          CHECK(std::ranges::count(result, (rank * rank) + (before * before)) ==
                std::ssize(result));
        }
      }
    });
  }
}

TEST_CASE("an operation fails only if a rank that has left owes it something") {
  Node node(tight(2, true));
  Messenger first(node[0], 0, -1);
  Messenger second(node[1], 1, -1);
  Tensor sent = sum_of("sent", 3, 1);
  first.submit(sent.request, pass_on(sent, 0, 1, 1));
  first.leave();
  node.segment().abort(AbortCause::kRankLeft, 0);
  node.segment().note_departure(0);

  Tensor received = sum_of("sent", 3, 2);
  REQUIRE(second.submit_and_wait(received.request, pass_on(received, 1, 0, 0), at_the_latest()));
  CHECK(received.result() == std::vector{3, 3, 3});
  Tensor owed = sum_of("owed", 3, 2);
  REQUIRE(second.submit_and_wait(owed.request, pass_on(owed, 1, 0, 0), at_the_latest()));
  CHECK_THROWS_AS(owed.request.throw_if_failed(), PeerLost);
}

TEST_CASE("a window's lock excludes, and passes on when its holder has left") {
  const Node node(tiny(2));
  std::array<Ledger::Account, 2> accounts{};
  const Ledger ledger(reinterpret_cast<std::byte*>(accounts.data()), accounts.size());
  int count = 0;
  const auto add = [&](int rank) {
    for (int turn = 0; turn < 500; ++turn) {
      REQUIRE(ledger.lock(1, Ledger::kMutex, rank, node.segment(), at_the_latest()));
      ++count;
      ledger.unlock(1, Ledger::kMutex);
    }
  };
  {
    const std::jthread other(add, 1);
    add(0);
  }
  CHECK(count == 1000);
  REQUIRE(ledger.try_lock(1, Ledger::kMutex, 1, node.segment()));
  CHECK_FALSE(ledger.lock(1, Ledger::kMutex, 0, node.segment(), soon()));
  node.segment().note_departure(1);
  CHECK(ledger.try_lock(1, Ledger::kMutex, 0, node.segment()));
}

}  // namespace
}  // namespace shoal::testing
