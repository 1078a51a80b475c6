#include "coded/rate_meter.h"

#include <algorithm>
#include <cmath>

namespace allsum::coded {
namespace {

constexpr Nanos kQueueTarget = 5 * kMillisecond;
constexpr Nanos kQueueIsPath = 2 * kSecond;  // A delay that does not drain is a longer path.
constexpr double kClockDrift = 2e-4;
constexpr double kLeastGrowth = 0.02, kLeastRate = 8e3, kMostRate = 1e11;

bool complete(double datagrams, Nanos span) {
  return (datagrams >= 32 && span >= 2 * kMillisecond) ||
         (datagrams >= 4 && span >= 30 * kMillisecond);
}

}  // namespace

void RateMeter::observe(const Header& header, std::size_t bytes, Nanos arrival) {
  const Nanos delay = arrival - header.stamp;
  idle_delay_ = std::min(idle_delay_.value_or(delay), delay);
  if (sample_) {
    if (header.stamp <= sample_->stamp) return;
    sample_->bytes += bytes;
    sample_->least_delay = std::min(sample_->least_delay, delay);
    const std::uint32_t sent = header.total - sample_->total;
    if (!complete(sent / datagram_bytes_, arrival - sample_->arrival)) return;
    judge(*sample_, header, arrival);
  }
  sample_ = Sample{header.stamp, arrival, header.total};
}

void RateMeter::judge(const Sample& sample, const Header& last, Nanos arrival) {
  const double sent = static_cast<std::uint32_t>(last.total - sample.total);
  const double span = arrival - sample.arrival;
  const double offered = sent * kSecond / (last.stamp - sample.stamp);
  const double loss = std::max(0.0, 1 - sample.bytes / sent);
  const bool overflow = lost_too_much(loss, sent / datagram_bytes_, offered);
  // What is lost at random has still had its turn on the path.
  const double passed = (overflow ? sample.bytes / (1 - background_loss_) : sent) * kSecond / span;
  const Nanos excess = sample.least_delay - *idle_delay_ - kQueueTarget;
  *idle_delay_ += static_cast<Nanos>(span * kClockDrift);

  if (overflow) {
    rate_ = rate_after_loss_ = std::clamp(0.95 * passed, std::min(rate_, offered) / 4, rate_);
    growth_ = kLeastGrowth;
    queue_.reset();
  } else if (excess > 0) {
    if (!queue_) queue_ = Queue{arrival, passed};
    // Unless the queue is growing, less may have passed only because less was sent.
    queue_->capacity = offered > 1.05 * passed ? passed : std::max(queue_->capacity, passed);
    rate_ = queue_->capacity * std::clamp(1 - excess / (4 * span), 0.8, 0.98);
    growth_ = kLeastGrowth;
    if (arrival - queue_->since > kQueueIsPath) {
      idle_delay_ = sample.least_delay;
      queue_.reset();
    }
  } else {
    if (queue_) rate_ = std::max(rate_, queue_->capacity);
    queue_.reset();
    // Growing from what was seen, and not from the last advice, is safe however late advice is.
    if (!rate_after_loss_) rate_ = std::max(rate_, offered * (1 + growth_));
    growth_ = std::min(1.5 * growth_, 1.0);
  }
  rate_ = std::clamp(rate_, kLeastRate, kMostRate);
}

bool RateMeter::lost_too_much(double loss, double datagrams, double offered) {
  if (offered <= 1.03 * rate_after_loss_) {
    const double weight = datagrams / (datagrams + 32);
    background_loss_ += (std::min(loss, 0.6) - background_loss_) * std::min(weight, 0.5);
    rate_after_loss_ = 0;
  }
  const double expected = background_loss_ * datagrams;
  return loss * datagrams > expected + 2 * std::sqrt(expected) + 1.5;
}

}  // namespace allsum::coded
