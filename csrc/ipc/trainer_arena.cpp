#include "ipc/trainer_arena.h"

#include "os/system.h"

namespace shmloader {
namespace {

// A kept block can come to need a mapping of its own, and the kernel allows 65,530 in all. Small
// blocks have a lower limit, so that keeping small tensors never forces a copy of large ones.
constexpr std::size_t kMaxMappings = 8192;
constexpr std::size_t kMaxMappingsForSmallBlocks = 2048;
constexpr std::size_t kSmallBlock = MiB;

// A NumPy array in the arena keeps the arena's handle open, and takes twice its memory if it is
// written to after a fork. So a program that keeps more arrays than this gets copies.
constexpr std::size_t kMaxSegmentsKeptOpen = 8;
constexpr std::size_t kArrayAllowance = 16 * MiB;

// Where a mapping cannot be split, a kept block leaves its whole arena committed, though the other
// pages take no memory. So few arenas may be kept, by few blocks, and by no small ones.
constexpr std::size_t kMaxArenasKeptWhole = 2;

}  // namespace

TrainerArena::TrainerArena(Segment segment, Arena::Shape shape)
    : arena_(std::make_shared<Arena>(std::move(segment), shape)),
      leases_(std::make_shared<LeaseTable>(arena_)),
      may_keep_segment_open_(CopyOnFork::segments() < kMaxSegmentsKeptOpen) {
  arena_->initialise();
}

TrainerArena::~TrainerArena() {
  if (owner_.inherited()) return;
  try {
    reap_forks();
    leases_->close();
  } catch (const std::exception&) {
    // The memory is then freed when its last mapping goes.
  }
}

bool TrainerArena::reclaim() {
  // A fixed arena is not reused: the batches that the trainer still holds would take part of it.
  if (owner_.inherited() || !all_left_cleanly_ || !arena_->shape().grows) return false;
  reap_forks();
  leases_->reclaim();
  return arena_->spare() > kSlackBytes;
}

bool TrainerArena::resume(Arena::Shape wanted) {
  reap_forks();
  // Kept batches must not use up the room that a new arena would have.
  if (!wanted.grows || wanted.size > arena_->shape().size || arena_->used() > wanted.size / 8)
    return false;
  if (leases_->count() > kMaxMappingsForSmallBlocks / 8) return false;
  leases_->resume(wanted.depth);
  ++uses_;
  may_keep_segment_open_ = CopyOnFork::segments() < kMaxSegmentsKeptOpen;
  return true;
}

bool TrainerArena::may_lease(Range block) const {
  // On a host that cannot punch holes, one kept block would hold the memory of the whole arena.
  if (!arena_->punches_holes()) return false;
  const std::size_t in_flight = arena_->shape().depth * batch_bytes_;
  if (!kSystem.splits_mappings) {
    return block.size >= kSmallBlock && LeaseTable::closed() < kMaxArenasKeptWhole &&
           leases_->held_bytes() + block.size <= in_flight;
  }
  const std::size_t most = block.size < kSmallBlock ? kMaxMappingsForSmallBlocks : kMaxMappings;
  // Keep half of the arena for the batches in flight.
  const std::size_t allowance = std::max(arena_->capacity() / 2, in_flight);
  return Mapping::count() + leases_->count() < most &&
         leases_->held_bytes() + block.size <= allowance;
}

void TrainerArena::attach(Message& message, const Claims* claims) {
  reap_forks_lazily();
  batch_bytes_ = 0;
  for (const Part& part : message) {
    if (part.record.route == Route::kStreamed) continue;
    batch_bytes_ += arena_->block_around({part.record.offset, part.record.size}).size;
  }
  for (auto& [record, bytes] : message) {
    if (record.route == Route::kStreamed) continue;
    const Range block = arena_->block_around({record.offset, record.size});
    if (claims) arena_->forget_claim(*claims, block);
    if (may_lease(block)) {
      try {
        std::shared_ptr<Lease> lease = leases_->lease(block);
        std::byte* const data = lease->data() + (record.offset - block.offset);
        bytes = {data, record.size, std::move(lease)};
        continue;
      } catch (const HostError&) {
        // The block cannot be mapped, so read a copy of it.
      }
    }
    bytes = Bytes::on_heap(record.size);
    arena_->segment()->read(record.offset, bytes.span());
    record.route = Route::kCopied;
    if (block.size >= kSmallBlock) arena_->demand().note_copies();
    leases_->release_unleased(block);
  }
}

Bytes TrainerArena::as_private(Bytes bytes) {
  const std::shared_ptr<Lease> lease = leases_->find(bytes.span());
  if (!lease) return bytes;
  const std::size_t allowance = std::max(kArrayAllowance, arena_->shape().depth * batch_bytes_);
  if (kSystem.private_after_fork && may_keep_segment_open_ && leases_->held_bytes() <= allowance) {
    lease->copy_on_fork(arena_->segment(), uses_);
    return bytes;
  }
  arena_->demand().note_copies();
  return Bytes::copy_of(bytes.span());
}

}  // namespace shmloader
