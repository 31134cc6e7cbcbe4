#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <span>

namespace shoal {

// How a pushed row changes a stored one. The arithmetic is that of torch's optimizers.
struct Rule {
  enum class Kind : uint8_t { kAdd, kSgd, kAdagrad, kAdam, kSparseAdam };

  Kind kind = Kind::kAdd;
  double rate = 1;
  // Counts the updates from 1.
  double step = 1;
  double weight_decay = 0;
  // SGD's momentum and dampening, Adagrad's decay of the rate and first sum, or Adam's betas.
  double first = 0;
  double second = 0;
  double epsilon = 0;
  // Nesterov's momentum, or AdamW's decay.
  bool is_variant = false;
  bool maximizes = false;

  // The numbers of state for each weight.
  [[nodiscard]] size_t slots() const {
    if (kind == Kind::kAdam || kind == Kind::kSparseAdam) {
      return 2;
    }
    return kind == Kind::kAdagrad || (kind == Kind::kSgd && first != 0) ? 1 : 0;
  }
};

template <typename T>
class Updater {
 public:
  explicit Updater(const Rule& rule)
      : rule_(rule),
        sign_(rule.maximizes ? -1 : 1),
        rate_(static_cast<T>(rule.rate)),
        decay_(static_cast<T>(rule.weight_decay)),
        first_(static_cast<T>(rule.first)),
        second_(static_cast<T>(rule.second)),
        first_rest_(static_cast<T>(1 - rule.first)),
        second_rest_(static_cast<T>(1 - rule.second)),
        epsilon_(static_cast<T>(rule.epsilon)) {
    if (rule.kind == Rule::Kind::kAdagrad) {
      rate_ = static_cast<T>(rule.rate / (1 + ((rule.step - 1) * rule.first)));
    } else if (rule.slots() == 2) {
      const double spread = std::sqrt(1 - std::pow(rule.second, rule.step));
      rate_ = static_cast<T>(rule.rate * spread / (1 - std::pow(rule.first, rule.step)));
      epsilon_ = static_cast<T>(rule.epsilon * (rule.kind == Rule::Kind::kAdam ? spread : 1));
      kept_ = static_cast<T>(rule.is_variant ? 1 - (rule.rate * rule.weight_decay) : 1);
      decay_ = rule.is_variant ? 0 : decay_;
    }
  }

  // `state` starts as zeros, and `is_new` says that it still is.
  void apply(std::span<T> weights, const T* pushed, T* state, bool is_new) const {
    const auto each = [&](auto change) {
      for (size_t i = 0; i < weights.size(); ++i) {
        weights[i] = change(i, weights[i], (sign_ * pushed[i]) + (decay_ * weights[i]));
      }
    };
    if (rule_.kind == Rule::Kind::kAdd) {
      each([&](size_t i, T weight, T) { return weight + pushed[i]; });
    } else if (rule_.slots() == 0) {
      each([&](size_t, T weight, T gradient) { return weight - (rate_ * gradient); });
    } else if (rule_.kind == Rule::Kind::kSgd) {
      each([&](size_t i, T weight, T gradient) {
        state[i] = (first_ * state[i]) + (is_new ? gradient : second_rest_ * gradient);
        return weight - (rate_ * (rule_.is_variant ? gradient + (first_ * state[i]) : state[i]));
      });
    } else if (rule_.kind == Rule::Kind::kAdagrad) {
      each([&](size_t i, T weight, T gradient) {
        state[i] += gradient * gradient;
        return weight - (rate_ * gradient / (std::sqrt(state[i] + second_) + epsilon_));
      });
    } else {
      T* squares = state + weights.size();
      each([&](size_t i, T weight, T gradient) {
        state[i] += first_rest_ * (gradient - state[i]);
        squares[i] += second_rest_ * ((gradient * gradient) - squares[i]);
        return (kept_ * weight) - (rate_ * state[i] / (std::sqrt(squares[i]) + epsilon_));
      });
    }
  }

 private:
  Rule rule_;
  T sign_;
  T rate_;
  T decay_;
  T first_;
  T second_;
  T first_rest_;
  T second_rest_;
  T epsilon_;
  T kept_ = 1;
};

}  // namespace shoal
