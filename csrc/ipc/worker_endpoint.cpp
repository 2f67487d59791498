#include "ipc/worker_endpoint.h"

namespace shmloader {

static std::size_t size_in_header(const Segment& segment) {
  std::uint64_t size = 0;
  segment.read(offsetof(Header, segment_bytes), std::as_writable_bytes(std::span(&size, 1)));
  return size;
}

WorkerEndpoint::WorkerEndpoint(const Segment& segment, std::shared_ptr<Arena> arena,
                               Doorbell own_bell, Doorbell trainer_bell)
    : control_(segment, size_in_header(segment)),
      own_bell_(std::move(own_bell)),
      trainer_bell_(std::move(trainer_bell)),
      tasks_({header().tasks, control_.task_ring()}),
      results_({header().results, control_.result_ring(), trainer_bell_}, own_bell_),
      arena_(std::move(arena)),
      leases_(std::make_shared<LeaseTable>(arena_)) {
  flag_watched_forks(&header().forked_with_blocks);
}

// This does not check the host's free memory. Refusing a block would save none: the batch would
// then need as much on the worker's heap, and as much again on the trainer's.
std::shared_ptr<Lease> WorkerEndpoint::allocate(std::size_t size) {
  std::shared_ptr<Lease> lease;  // If the commit fails, the lease ends after we unlock.
  const std::lock_guard lock(mutex_);
  const std::optional<Range> block = arena_->allocate(size, Clock::now() >= grow_again_at_);
  if (!block) return nullptr;
  try {
    lease = leases_->lease(*block);
    arena_->commit(*block, lease->data());
    prefault_once(*lease);
    held_at_most_ = std::max(held_at_most_, leases_->held_bytes());
    return lease;
  } catch (const HostError& error) {
    if (!lease) arena_->release(*block);
    grow_again_at_ = Clock::now() + std::chrono::seconds(1);
    note_shortage("found no shared memory for " + std::to_string(size / KiB) + " KiB: " +
                  error.what() + ". Batches that do not fit are streamed, which is slower");
    return nullptr;
  }
}

// Skips blocks that we have prefaulted before, as touching a mapped page costs a cache miss.
void WorkerEndpoint::prefault_once(const Lease& block) {
  const std::uint64_t now = arena_->discards() + leases_->mappings_made();
  if (std::exchange(prefaulted_as_of_, now) != now) prefaulted_.clear();
  const std::size_t end = (block.offset() + block.size()) / granule();
  if (prefaulted_.size() < end) prefaulted_.resize(end);
  const auto first = prefaulted_.begin() + static_cast<std::ptrdiff_t>(block.offset() / granule());
  const auto last = prefaulted_.begin() + static_cast<std::ptrdiff_t>(end);
  if (std::find(first, last, false) == last) return;
  prefault({block.data(), block.size()});
  std::fill(first, last, true);
}

void WorkerEndpoint::note_shortage(const std::string& reason) {
  if (shortage_noted_.exchange(true, std::memory_order_relaxed)) return;
  const std::size_t length = reason.copy(status().shortage.data(), status().shortage.size());
  // Release: pairs with TrainerEndpoint::shortage.
  status().shortage_length.store(static_cast<std::uint32_t>(length), std::memory_order_release);
}

void WorkerEndpoint::note_batch(std::size_t bytes) {
  const std::lock_guard lock(mutex_);
  // A collate may use blocks that it does not send, and the next batch will need those too.
  demand().note_batch(std::max(bytes, held_at_most_ - held_before_task_));
}

bool WorkerEndpoint::task_ready() {
  if (activity_ == Activity::kLoading) {
    become(Activity::kBetweenTasks);
    arena_->trim();
  }
  results_.check();
  if (ready_task_) return true;
  std::optional<Message> task = tasks_.poll();
  if (!task) return false;
  if (task->size() != 1 || task->front().record.route != Route::kStreamed) {
    throw CorruptSegment("a task is not one streamed part");
  }
  ready_task_ = std::move(task->front().bytes);
  return true;
}

void WorkerEndpoint::begin_task(std::uint64_t board_task) {
  status().board_task.store(board_task, std::memory_order_relaxed);
  become(Activity::kLoading);
  reap_forks_lazily();
  {
    const std::lock_guard lock(mutex_);
    held_at_most_ = held_before_task_ = leases_->held_bytes();
  }
  enter(Phase::kLoading);
}

void WorkerEndpoint::begin_board_task(std::uint64_t id) {
  tasks_.ring().disarm();  // The trainer must not take us for the idle worker that it may wake.
  begin_task(id + 1);
}

Bytes WorkerEndpoint::take_task() {
  Bytes task = std::exchange(ready_task_, {}).value();
  tasks_.ring().disarm();
  begin_task(0);
  // Release: pairs with TrainerEndpoint::drained, which must not see this count with the old phase.
  header().status.tasks_taken.store(++tasks_taken_, std::memory_order_release);
  return task;
}

void WorkerEndpoint::pause() {
  const bool sent = results_.idle();
  results_.check();
  enter(sent ? Phase::kIdle : Phase::kSending);
}

void WorkerEndpoint::rest() {
  if (activity_ != Activity::kResting) become(Activity::kResting);
  tasks_at_rest_ = demand().tasks();
  arena_->trim();
}

void WorkerEndpoint::expire() {
  if (demand().tasks() == tasks_at_rest_) demand().expire(tasks_at_rest_);
  reap_forks();
  arena_->trim();
}

bool WorkerEndpoint::wanted() const {
  return demand().trainer_waits() && results_.idle() && header().results.empty();
}

void WorkerEndpoint::sign_off() {
  enter(Phase::kIdle);  // This records the last task's times.
  reap_forks();
  if (header().forked_with_blocks.load(std::memory_order_seq_cst) && leases_->count() > 0) return;
  // Release: pairs with ~TrainerEndpoint.
  header().signed_off.store(1, std::memory_order_release);
}

void WorkerEndpoint::enter(Phase phase) {
  if (phase == phase_) return;
  const double seconds = monotonic_seconds();
  const double spent = seconds - std::exchange(phase_start_, seconds);
  if (phase_ == Phase::kStartUp) meter_.note_ready(seconds);
  phase == Phase::kSending ? meter_.end_collate(seconds) : meter_.end_sending(seconds);
  auto& total = status().nanoseconds[static_cast<std::size_t>(std::exchange(phase_, phase))];
  total.store(total.load(std::memory_order_relaxed) + static_cast<std::uint64_t>(spent * 1e9),
              std::memory_order_relaxed);
  // Release: whoever sees kIdle also sees our results. Pairs with TrainerEndpoint::status.
  status().phase.store(static_cast<std::uint32_t>(phase), std::memory_order_release);
}

}  // namespace shmloader
