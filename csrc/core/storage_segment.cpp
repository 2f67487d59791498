#include "core/storage_segment.h"

#include <algorithm>
#include <iterator>

#include "core/errors.h"

namespace shmloader {
namespace {

// As torch aligns its own tensors: some BLAS kernels round differently at other alignments.
constexpr std::size_t kAlignment = 64;

std::size_t page_start(std::size_t offset) { return offset / page_size() * page_size(); }
std::size_t page_end(std::size_t offset) { return round_up(offset, page_size()); }

}  // namespace

StorageSegment::StorageSegment(Segment file, std::size_t capacity)
    : file_(std::move(file)), mapping_(file_.map(page_end(capacity))), committed_(file_.size()) {}

std::size_t StorageSegment::room() const {
  return owner_ == this_process() ? mapping_->size() - round_up(used(), kAlignment) : 0;
}

std::unique_ptr<StorageBlock> StorageSegment::allocate(std::size_t size) {
  if (size == 0 || owner_ != this_process()) throw HostError("no such block can be allocated");
  const std::lock_guard lock(mutex_);
  if (size > room()) throw HostError("the dataset's segment is full");
  const std::size_t offset = round_up(used(), kAlignment);
  const std::size_t end = offset + size;
  if (end > committed_) {
    file_.commit(page_end(end));
    committed_ = page_end(end);
  }
  live_.emplace(offset, end);
  used_.store(end, std::memory_order_relaxed);
  return std::make_unique<StorageBlock>(shared_from_this(), offset, size);
}

void StorageSegment::release(std::size_t offset) {
  const std::lock_guard lock(mutex_);
  const auto block = live_.find(offset);
  const auto next = std::next(block);
  // A page stays while a neighbour lies in it, or the next block to be allocated will.
  const std::size_t gap_start = block == live_.begin() ? 0 : std::prev(block)->second;
  const std::size_t gap_end = next == live_.end() ? used() : next->first;
  const std::size_t from = std::max(page_start(offset), page_end(gap_start));
  const std::size_t to = std::min(page_end(block->second), page_start(gap_end));
  live_.erase(block);
  if (from < to) mapping_->discard(from, to - from);
}

StorageBlock::~StorageBlock() {
  if (forks_.inherited()) return;
  // Held weakly, so that the last block closes the file even while a child lives. The kernel then
  // frees the memory as soon as that child is gone.
  forks_.after_children([segment = std::weak_ptr(segment_), offset = offset_] {
    if (const auto open = segment.lock()) open->release(offset);
  });
}

}  // namespace shmloader
