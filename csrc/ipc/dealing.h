// Decides which posting of the board a free worker takes. No batch depends on the choice.
#pragma once

#include "ipc/board.h"

namespace shmloader {

// The trainer wakes every idle worker for new work, unless it has had news within this time. Then
// it wakes only one. So for twice as long after any news, an idle worker wakes by itself.
inline constexpr double kBurstSeconds = 0.005;

struct Deal {
  std::optional<Board::Offer> offer;
  bool is_whole = false;      // Whether to claim all its samples at once.
  bool must_recheck = false;  // Whether time alone may bring an offer.
};

// A worker whose dataset loads only whole batches passes false for `may_split`.
Deal deal(const Board& board, bool may_split, double now);

}  // namespace shmloader
