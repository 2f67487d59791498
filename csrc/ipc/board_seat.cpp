#include "ipc/board_seat.h"

namespace shmloader {

// Call it between tasks.
void BoardSeat::note_loading_time() {
  const double seconds = endpoint_->meter().take_loading_seconds();
  const std::uint32_t count = std::exchange(claimed_, 0);
  if (count == 0 || seconds <= 0) return;
  std::atomic<double>& mean = board_.hints().loading_seconds;
  const double before = mean.load(std::memory_order_relaxed), each = seconds / count;
  // It falls faster than it rises, so that a cold start or a lost core is soon forgotten.
  const double weight = before == 0 ? 1 : each < before ? 0.5 : 0.125;
  mean.store(before + weight * (each - before), std::memory_order_relaxed);
}

std::optional<Deal> BoardSeat::choose(double now) {
  // Pairs with TrainerBoard::wake, which raises this count before it looks at our flag.
  const std::uint64_t changes = board_.hints().changes.load(std::memory_order_seq_cst);
  if (std::exchange(changes_seen_, changes) != changes) changed_at_ = now;
  const Deal found = deal(board_, may_split, now);
  must_recheck_ = found.must_recheck || !kept_.empty();
  // What the trainer put in our ring before it posted this task must be read first.
  if (!found.offer || endpoint_->is_behind()) return std::nullopt;
  return found;
}

bool BoardSeat::has_job() {
  note_loading_time();
  std::erase_if(kept_, [&](const auto& piece) { return board_.has_ended(piece.first); });
  return choose(monotonic_seconds()).has_value();
}

int BoardSeat::patience_ms() const {
  if (board_.hints().changes.load(std::memory_order_seq_cst) != changes_seen_) return 0;
  const bool is_in_burst = monotonic_seconds() < changed_at_ + 2 * kBurstSeconds;
  return is_in_burst || must_recheck_ ? static_cast<int>(2000 * kBurstSeconds) : -1;
}

std::optional<BoardSeat::Job> BoardSeat::join() {
  const double now = monotonic_seconds();
  const std::optional<Deal> found = choose(now);
  if (!found) return std::nullopt;
  const Board::Offer& offer = *found->offer;
  ticket_ = offer.ticket;
  samples_ = offer.samples;
  board_.enter(ticket_, worker_);
  if (!offer.is_started) board_.note_progress(ticket_, now);
  const std::uint32_t wanted = found->is_whole ? samples_ : 1;
  // If another worker has started it meanwhile, we must choose again.
  const auto claim = board_.claim(ticket_, offer.is_started ? 1 : samples_, wanted);
  if (!claim) return std::nullopt;
  std::optional<Bytes> task = board_.task(offer.id);
  if (!task || !board_.is_open(ticket_)) return std::nullopt;
  if (claim->left > samples_) throw CorruptSegment("a task has more samples than were posted");

  // The trainer has waited while we had nothing to do, so it needs more batches ahead.
  BoardHints& hints = board_.hints();
  const std::uint64_t due = hints.due.load(std::memory_order_relaxed);
  if (due > 0 && offer.id >= due + hints.window.load(std::memory_order_relaxed)) {
    hints.window.store(offer.id - due + 1, std::memory_order_relaxed);
  }
  endpoint_->begin_board_task(offer.id);
  claimed_ = claim->count;
  if (!found->is_whole) return Job{std::move(*task), samples_ - claim->left};
  if (settle_if_last() != Board::Settled::kLast || !end()) return std::nullopt;
  return Job{std::move(*task), std::nullopt};
}

std::optional<std::uint32_t> BoardSeat::claim() {
  if (endpoint_->inherited()) {
    throw std::runtime_error("a process forked by a worker cannot act as it");
  }
  if (endpoint_->commanded(kStop)) return std::nullopt;
  const std::optional<Board::Claim> claim = board_.claim(ticket_, 1, 1);
  if (!claim) return std::nullopt;
  board_.note_progress(ticket_, monotonic_seconds());
  ++claimed_;
  return samples_ - claim->left;
}

void BoardSeat::skip_the_rest() {
  if (const auto claim = board_.claim(ticket_, 1, samples_)) claimed_ += claim->count;
}

Board::Settled BoardSeat::settle(std::span<const std::span<const std::byte>> parts,
                                 double travel_seconds) {
  std::size_t size = 0;
  for (const auto part : parts) size += part.size();
  if (std::shared_ptr<Lease> block = size > 0 ? endpoint_->allocate(size) : nullptr) {
    std::byte* at = block->data();
    for (const auto part : parts) at = std::ranges::copy(part, at).out;
    board_.set_piece(ticket_, worker_, {block->offset(), size});
    board_.hints().travel_seconds.store(travel_seconds, std::memory_order_relaxed);
    kept_.emplace_back(ticket_, std::move(block));
  } else {
    board_.hints().samples_stay.store(1, std::memory_order_relaxed);
  }
  return board_.settle(ticket_, claimed_, false);
}

bool BoardSeat::read(std::size_t offset, std::span<std::byte> into) const {
  try {
    endpoint_->arena().segment()->read(offset, into);
  } catch (const CorruptSegment&) {
    if (board_.is_open(ticket_)) throw;  // Otherwise the arena may have shrunk.
  }
  return board_.is_open(ticket_);
}

}  // namespace shmloader
