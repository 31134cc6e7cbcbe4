#include <doctest/doctest.h>

#include <algorithm>
#include <array>
#include <deque>
#include <map>
#include <memory>
#include <numeric>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include "net/link.h"
#include "net/sequencer.h"

namespace shoal {
namespace {

Claim claim_of(int node, const std::string& name, Kind kind = Kind::kAllreduce,
               Route route = Route::kEager, DType dtype = DType::kInt32) {
  Claim claim{.key = Digest{}.add(name),
              .rank = 2 * node,
              .route = route,
              .rows = 1,
              .sizes = {route == Route::kEager ? sizeof node : 100},
              .payload = {}};
  claim.submission.named = true;
  claim.submission.name.assign(name);
  claim.submission.signature.kind = kind;
  claim.submission.signature.dtype = dtype;
  claim.submission.summary.signature = claim.submission.signature.digest();
  claim.payload.assign(reinterpret_cast<const char*>(&node), route == Route::kEager ? 4 : 0);
  return claim;
}

std::string text_of(const std::vector<int>& numbers) {
  return {reinterpret_cast<const char*>(numbers.data()), numbers.size() * sizeof(int)};
}

// Sequencers whose messages keep their order between two nodes, and otherwise arrive at random.
class Job {
 public:
  struct Member final : Sequencer::Listener {
    Member(Job& owner, int node, int nodes, size_t fusion_bytes)
        : job(owner),
          number(node),
          sequencer({node, nodes, fusion_bytes, "begins", "ends"}, *this) {}

    void send(std::span<const int> nodes, std::string message) override {
      for (const int node : nodes) {
        ++messages;
        job.wires_[{number, node}].emplace_back(message, hops + 1);
        job.busy_.emplace_back(number, node);
      }
    }
    void deliver(std::span<const Sequencer::Result> given) override {
      for (const auto& result : given) {
        results.emplace_back(result.data);
        events.emplace_back('d', result.key.low);
      }
    }
    void delegate(std::span<const Digest> keys) override { plans.push_back(keys.size()); }
    void lend(const Digest& key, Openers opened) override {
      events.emplace_back('l', key.low);
      openers.push_back(opened);
    }
    void ship(Shipment shipment) override {
      plans.push_back(shipment.items.size());
      openers.push_back(shipment.openers);
      for (const auto& item : shipment.items) {
        events.emplace_back('d', item.key.low);
      }
    }
    void invite(const Digest& key, const Submission& /*submission*/) override {
      events.emplace_back('i', key.low);
    }
    void hear(int node, std::string_view note) override { notes.emplace_back(node, note); }

    Job& job;
    int number;
    Sequencer sequencer;
    // Sent and received; and the longest chain of them that has led here.
    size_t messages = 0;
    int hops = 0;
    std::vector<std::string> results;
    std::vector<size_t> plans;
    std::vector<Openers> openers;
    std::vector<std::pair<char, uint64_t>> events;
    std::vector<std::pair<int, std::string>> notes;
  };

  explicit Job(int nodes, unsigned seed = 0, size_t fusion_bytes = 250) : random_(seed) {
    for (int node = 0; node < nodes; ++node) {
      members.emplace_back(*this, node, nodes, fusion_bytes);
    }
  }

  void announce(Claim claim) {
    Sequencer& sequencer = members[claim.rank / 2].sequencer;
    sequencer.announce(std::move(claim));
    sequencer.flush();
  }

  void carry(size_t most = SIZE_MAX) {
    for (; most > 0 && !busy_.empty(); --most) {
      std::swap(busy_[random_() % busy_.size()], busy_.back());
      const auto [from, to] = busy_.back();
      busy_.pop_back();
      const auto [message, hops] = wires_[{from, to}].front();
      wires_[{from, to}].pop_front();
      Member& member = members[to];
      ++member.messages;
      member.hops = std::max(member.hops, hops);
      member.sequencer.receive(from, message);
      member.sequencer.flush();
    }
  }

  void ship_all() {
    while (members[0].sequencer.ship_next()) {
      members[0].sequencer.flush();
    }
    carry();
  }

  std::deque<Member> members;

 private:
  std::mt19937 random_;
  std::map<std::pair<int, int>, std::deque<std::pair<std::string, int>>> wires_;
  std::vector<std::pair<int, int>> busy_;
};

}  // namespace

TEST_CASE("at any size no node handles over ten messages for a request, in few hops") {
  for (const auto& [nodes, hops] : {std::pair{2, 2}, {5, 2}, {6, 4}, {32, 6}, {1024, 10}}) {
    Job job(nodes);
    for (int node = 0; node < nodes; ++node) {
      job.announce(claim_of(node, "sum"));
    }
    job.carry();
    size_t total = 0;
    for (const auto& member : job.members) {
      REQUIRE(member.results == std::vector{text_of({nodes * (nodes - 1) / 2})});
      REQUIRE(member.messages <= 10);
      total += member.messages;
    }
    CHECK(total == 4 * static_cast<size_t>(nodes - 1));
    CHECK(std::ranges::max_element(job.members, {}, &Job::Member::hops)->hops == hops);
  }
}

TEST_CASE("nodes that submit in different orders all get one order, and rows in rank order") {
  for (unsigned seed = 0; seed < 30; ++seed) {
    const int nodes = 2 + static_cast<int>(seed);
    std::vector<Claim> claims;
    for (int node = 0; node < nodes; ++node) {
      claims.push_back(claim_of(node, "rows", Kind::kAllgather));
      for (const char* name : {"a", "b", "c"}) {
        claims.push_back(claim_of(node, name, Kind::kAllreduce, Route::kStreamed));
      }
    }
    Job job(nodes, seed);
    std::ranges::shuffle(claims, std::mt19937(seed));
    for (Claim& claim : claims) {
      job.announce(std::move(claim));
      job.carry(1);
    }
    job.carry();
    job.ship_all();
    std::vector<int> rows(nodes);
    std::iota(rows.begin(), rows.end(), 0);
    for (const auto& member : job.members) {
      REQUIRE(member.results == std::vector{text_of(rows)});
      REQUIRE(member.events == job.members[0].events);
      REQUIRE(member.plans == std::vector<size_t>{2, 1});
    }
  }
}

TEST_CASE("large requests fuse by dtype, up to the threshold") {
  for (const auto& [threshold, plans] :
       {std::pair{size_t{250}, std::vector<size_t>{2, 1, 1}}, {0, {1, 1, 1, 1}}}) {
    Job job(2, 0, threshold);
    for (const int node : {1, 0}) {
      for (const std::string name : {"a", "x", "b", "c"}) {
        const DType dtype = name == "x" ? DType::kInt64 : DType::kInt32;
        job.announce(claim_of(node, name, Kind::kAllreduce, Route::kStreamed, dtype));
      }
      job.carry();
      CHECK(job.members[1].plans.empty());
    }
    job.ship_all();
    CHECK(job.members[1].plans == plans);
  }
}

TEST_CASE("a request is lent only if every node can lend it") {
  for (const int unable : {-1, 0, 17}) {
    Job job(20);
    for (int node = 0; node < 20; ++node) {
      Claim claim =
          claim_of(node, "a", Kind::kAllreduce, node == unable ? Route::kStreamed : Route::kLent);
      claim.openers = node == 1 || node == 18 ? Openers{1} << static_cast<unsigned>(node) : 0;
      job.announce(std::move(claim));
    }
    job.carry();
    job.ship_all();
    for (const auto& member : job.members) {
      REQUIRE(member.events ==
              decltype(member.events){{unable < 0 ? 'l' : 'd', Digest{}.add("a").low}});
      REQUIRE(member.openers == std::vector<Openers>{unable < 0 ? 0x40002U : 0});
    }
  }
}

TEST_CASE("a broadcast is streamed if a node that has nothing to send cannot lend it") {
  Job job(3);
  for (int node = 0; node < 3; ++node) {
    job.announce(claim_of(node, "a", Kind::kBroadcast, node == 1 ? Route::kEager : Route::kLent));
  }
  job.carry();
  job.ship_all();
  CHECK(job.members[2].plans == std::vector<size_t>{1});
}

TEST_CASE("a roll call is lent only if every node offers a deal, and is otherwise eager") {
  for (const int unable : {-1, 0, 3, 17}) {
    Job job(20);
    for (int node = 0; node < 20; ++node) {
      job.announce(
          claim_of(node, "a", Kind::kAllgather, node == unable ? Route::kEager : Route::kLent));
    }
    job.carry();
    for (const auto& member : job.members) {
      REQUIRE(member.events ==
              decltype(member.events){{unable < 0 ? 'l' : 'd', Digest{}.add("a").low}});
    }
  }
}

TEST_CASE("all learn which nodes have opened a request, which then goes alone") {
  Job job(20, 0, 1000);
  for (unsigned node = 0; node < 20; ++node) {
    for (const std::string name : {"a", "opened", "b"}) {
      Claim claim = claim_of(static_cast<int>(node), name, Kind::kAllreduce, Route::kStreamed);
      claim.openers = name == "opened" && node % 16 == 3 ? Openers{1} << node : 0;
      job.announce(std::move(claim));
    }
  }
  job.carry();
  job.ship_all();
  for (const auto& member : job.members) {
    REQUIRE(member.plans == std::vector<size_t>{2, 1});
    REQUIRE(member.openers == std::vector<Openers>{0, 0x80008});
  }
}

TEST_CASE("a node deep in the tree that differs is named to all") {
  Job job(40);
  for (int node = 0; node < 40; ++node) {
    const DType dtype = node == 39 ? DType::kFloat32 : DType::kInt32;
    job.announce(claim_of(node, "loss", Kind::kAllreduce, Route::kEager, dtype));
  }
  job.carry();
  for (const auto& member : job.members) {
    REQUIRE(member.results.at(0).ends_with("but float32 on rank 78"));
  }
}

TEST_CASE("a node that has joined hears of each request that lacks it, and never too late") {
  for (unsigned seed = 0; seed < 40; ++seed) {
    const int nodes = 2 + static_cast<int>(seed % 20);
    const int joined = static_cast<int>(seed * 7) % nodes;
    Job job(nodes, seed);
    const auto& events = job.members[joined].events;
    for (size_t use = 0; use < 3; ++use) {
      for (int node = 0; node < nodes; ++node) {
        if (node != joined || use == 0) {
          job.announce(claim_of(node, node == joined ? "begins" : "gradient"));
          job.carry(seed % 3);
        }
      }
      job.carry();
      REQUIRE(events.size() == (2 * use) + 1);
      REQUIRE(events.back() == std::pair{'i', Digest{}.add("gradient").low});
      job.announce(claim_of(joined, "gradient"));
      job.carry();
      REQUIRE(events.back().first == 'd');
    }
  }
}

TEST_CASE("notes reach the root with their sender, and come back to all") {
  Job job(30);
  job.members[29].sequencer.tell_root("up");
  job.members[29].sequencer.flush();
  job.carry();
  job.members[0].sequencer.tell_all("down");
  job.members[0].sequencer.flush();
  job.carry();
  using Notes = std::vector<std::pair<int, std::string>>;
  CHECK(job.members[0].notes == Notes{{29, "up"}, {-1, "down"}});
  CHECK(job.members[17].notes == Notes{{-1, "down"}});
  CHECK_THROWS(job.members[0].sequencer.receive(1, std::string(9, '\0')));
}

TEST_CASE("a link delivers each message once and in order, whatever is lost") {
  for (unsigned seed = 0; seed < 100; ++seed) {
    std::mt19937 random(seed);
    std::array<std::deque<std::pair<FrameHeader, std::string>>, 2> wires;
    const auto onto = [&](size_t to) {
      return [&wires, to](const FrameHeader& header, std::string_view body) {
        wires.at(to).emplace_back(header, body);
      };
    };
    std::array links{Link(onto(1), true), Link(onto(0), false)};
    std::array<std::vector<std::string>, 2> sent;
    std::array<std::vector<std::string>, 2> received;
    Clock::time_point now;
    for (int turn = 0; turn < 3000; ++turn) {
      const size_t side = turn == 0 ? 0 : random() % 2;
      const bool is_stormy = turn < 400;
      now += std::chrono::milliseconds(20);
      if (turn == 0 || (is_stormy && random() % 4 == 0)) {
        sent.at(side).push_back(std::to_string(turn));
        links.at(side).send(std::make_shared<std::string>(sent.at(side).back()), now);
      } else if (is_stormy && random() % 10 == 0) {
        wires.at(side).clear();
      } else if (auto& wire = wires.at(side); !wire.empty()) {
        if (links.at(side).accept(wire.front().first, now)) {
          received.at(1 - side).push_back(wire.front().second);
        }
        wire.pop_front();
      }
      links.at(side).probe(now);
    }
    REQUIRE(received == sent);
    REQUIRE(links[0].deadline() == kNever);
  }
}

}  // namespace shoal
