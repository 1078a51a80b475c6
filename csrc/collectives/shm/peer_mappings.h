// The heaps of the other ranks on this machine, as far as this rank has mapped them.
#pragma once

#include <set>

#include "collectives/shm/heap.h"
#include "transport/router.h"

namespace allsum {

class PeerMappings {
 public:
  // A heap is sent under an even name, and a group's segment under its id, which is odd.
  static bool names_a_heap(std::uint64_t name) { return name % 2 == 0; }

  // Sends this rank's heap to a peer, unless it was sent before.
  void send_heap(Router& router, Rank self, Rank peer);
  void receive(std::uint64_t name, Fd file);
  void forget(Rank peer);  // Its mappings would keep its memory alive.
  void clear();
  bool missed_one() const { return missed_one_; }  // There was no room for its descriptor.

  // Null until the peer's heap has arrived. Throws std::system_error.
  std::shared_ptr<const Pages> map(Rank peer, const Heap::Place& place);

 private:
  using Key = std::pair<Rank, std::uint64_t>;

  void unmap_all();

  std::set<Rank> heap_sent_;
  std::map<Rank, Fd> files_;
  std::map<Key, std::shared_ptr<const Pages>> mapped_;
  std::uint64_t mapped_bytes_ = 0;
  bool missed_one_ = false;
};

}  // namespace allsum
