#include "ipc/dealing.h"

namespace shmloader {
namespace {

constexpr std::memory_order kHint = std::memory_order_relaxed;
// A worker helps with a batch if sending a sample takes at most this part of loading it. The first
// is for a worker that could start a batch of its own, and the second for one that could not.
constexpr double kShareIfBusy = 0.025, kShareIfIdle = 0.25;
constexpr double kLeastTravelSeconds = 50e-6;
// A batch with no progress for this long has slow samples, whatever the mean says.
constexpr double kStallSeconds = 0.01;
// A batch that loads in less is not worth a claim for each sample.
constexpr double kQuickBatchSeconds = 0.001;

bool is_worth_help(const BoardHints& hints, const Board::Offer& offer, double share, double now) {
  const double mean = hints.loading_seconds.load(kHint), stalled = now - offer.progress_at;
  const double travel = std::max(hints.travel_seconds.load(kHint), kLeastTravelSeconds);
  return mean == 0 || travel <= share * std::max(mean, stalled > kStallSeconds ? stalled : 0);
}

}  // namespace

Deal deal(const Board& board, bool may_split, double now) {
  const BoardHints& hints = board.hints();
  may_split = may_split && !hints.samples_stay.load(kHint);
  const std::uint64_t due = hints.due.load(kHint);
  const double mean = hints.loading_seconds.load(kHint);

  std::optional<Board::Offer> fresh, to_help;  // The oldest of each kind.
  bool must_recheck = false;
  for (std::size_t slot = 0; slot < board.shape().slots; ++slot) {
    const std::optional<Board::Offer> offer = board.offer(slot);
    if (!offer || (offer->is_started && !may_split)) continue;
    must_recheck |= offer->is_started;
    if (offer->is_started && !is_worth_help(hints, *offer, kShareIfIdle, now)) continue;
    std::optional<Board::Offer>& oldest = offer->is_started ? to_help : fresh;
    if (!oldest || offer->id < oldest->id) oldest = offer;
  }

  const std::uint64_t window = hints.window.load(kHint);
  const bool is_in_window = fresh && (window >= board.shape().slots || fresh->id < due + window);
  // The trainer has nothing to do until an epoch's first batch has come.
  if (to_help &&
      (!is_in_window || to_help->id == 0 || is_worth_help(hints, *to_help, kShareIfBusy, now))) {
    return {to_help};
  }
  if (is_in_window || (fresh && hints.is_starved.load(kHint))) {
    const bool is_quick = mean > 0 && mean * fresh->samples < kQuickBatchSeconds;
    return {fresh, !may_split || is_quick || fresh->samples == 1};
  }
  return {std::nullopt, false, must_recheck};
}

}  // namespace shmloader
