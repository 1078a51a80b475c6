#include "coded/rate_meter.h"

#include <algorithm>
#include <utility>

namespace allsum::coded {
namespace {

constexpr Nanos kQueueTarget = 5 * kMillisecond;
constexpr Nanos kQueueIsPath = 2 * kSecond;  // A delay that does not drain is a longer path.
constexpr double kClockDrift = 2e-4;
constexpr double kTrialShare = 0.9, kTrialDatagrams = 40;
constexpr double kLeastGrowth = 0.02, kMostShallowGrowth = 0.2;
constexpr double kLeastRate = 8e3, kMostRate = 1e11;

bool complete(double datagrams, Nanos span) {
  return (datagrams >= 32 && span >= 2 * kMillisecond) ||
         (datagrams >= 4 && span >= 30 * kMillisecond);
}

}  // namespace

void RateMeter::restart() {
  sample_.reset();
  idle_delay_.reset();
  forget_queue();
}

void RateMeter::forget_queue() {
  if (queue_) rate_ = std::max(rate_, std::exchange(queue_, {})->capacity);
}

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
  sample_ = Sample{header.stamp, arrival, header.total, header.bytes_per_s()};
}

void RateMeter::judge(const Sample& sample, const Header& last, Nanos arrival) {
  const double sent = static_cast<std::uint32_t>(last.total - sample.total);
  const double span = arrival - sample.arrival, pace = std::max(sample.pace, last.bytes_per_s());
  const Losses losses{sent / datagram_bytes_, std::max(sent - sample.bytes, 0.0) / datagram_bytes_};
  const double offered = sent * kSecond / (last.stamp - sample.stamp);
  const double delivered = sample.bytes * kSecond / span;
  // What is lost at random has still had its turn on the path.
  const double passed = std::min(sent * kSecond / span, delivered / (1 - usual_loss()));
  const Nanos excess = sample.least_delay - *idle_delay_ - kQueueTarget;
  *idle_delay_ += static_cast<Nanos>(span * kClockDrift);
  best_delivered_per_s_ = std::max(delivered, 0.95 * best_delivered_per_s_);

  if (trial_) {
    if (pace <= 1.01 * rate_) continue_trial(losses);
  } else if (unusual(losses)) {
    const double through = pace * (1 - std::exchange(suspect_, {}).share());
    trial_ = Trial{std::min(through, best_delivered_per_s_), {}};
    rate_ = kTrialShare * trial_->delivered_per_s;
    shallow_ = true;
    queue_.reset();
  } else if (excess > 0) {
    drain(pace, offered, passed, excess / span, arrival);
    if (arrival - queue_->since > kQueueIsPath) {
      idle_delay_ = sample.least_delay;
      queue_.reset();
    }
  } else {
    forget_queue();
    // Growing from what was seen, and not from the last advice, is safe however late advice is.
    rate_ = std::max(rate_, std::min(offered, passed) * (1 + growth_));
    growth_ = std::min(1.5 * growth_, shallow_ ? kMostShallowGrowth : 1.0);
  }
  rate_ = std::clamp(rate_, kLeastRate, kMostRate);
}

// The background, with room for chance and for the error of its estimate.
double RateMeter::usual_loss() const { return std::min(1.3 * background_.share() + 0.01, 0.8); }

// A cumulative-sum test: it looks at the losses since they were last no more than usual.
bool RateMeter::unusual(const Losses& losses) {
  suspect_.add(losses);
  const double surplus = suspect_.lost - suspect_.sent * usual_loss();
  if (surplus <= 0) suspect_ = {};
  return surplus > 3 + 20 * background_.share();
}

void RateMeter::continue_trial(const Losses& losses) {
  trial_->losses.add(losses);
  if (trial_->losses.sent < kTrialDatagrams) return;
  background_ = {0.75 * background_.sent, 0.75 * background_.lost};
  background_.add(trial_->losses);
  rate_ = 0.98 * trial_->delivered_per_s / (1 - std::min(background_.share(), 0.6));
  // With no background to speak of, the trial's rate was close to the path's: linger there.
  growth_ = background_.share() < 0.01 ? kLeastGrowth / 16 : kLeastGrowth;
  trial_.reset();
}

// `backlog` is the queue beyond the target, in lengths of a sample.
void RateMeter::drain(double pace, double offered, double passed, double backlog, Nanos arrival) {
  if (!queue_) {
    // One sample may show only a hiccup on the way.
    queue_ = Queue{arrival, std::max(passed, std::min(pace, offered) / 2)};
  } else if (offered > 1.05 * passed) {
    queue_->capacity = std::max(passed, queue_->capacity / 2);
  } else {
    // Unless the queue is growing, less may have passed only because less was sent.
    queue_->capacity = std::max(passed, queue_->capacity);
  }
  rate_ = queue_->capacity * std::clamp(1 - backlog / 4, 0.8, 0.98);
  growth_ = kLeastGrowth;
  shallow_ = false;
}

}  // namespace allsum::coded
