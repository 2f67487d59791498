// One worker's dealings with the board: the posting that it works on, and the pieces that it keeps.
#pragma once

#include "ipc/dealing.h"
#include "ipc/worker_endpoint.h"

namespace shmloader {

class BoardSeat {
 public:
  struct Job {
    Bytes task;
    // The sample to load first. With none, the whole task is ours, and its posting has ended.
    std::optional<std::uint32_t> position;
  };

  BoardSeat(std::shared_ptr<WorkerEndpoint> endpoint, Board board, std::size_t worker)
      : endpoint_(std::move(endpoint)), board_(std::move(board)), worker_(worker) {}

  bool may_split = false;
  const std::shared_ptr<WorkerEndpoint>& endpoint() const { return endpoint_; }

  // Whether join() is worth a call. This also frees the pieces that have been read.
  bool has_job();
  // How long to sleep after has_job() has said no, or -1 for any time. Call arm() first.
  int patience_ms() const;
  // Starts a task of the endpoint. Returns nothing if another worker was quicker.
  std::optional<Job> join();

  // The position of the next sample to load.
  std::optional<std::uint32_t> claim();
  // Claims the remaining samples, which nobody will then load for this posting.
  void skip_the_rest();
  // Each of these returns kNotLast if another worker will collate.
  Board::Settled settle_if_last() { return board_.settle(ticket_, claimed_, true); }
  // Copies `parts` into a piece. With no parts, or no room, no worker is helped in this epoch.
  Board::Settled settle(std::span<const std::span<const std::byte>> parts, double travel_seconds);

  // The collating worker calls these. The last two return false if the posting was withdrawn.
  std::vector<Range> pieces() const { return board_.pieces(ticket_, worker_); }
  bool read(std::size_t offset, std::span<std::byte> into) const;
  bool end() const { return board_.end(ticket_); }

 private:
  std::optional<Deal> choose(double now);
  void note_loading_time();

  std::shared_ptr<WorkerEndpoint> endpoint_;
  Board board_;
  std::size_t worker_;
  std::vector<std::pair<Ticket, std::shared_ptr<Lease>>> kept_;

  Ticket ticket_;
  std::uint32_t samples_ = 0;  // Of the task.
  std::uint32_t claimed_ = 0;  // By us.

  std::uint64_t changes_seen_ = 0;
  double changed_at_ = 0;
  bool must_recheck_ = false;
};

}  // namespace shmloader
