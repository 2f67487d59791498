#include "ipc/board.h"

#include <cstring>

#include "os/errors.h"

namespace shmloader {

struct alignas(8) SlotState {
  std::uint32_t serial;
  std::uint16_t unclaimed, unsettled;
};
static_assert(std::atomic<SlotState>::is_always_lock_free);
static_assert(std::atomic<double>::is_always_lock_free && sizeof(BoardHints) <= kLine);

// The workers' cells follow, and then the task. All of these are stored with release and loaded
// with acquire. So whoever has read a new posting's value then sees that the old one has ended.
struct alignas(kLine) Board::Slot {
  std::atomic<SlotState> state;
  std::atomic<std::uint64_t> id;
  std::atomic<std::uint32_t> samples, task_size;
  std::atomic<double> progress_at;
};

// Only its worker writes it.
struct Board::Cell {
  std::atomic<std::uint64_t> serial, piece_offset, piece_size;
};

std::size_t Board::Shape::task_bytes() const {
  return std::clamp(round_up(2 * MiB / slots, KiB), KiB, 32 * KiB);
}

std::size_t Board::Shape::slot_bytes() const {
  return sizeof(Slot) + round_up(workers * sizeof(Cell), kLine) + task_bytes();
}

std::size_t Board::Shape::bytes() const { return whole_pages(kLine + slots * slot_bytes()); }

Board::Board(const Segment& segment, Shape shape) : shape_(shape) {
  if (shape.bytes() > segment.accessible_bytes(shape.bytes())) {
    throw CorruptSegment("the board is smaller than its slots");
  }
  mapping_ = segment.map(shape.bytes());
}

Board::Slot& Board::slot_at(std::size_t slot) const {
  return *reinterpret_cast<Slot*>(mapping_->data() + kLine + slot * shape_.slot_bytes());
}

Board::Cell& Board::cell_at(std::size_t slot, std::size_t worker) const {
  return reinterpret_cast<Cell*>(&slot_at(slot) + 1)[worker];
}

std::atomic<std::uint64_t>* Board::task_words(std::size_t slot) const {
  std::byte* const end = reinterpret_cast<std::byte*>(&slot_at(slot)) + shape_.slot_bytes();
  return reinterpret_cast<std::atomic<std::uint64_t>*>(end - shape_.task_bytes());
}

void Board::withdraw(std::size_t slot) {
  std::atomic<SlotState>& state = slot_at(slot).state;
  // Acquire: pairs with is_open() and end(), so reads that those approved precede what we do next.
  state.exchange({state.load(std::memory_order_relaxed).serial | 1, 0, 0},
                 std::memory_order_acq_rel);
}

void Board::post(std::uint64_t id, std::uint32_t samples, std::span<const std::byte> task) {
  const std::size_t index = id % shape_.slots;
  Slot& slot = slot_at(index);
  withdraw(index);
  std::atomic<std::uint64_t>* words = task_words(index);
  for (std::size_t at = 0; at < task.size(); at += 8) {
    std::uint64_t word = 0;
    std::memcpy(&word, task.data() + at, std::min<std::size_t>(8, task.size() - at));
    words++->store(word, std::memory_order_release);
  }
  slot.id.store(id, std::memory_order_release);
  slot.samples.store(samples, std::memory_order_release);
  slot.task_size.store(static_cast<std::uint32_t>(task.size()), std::memory_order_release);
  const auto count = static_cast<std::uint16_t>(samples);
  // Release: pairs with offer() and claim().
  slot.state.store({slot.state.load(std::memory_order_relaxed).serial + 1, count, count},
                   std::memory_order_release);
}

std::optional<std::uint64_t> Board::task_touched_by(std::size_t slot, std::size_t worker) const {
  const std::uint32_t posted = slot_at(slot).state.load(std::memory_order_acquire).serial & ~1u;
  if (posted == 0 || cell_at(slot, worker).serial.load(std::memory_order_acquire) != posted) {
    return std::nullopt;
  }
  return slot_at(slot).id.load(std::memory_order_relaxed);
}

bool Board::has_unsettled() const {
  for (std::size_t slot = 0; slot < shape_.slots; ++slot) {
    if (slot_at(slot).state.load(std::memory_order_acquire).unsettled > 0) return true;
  }
  return false;
}

std::optional<Board::Offer> Board::offer(std::size_t index) const {
  const Slot& slot = slot_at(index);
  const SlotState state = slot.state.load(std::memory_order_acquire);
  if (state.unclaimed == 0) return std::nullopt;
  const std::uint32_t samples = slot.samples.load(std::memory_order_acquire);
  return Offer{{static_cast<std::uint32_t>(index), state.serial},
               slot.id.load(std::memory_order_acquire),
               samples,
               state.unclaimed != samples,
               slot.progress_at.load(std::memory_order_relaxed)};
}

std::optional<Bytes> Board::task(std::uint64_t id) const {
  const std::size_t index = id % shape_.slots;
  if (slot_at(index).id.load(std::memory_order_acquire) != id) return std::nullopt;
  const std::size_t size = slot_at(index).task_size.load(std::memory_order_acquire);
  if (size > shape_.task_bytes()) throw CorruptSegment("a task is larger than its slot");
  Bytes task = Bytes::on_heap(round_up(size, 8));
  const std::atomic<std::uint64_t>* words = task_words(index);
  for (std::size_t at = 0; at < size; at += 8) {
    const std::uint64_t word = words++->load(std::memory_order_acquire);
    std::memcpy(task.data + at, &word, 8);
  }
  task.size = size;
  return task;
}

void Board::enter(Ticket ticket, std::size_t worker) const {
  Cell& cell = cell_at(ticket.slot, worker);
  cell.piece_size.store(0, std::memory_order_release);
  cell.serial.store(ticket.serial, std::memory_order_release);
}

std::optional<Board::Claim> Board::claim(Ticket ticket, std::uint32_t least,
                                         std::uint32_t most) const {
  std::atomic<SlotState>& state = slot_at(ticket.slot).state;
  SlotState seen = state.load(std::memory_order_relaxed), next;
  do {
    if (seen.serial != ticket.serial || seen.unclaimed < least) return std::nullopt;
    next = seen;
    next.unclaimed = static_cast<std::uint16_t>(seen.unclaimed > most ? seen.unclaimed - most : 0);
  } while (!state.compare_exchange_weak(seen, next, std::memory_order_acq_rel,
                                        std::memory_order_relaxed));
  return Claim{seen.unclaimed, static_cast<std::uint32_t>(seen.unclaimed - next.unclaimed)};
}

void Board::note_progress(Ticket ticket, double now) const {
  slot_at(ticket.slot).progress_at.store(now, std::memory_order_relaxed);
}

void Board::set_piece(Ticket ticket, std::size_t worker, Range piece) const {
  Cell& cell = cell_at(ticket.slot, worker);
  cell.piece_offset.store(piece.offset, std::memory_order_release);
  cell.piece_size.store(piece.size, std::memory_order_release);
}

Board::Settled Board::settle(Ticket ticket, std::uint32_t count, bool only_if_last) const {
  std::atomic<SlotState>& state = slot_at(ticket.slot).state;
  SlotState seen = state.load(std::memory_order_relaxed), next;
  do {
    if (seen.serial != ticket.serial) return Settled::kWithdrawn;
    if (seen.unsettled < count) throw CorruptSegment("a task has fewer samples than were claimed");
    if (only_if_last && seen.unsettled > count) return Settled::kNotLast;
    next = seen;
    next.unsettled = static_cast<std::uint16_t>(seen.unsettled - count);
    // Release: our piece is written. Acquire: so are the pieces of all who have settled before.
  } while (!state.compare_exchange_weak(seen, next, std::memory_order_acq_rel,
                                        std::memory_order_relaxed));
  return next.unsettled == 0 ? Settled::kLast : Settled::kNotLast;
}

std::vector<Range> Board::pieces(Ticket ticket, std::size_t worker) const {
  std::vector<Range> found;
  for (std::size_t other = 0; other < shape_.workers; ++other) {
    const Cell& cell = cell_at(ticket.slot, other);
    if (other == worker || cell.serial.load(std::memory_order_acquire) != ticket.serial) continue;
    if (const std::size_t size = cell.piece_size.load(std::memory_order_acquire)) {
      found.push_back({cell.piece_offset.load(std::memory_order_acquire), size});
    }
  }
  return found;
}

// It writes the word, as only a release keeps the caller's earlier reads before the check.
bool Board::is_open(Ticket ticket) const { return claim(ticket, 0, 0).has_value(); }

bool Board::end(Ticket ticket) const {
  SlotState settled{ticket.serial, 0, 0};
  // Release: we have read the pieces. Pairs with has_ended(), after which a worker frees its piece.
  return slot_at(ticket.slot)
      .state.compare_exchange_strong(settled, {ticket.serial | 1, 0, 0}, std::memory_order_acq_rel);
}

bool Board::has_ended(Ticket ticket) const {
  return slot_at(ticket.slot).state.load(std::memory_order_acquire).serial != ticket.serial;
}

}  // namespace shmloader
