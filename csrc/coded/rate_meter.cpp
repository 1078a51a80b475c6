#include "coded/rate_meter.h"

#include <algorithm>
#include <utility>

namespace allsum::coded {
namespace {

constexpr Nanos kQueueTarget = 5 * kMillisecond;
constexpr Nanos kBaseDelayReset = 2 * kSecond;  // A delay that lasts this long is the new base.
constexpr double kClockDrift = 2e-4;
constexpr double kProbeShare = 0.9, kProbeDatagrams = 40;
constexpr double kMinGrowth = 0.02, kMaxShallowGrowth = 0.2;
constexpr double kMinRate = 8e3, kMaxRate = 1e11;

bool complete(double datagrams, Nanos span) {
  return (datagrams >= 32 && span >= 2 * kMillisecond) ||
         (datagrams >= 4 && span >= 30 * kMillisecond);
}

}  // namespace

void RateMeter::restart() {
  sample_.reset();
  base_delay_.reset();
  forget_queue();
}

void RateMeter::forget_queue() {
  if (queue_) rate_ = std::max(rate_, std::exchange(queue_, {})->capacity);
}

void RateMeter::observe(const Header& header, std::size_t bytes, Nanos arrival) {
  const Nanos delay = arrival - header.stamp;
  base_delay_ = std::min(base_delay_.value_or(delay), delay);
  if (sample_) {
    if (header.stamp <= sample_->stamp) return;
    sample_->bytes += bytes;
    sample_->least_delay = std::min(sample_->least_delay, delay);
    const std::uint32_t sent = header.total - sample_->total;
    if (!complete(sent / datagram_bytes_, arrival - sample_->arrival)) return;
    evaluate(*sample_, header, arrival);
  }
  sample_ = Sample{header.stamp, arrival, header.total, header.bytes_per_s()};
}

void RateMeter::evaluate(const Sample& sample, const Header& last, Nanos arrival) {
  const double sent = static_cast<std::uint32_t>(last.total - sample.total);
  const double span = arrival - sample.arrival, pace = std::max(sample.pace, last.bytes_per_s());
  const Losses losses{sent / datagram_bytes_, std::max(sent - sample.bytes, 0.0) / datagram_bytes_};
  const double offered = sent * kSecond / (last.stamp - sample.stamp);
  const double delivered = sample.bytes * kSecond / span;
  // Datagrams lost at random have still used bandwidth.
  const double passed = std::min(sent * kSecond / span, delivered / (1 - usual_loss()));
  const Nanos excess = sample.least_delay - *base_delay_ - kQueueTarget;
  *base_delay_ += static_cast<Nanos>(span * kClockDrift);
  best_delivered_per_s_ = std::max(delivered, 0.95 * best_delivered_per_s_);

  if (probe_) {
    if (pace <= 1.01 * rate_) continue_probe(losses);
  } else if (unusual(losses)) {
    const double through = pace * (1 - std::exchange(recent_loss_, {}).share());
    probe_ = Probe{std::min(through, best_delivered_per_s_), {}};
    rate_ = kProbeShare * probe_->delivered_per_s;
    shallow_ = true;
    queue_.reset();
  } else if (excess > 0) {
    drain(pace, offered, passed, excess / span, arrival);
    if (arrival - queue_->since > kBaseDelayReset) {
      base_delay_ = sample.least_delay;
      queue_.reset();
    }
  } else {
    forget_queue();
    // Grow from the measured rate, not the last reported one, so that late reports cannot compound.
    rate_ = std::max(rate_, std::min(offered, passed) * (1 + growth_));
    growth_ = std::min(1.5 * growth_, shallow_ ? kMaxShallowGrowth : 1.0);
  }
  rate_ = std::clamp(rate_, kMinRate, kMaxRate);
}

// The rate of random loss, with a margin for chance and for the error of its estimate.
double RateMeter::usual_loss() const { return std::min(1.3 * random_loss_.share() + 0.01, 0.8); }

// A cumulative-sum test: it looks at the losses since they were last no more than usual.
bool RateMeter::unusual(const Losses& losses) {
  recent_loss_.add(losses);
  const double surplus = recent_loss_.lost - recent_loss_.sent * usual_loss();
  if (surplus <= 0) recent_loss_ = {};
  return surplus > 3 + 20 * random_loss_.share();
}

void RateMeter::continue_probe(const Losses& losses) {
  probe_->losses.add(losses);
  if (probe_->losses.sent < kProbeDatagrams) return;
  random_loss_ = {0.75 * random_loss_.sent, 0.75 * random_loss_.lost};
  random_loss_.add(probe_->losses);
  rate_ = 0.98 * probe_->delivered_per_s / (1 - std::min(random_loss_.share(), 0.6));
  // With almost no random loss, the probe's rate was close to the bandwidth, so grow slowly.
  growth_ = random_loss_.share() < 0.01 ? kMinGrowth / 16 : kMinGrowth;
  probe_.reset();
}

// `backlog` is the queue beyond the target, in lengths of a sample.
void RateMeter::drain(double pace, double offered, double passed, double backlog, Nanos arrival) {
  if (!queue_) {
    // One sample may be an outlier, so at most halve the rate.
    queue_ = Queue{arrival, std::max(passed, std::min(pace, offered) / 2)};
  } else if (offered > 1.05 * passed) {
    queue_->capacity = std::max(passed, queue_->capacity / 2);
  } else {
    // Unless the queue is growing, less may have passed only because less was sent.
    queue_->capacity = std::max(passed, queue_->capacity);
  }
  rate_ = queue_->capacity * std::clamp(1 - backlog / 4, 0.8, 0.98);
  growth_ = kMinGrowth;
  shallow_ = false;
}

}  // namespace allsum::coded
