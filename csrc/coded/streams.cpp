#include "coded/streams.h"

#include <algorithm>
#include <cstring>
#include <limits>

namespace allsum::coded {
namespace {

constexpr Nanos kLeastDisorder = kMillisecond / 4, kMostDisorder = 50 * kMillisecond;
constexpr Nanos kSlack = 30 * kMillisecond;  // For queues, and for a neighbour to get a core.
constexpr int kLeastQuantaInFlight = 4;

}  // namespace

void Incoming::begin_call(Nanos now) {
  window_.clear();
  meter_.restart();
  used_ = have_ = top_ = reported_used_ = 0;
  offset_ = unreported_bytes_ = 0;
  urgent_.reset();
  alive_ = now;
}

bool Incoming::take(const Header& header, Bytes datagram, Nanos arrival) {
  const bool newest = header.stamp > latest_.stamp, status = header.flags & Header::kStatus;
  const std::uint32_t expected = top_;
  const bool stored = !status && store(header.segment, datagram);
  if (const Nanos late = latest_.stamp - header.stamp; !status && !newest && late < kMostDisorder) {
    disorder_ = std::max(disorder_, late + late / 4);
  }
  if (!newest && !stored) return false;

  meter_.observe(header, datagram.size(), arrival);
  if (!status) unreported_bytes_ += datagram.size();
  if (stored || (status && header.segment <= have_)) alive_ = std::max(alive_, arrival);
  if (header.flags & Header::kAsk) urgent_ = arrival;
  if (header.segment > expected && !urgent_) urgent_ = arrival + kLeastDisorder + disorder_;
  if (newest) {
    latest_ = header;
    latest_arrival_ = arrival;
    disorder_ -= disorder_ / 2048;
  }
  return true;
}

bool Incoming::store(std::uint32_t segment, Bytes datagram) {
  if (segment < have_ || segment - used_ >= window_.size() || window_.length(segment) ||
      datagram.size() == sizeof(Header)) {
    return false;
  }
  std::memcpy(window_.room(segment).data(), datagram.data(), datagram.size());
  window_.length(segment) = datagram.size();
  top_ = std::max(top_, segment + 1);
  while (have_ < top_ && window_.length(have_)) ++have_;
  return true;
}

Bytes Incoming::front() const {
  if (used_ == have_) return {};
  return window_.room(used_).first(window_.length(used_)).subspan(sizeof(Header) + offset_);
}

void Incoming::pop(std::size_t bytes) {
  offset_ += bytes;
  if (sizeof(Header) + offset_ < window_.length(used_)) return;
  window_.length(used_++) = 0;
  offset_ = 0;
}

Nanos Incoming::report_due(std::size_t quantum) const {
  if (unreported_bytes_ >= quantum || used_ - reported_used_ >= window_.size() / 4) return 0;
  return urgent_.value_or(kNever);
}

std::size_t Incoming::write_report(std::uint32_t about, std::span<std::byte> room,
                                   Nanos now) const {
  const Report report{
      .echo = latest_.stamp,
      .echo_total = latest_.total,
      .held_us = static_cast<std::uint32_t>(std::clamp(now - latest_arrival_, {}, kSecond) / 1000),
      .about = about,
      .have = have_,
      .used = used_,
      .bytes_per_s = static_cast<float>(meter_.bytes_per_s()),
      .disorder_us = static_cast<std::uint32_t>((kLeastDisorder + disorder_) / 1000),
      .shallow = meter_.shallow(),
      .bitmap_bytes = static_cast<std::uint16_t>((top_ - have_ + 7) / 8)};
  if (room.size() < sizeof report + report.bitmap_bytes) return 0;
  std::memcpy(room.data(), &report, sizeof report);
  const auto bitmap = room.subspan(sizeof report, report.bitmap_bytes);
  std::ranges::fill(bitmap, std::byte{});
  for (std::uint32_t bit = 0; bit < top_ - have_; ++bit) {
    if (window_.length(have_ + bit)) bitmap[bit / 8] |= std::byte{1} << bit % 8;
  }
  return sizeof report + bitmap.size();
}

void Incoming::reported() {
  unreported_bytes_ = 0;
  reported_used_ = used_;
  urgent_.reset();
}

Outgoing::Outgoing(const Sizes& sizes, std::size_t listeners, std::size_t quantum)
    : sizes_(sizes),
      quantum_(quantum),
      window_(sizes),
      stamps_(sizes.window),
      listeners_(listeners) {
  for (Listener& each : listeners_) each.report.bytes_per_s = RateMeter::kFirstRate;
}

void Outgoing::begin_call(std::uint32_t total) {
  for (Listener& listener : listeners_) {
    listener.report.have = listener.report.used = 0;
    listener.report.echo_total = total;
  }
  lost_.clear();
  pushed_ = sent_ = used_ = have_ = 0;
  echo_total_ = total;
}

std::span<std::byte> Outgoing::room() const {
  if (pushed_ - used_ >= window_.size()) return {};
  return window_.room(pushed_).subspan(sizeof(Header));
}

void Outgoing::push(std::size_t bytes) { window_.length(pushed_++) = sizeof(Header) + bytes; }

std::optional<std::uint32_t> Outgoing::next() const {
  if (!lost_.empty()) return *lost_.begin();
  return sent_ < pushed_ ? std::optional(sent_) : std::nullopt;
}

std::span<std::byte> Outgoing::datagram(std::uint32_t segment) const {
  return window_.room(segment).first(window_.length(segment));
}

void Outgoing::sent(std::uint32_t segment, Nanos stamp) {
  stamps_[segment % window_.size()] = stamp;
  lost_.erase(segment);
  sent_ = std::max(sent_, segment + 1);
}

void Outgoing::take(std::size_t index, const Report& report, Bytes bitmap, Nanos now) {
  Listener& listener = listeners_[index];
  if (report.used > report.have || report.have > sent_ || report.have < listener.report.have ||
      report.used < listener.report.used ||
      !(report.bytes_per_s >= 1 && report.bytes_per_s < 1e12) || report.echo < 0) {
    return;
  }
  const std::uint32_t known_total = listener.report.echo_total;
  if (report.echo > listener.report.echo) {
    const Nanos trip = std::max<Nanos>(now - report.echo - Nanos{report.held_us} * 1000, 1);
    listener.trip = listener.trip ? (3 * listener.trip + trip) / 4 : trip;
    // It creeps up, so that a path which has grown longer is filled again.
    const Nanos least = listener.least_trip ? listener.least_trip : trip;
    listener.least_trip = std::min(trip, least + (trip - least) / 256);
  }
  listener.report = report;
  if (static_cast<std::int32_t>(report.echo_total - known_total) < 0) {
    listener.report.echo_total = known_total;
  }
  const Nanos overtaken = report.echo - Nanos{report.disorder_us} * 1000;
  for (std::uint32_t segment = report.have; segment < sent_; ++segment) {
    const std::uint32_t bit = segment - report.have;
    const bool came =
        bit / 8 < bitmap.size() && std::to_integer<int>(bitmap[bit / 8]) >> bit % 8 & 1;
    if (!came && stamps_[segment % window_.size()] < overtaken) lost_.insert(segment);
  }
  summarise();
}

void Outgoing::summarise() {
  std::uint32_t advance = UINT32_MAX;
  used_ = have_ = sent_;
  rate_ = std::numeric_limits<double>::infinity();
  round_trip_ = least_trip_ = 0;
  shallow_ = false;
  for (const Listener& each : listeners_) {
    used_ = std::min(used_, each.report.used);
    have_ = std::min(have_, each.report.have);
    advance = std::min(advance, each.report.echo_total - echo_total_);
    rate_ = std::min<double>(rate_, each.report.bytes_per_s);
    round_trip_ = std::max(round_trip_, each.trip);
    least_trip_ = std::max(least_trip_, each.least_trip);
    shallow_ |= each.report.shallow != 0;
  }
  echo_total_ += advance;
  proven_bytes_ += advance;
  lost_.erase(lost_.begin(), lost_.lower_bound(have_));
}

bool Outgoing::may_send(std::uint32_t total) const {
  const double path = 1.5 * rate_ * least_trip_ / kSecond;
  const double queued = std::min<double>(rate_ * kSlack / kSecond, sizes_.buffer_bytes);
  const double least = kLeastQuantaInFlight * quantum_;
  return total - echo_total_ < std::max(least, std::min(path + queued, least + proven_bytes_));
}

}  // namespace allsum::coded
