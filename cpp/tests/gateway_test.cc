#include <poll.h>
#include <sys/eventfd.h>

#include <cstring>
#include <stdexcept>

#include "base/errors.h"
#include "tests/node.h"

namespace shoal::testing {
namespace {

using Values = std::vector<int32_t>;
constexpr size_t kExchangeBytes = 512;

// Two of a job's three ranks. The test plays their daemon.
struct Spanning {
  static Geometry geometry() {
    Geometry shape = tiny(2);
    shape.job_ranks = 3;
    shape.exchange_bytes = kExchangeBytes;
    return shape;
  }

  Spanning() = default;
  ~Spanning() {
    node[0].leave();
    node[1].leave();
    close(doorbell);
  }
  Spanning(const Spanning&) = delete;
  Spanning& operator=(const Spanning&) = delete;
  Spanning(Spanning&&) = delete;
  Spanning& operator=(Spanning&&) = delete;

  Matched match(Tensor& first, Tensor& second) {
    REQUIRE(gateway.take_matched().empty());
    node[0].submit(first.request);
    node[1].submit(second.request);
    pollfd ring{.fd = doorbell, .events = POLLIN, .revents = 0};
    REQUIRE(poll(&ring, 1, 0) == 1);
    return gateway.take_matched().at(0);
  }

  void run(Route route, const Matched& matched, const Window& window) const {
    const Gateway::Instruction instruction{&matched, window};
    gateway.wait_until_run(gateway.append(route, {&instruction, 1}));
  }

  [[nodiscard]] std::span<int32_t> exchange(size_t bytes) const {
    return {reinterpret_cast<int32_t*>(node.segment().exchange()), bytes / sizeof(int32_t)};
  }

  int doorbell = eventfd(0, EFD_NONBLOCK);
  Node node{geometry(), doorbell};
  Gateway gateway = node.gateway();
};

}  // namespace

TEST_CASE_FIXTURE(Spanning, "a small request arrives reduced, and waits for the daemon's result") {
  Tensor first = sum_of("small", 2, 1);
  Tensor second = sum_of("small", 2, 2);
  const Matched matched = match(first, second);
  Values sent(2);
  REQUIRE(matched.payload.size() == 8);
  std::memcpy(sent.data(), matched.payload.data(), 8);
  CHECK(sent == Values{3, 3});
  CHECK_FALSE(node[0].wait(first.request, soon()));
  std::ranges::fill(exchange(8), 7);
  run(Route::kDeliver, matched, {.bytes = 8, .total_bytes = 8, .finishes = true});
  CHECK(node.finish(0, first) == Values{7, 7});
  CHECK(node.finish(1, second) == Values{7, 7});
}

TEST_CASE_FIXTURE(Spanning, "a large request passes through the exchange in rounds") {
  constexpr size_t kCount = 1000;
  Tensor first = sum_of("large", kCount, 1);
  Tensor second = sum_of("large", kCount, 2);
  const Matched matched = match(first, second);
  for (size_t offset = 0; offset < matched.bytes; offset += kExchangeBytes) {
    const Window window{.offset = offset,
                        .bytes = std::min(kExchangeBytes, matched.bytes - offset)};
    run(Route::kContribute, matched, window);
    for (int32_t& value : exchange(window.bytes)) {
      value += 10;
    }
    run(Route::kDeliver, matched, window);
  }
  run(Route::kDeliver, matched, {.finishes = true});
  CHECK(node.finish(0, first) == Values(kCount, 13));
  CHECK(node.finish(1, second) == Values(kCount, 13));
}

TEST_CASE_FIXTURE(Spanning, "a window out of bounds is refused, and an abort ends the waits") {
  Tensor first = sum_of("large", 1000, 1);
  Tensor second = sum_of("large", 1000, 2);
  const Matched matched = match(first, second);
  for (const Window& window :
       {Window{.offset = 3999, .bytes = 4}, Window{.bytes = 4, .in_exchange = kExchangeBytes},
        Window{.offset = ~uint64_t{0}, .bytes = 4}}) {
    CHECK_THROWS_AS(run(Route::kDeliver, matched, window), std::invalid_argument);
  }
  const std::jthread aborter([&] { node.segment().abort(AbortCause::kRankDied, 2); });
  CHECK_THROWS_AS(gateway.wait_until_run(1), PeerLost);
  CHECK_THROWS_AS(node.finish(0, first), PeerLost);
  CHECK_THROWS_AS(node.finish(1, second), PeerLost);
}

TEST_CASE_FIXTURE(Spanning, "a lent request outlasts an abort until its engine has let go") {
  Tensor done = sum_of("done", 1000, 1);
  Tensor cut = sum_of("cut", 1000, 1);
  Tensor others_done = sum_of("done", 1000, 2);
  Tensor others_cut = sum_of("cut", 1000, 2);
  run(Route::kLent, match(done, others_done), {});
  run(Route::kLent, match(cut, others_cut), {});
  Loans& loans = node[0].loans();
  const auto combine = [&](const Request& request) {
    const std::array sources{request.input, request.input, request.input};
    loans.combine(request.signature, sources, request.output, request.bytes);
  };
  const auto take = [&] { return std::get<Loans::Loan>(loans.take(true).value()).input.data(); };
  REQUIRE(take() == done.request.input);
  combine(done.request);
  const std::jthread engine([&] { loans.give_back(); });
  CHECK(node.finish(0, done) == Values(1000, 3));

  REQUIRE(take() == cut.request.input);
  node.segment().abort(AbortCause::kRankDied, 2);
  CHECK_FALSE(node[0].wait(cut.request, soon()));
  CHECK(node.segment().rank(0).loan_steps % 2 == 1);
  CHECK(loans.close());
  loans.recall();
  CHECK_THROWS_AS(node.finish(0, cut), PeerLost);
  CHECK_THROWS_AS(combine(cut.request), PeerLost);
  CHECK(node.segment().rank(0).loans_finished == 1);
}

}  // namespace shoal::testing
