#include "collectives/shm/peer_mappings.h"

#include <system_error>

namespace allsum {
namespace {

// Nobody tells us when a block is freed. Its mapping then costs only addresses, up to these limits.
constexpr std::size_t kMostMappings = 16'384;
constexpr std::uint64_t kMostMappedBytes = std::uint64_t{1} << 40;

}  // namespace

void PeerMappings::send_heap(Router& router, Rank self, Rank peer) {
  if (heap_sent_.insert(peer).second) {
    router.share(peer, 2 * (std::uint64_t{self} + 1), Heap::existing()->file());
  }
}

void PeerMappings::receive(std::uint64_t name, Fd file) {
  missed_one_ |= !file;
  files_[name / 2 - 1] = std::move(file);
}

void PeerMappings::forget(Rank peer) {
  if (files_.erase(peer)) unmap_all();
}

void PeerMappings::clear() {
  files_.clear();
  unmap_all();
}

void PeerMappings::unmap_all() {
  mapped_.clear();
  mapped_bytes_ = 0;
}

std::shared_ptr<const Pages> PeerMappings::map(Rank peer, const Heap::Place& place) {
  const Key key{peer, place.start};
  if (auto found = mapped_.find(key); found != mapped_.end()) return found->second;
  auto file = files_.find(peer);
  if (file == files_.end()) return nullptr;
  if (!file->second) {
    throw std::system_error(EMFILE, std::generic_category(), "taking a peer's shared arrays");
  }
  if (mapped_.size() >= kMostMappings || mapped_bytes_ >= kMostMappedBytes) unmap_all();
  std::shared_ptr<const Pages> pages;
  try {
    pages = std::make_shared<Pages>(file->second, place.start, place.block_bytes);
  } catch (const std::system_error&) {  // The process may be short of addresses.
    unmap_all();
    pages = std::make_shared<Pages>(file->second, place.start, place.block_bytes);
  }
  mapped_bytes_ += place.block_bytes;
  return mapped_[key] = pages;
}

}  // namespace allsum
