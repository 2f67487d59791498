#include "core/lease.h"

#include <utility>

namespace shmloader {

std::shared_ptr<Lease> Ledger::lease(std::shared_ptr<Mapping> mapping, Slot slot,
                                     std::size_t offset, std::size_t size) {
  // Blocks are whole pages, so no other block lies in the pages that this range touches.
  const std::size_t first = offset / page_size() * page_size();
  const std::size_t length = round_up(offset + size, page_size()) - first;
  std::byte* const data = mapping->data() + first;

  const std::lock_guard lock(mutex_);
  const auto next = entries_.lower_bound(first);
  if ((next != entries_.end() && next->first < first + length) ||
      (next != entries_.begin() && std::prev(next)->first + std::prev(next)->second.size > first)) {
    throw CorruptSegment("a block overlaps one that is in use");
  }
  if (mappings_.empty() || mappings_.back().lock() != mapping) {
    std::erase_if(mappings_, [](const auto& weak) { return weak.expired(); });
    mappings_.push_back(mapping);
  }
  Entry& entry =
      entries_.emplace_hint(next, first, Entry{length, slot, std::move(mapping), {}})->second;
  auto lease = std::make_shared<Lease>(shared_from_this(), data, slot, first, length);
  entry.lease = lease;
  return lease;
}

std::shared_ptr<Lease> Ledger::find(std::span<const std::byte> bytes) const {
  const std::lock_guard lock(mutex_);
  for (const auto& weak : mappings_) {
    const auto mapping = weak.lock();
    if (!mapping) continue;
    const std::size_t offset = reinterpret_cast<std::uintptr_t>(bytes.data()) -
                               reinterpret_cast<std::uintptr_t>(mapping->data());
    const auto next = entries_.upper_bound(offset);
    if (offset >= mapping->size() || next == entries_.begin()) continue;
    const auto& [first, entry] = *std::prev(next);
    if (entry.mapping == mapping && offset + bytes.size() <= first + entry.size) {
      return entry.lease.lock();
    }
  }
  return nullptr;
}

void Ledger::release(std::size_t offset) {
  std::unique_lock lock(mutex_);
  const auto node = entries_.extract(offset);
  const Entry& entry = node.mapped();
  const bool closed = control_ == nullptr;
  if (!closed) reinterpret_cast<Header*>(control_->data())->release(entry.slot);
  lock.unlock();
  if (closed) entry.mapping->discard(offset, entry.size);
}

void Ledger::forget(std::size_t offset) {
  const std::lock_guard lock(mutex_);
  entries_.erase(offset);
}

void Ledger::close(const Segment& segment, std::size_t begin) {
  std::map<std::size_t, std::size_t> kept{{segment.size(), 0}};
  {
    const std::lock_guard lock(mutex_);
    control_.reset();
    for (const auto& [offset, entry] : entries_) kept.emplace(offset, entry.size);
  }
  for (const auto& [offset, size] : kept) {
    if (offset > begin) segment.discard(begin, offset - begin);
    begin = offset + size;
  }
}

Lease::Lease(std::shared_ptr<Ledger> ledger, std::byte* data, Slot slot, std::size_t offset,
             std::size_t size)
    : ledger_(std::move(ledger)), data_(data), slot_(slot), offset_(offset), size_(size) {
  ledger_->held_bytes_.fetch_add(size_, std::memory_order_relaxed);
}

Lease::~Lease() {
  if (watch_.inherited()) return;
  ledger_->held_bytes_.fetch_sub(size_, std::memory_order_relaxed);
  if (surrendered_) {
    ledger_->forget(offset_);
  } else if (!watch_.forked()) {
    ledger_->release(offset_);
  } else {
    // Weak, so that a child does not keep a closed loader's mappings alive in this process.
    watch_.after_children([weak = std::weak_ptr(ledger_), offset = offset_] {
      if (const auto ledger = weak.lock()) ledger->release(offset);
    });
  }
}

}  // namespace shmloader
