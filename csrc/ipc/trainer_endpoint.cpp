#include "ipc/trainer_endpoint.h"

namespace shmloader {

TrainerEndpoint::TrainerEndpoint(Segment segment, std::shared_ptr<TrainerArena> arena,
                                 std::shared_ptr<Doorbell> own_bell, Doorbell worker_bell)
    : segment_(std::move(segment)),
      control_(*segment_, segment_->capacity()),
      own_bell_(std::move(own_bell)),
      worker_bell_(std::move(worker_bell)),
      tasks_({header().tasks, control_.task_ring(), worker_bell_}, *own_bell_),
      results_({header().results, control_.result_ring()}),
      arena_(std::move(arena)) {
  header().segment_bytes = control_.size();
}

TrainerEndpoint::~TrainerEndpoint() {
  if (inherited()) return;
  command(kStop);
  arena_->note_worker_left(worker_exited_ && header().signed_off.load(std::memory_order_acquire));
  // A forked child may keep the segment open, so discard the rings. The header must keep kStop.
  control_.discard_rings();
}

void TrainerEndpoint::post(Bytes task) {
  const std::uint64_t taken = header().status.tasks_taken.load(std::memory_order_relaxed);
  while (recent_tasks_.size() > 1 && tasks_posted_ - recent_tasks_.size() + 1 < taken) {
    recent_tasks_.pop_front();
  }
  tasks_.post({Part::streamed(task)});
  recent_tasks_.push_back(std::move(task));
  // Relaxed: a later Board::post releases it. See WorkerEndpoint::is_behind.
  header().tasks_posted.store(++tasks_posted_, std::memory_order_relaxed);
}

std::optional<Message> TrainerEndpoint::poll() {
  tasks_.check();
  std::optional<Message> message = results_.poll();
  if (!message) return message;
  ++results_taken_;
  arena_->attach(*message, claims_ ? &*claims_ : nullptr);
  return message;
}

void TrainerEndpoint::clear_up_after_death() {
  Arena& arena = arena_->arena();
  const auto activity =
      static_cast<Activity>(header().status.activity.load(std::memory_order_relaxed));
  arena.demand().change(activity, Activity::kBetweenTasks);
  // A child of the worker may still write to those blocks, so they stay taken.
  if (claims_ && !header().forked_with_blocks.load(std::memory_order_seq_cst))
    arena.release_claims(*claims_);
}

WorkerStatus TrainerEndpoint::status() const {
  const Status& shared = header().status;
  WorkerStatus status;
  status.phase = static_cast<Phase>(shared.phase.load(std::memory_order_acquire) % kPhases);
  status.interrupts = shared.interrupts.load(std::memory_order_relaxed);
  for (std::size_t i = 0; i < kPhases; ++i) {
    status.nanoseconds[i] = shared.nanoseconds[i].load(std::memory_order_relaxed);
  }
  const SampleMark sample = shared.sample.load(std::memory_order_relaxed);
  status.sample_place = sample.place;
  status.timed_out =
      sample.place != 0 && sample == shared.timed_out.load(std::memory_order_relaxed);
  status.handled_signal = shared.handled_signal.load(std::memory_order_relaxed);
  status.board_task = shared.board_task.load(std::memory_order_relaxed);
  status.delay_ms = shared.delay_ms.load(std::memory_order_relaxed);
  status.private_bytes = shared.private_bytes.load(std::memory_order_relaxed);
  status.grown_bytes = shared.grown_bytes.load(std::memory_order_relaxed);
  status.copied_bytes = shared.copied_bytes.load(std::memory_order_relaxed);
  status.control_bytes = control_.size();
  status.tasks_waiting = tasks_posted_ - shared.tasks_taken.load(std::memory_order_relaxed);
  status.results_waiting = shared.results_posted.load(std::memory_order_relaxed) - results_taken_;
  status.arena_peak_used = arena_->arena().peak_used();
  status.arena_peak_bytes = arena_->arena().peak_committed();
  return status;
}

std::optional<Bytes> TrainerEndpoint::current_task() const {
  const std::uint64_t taken = header().status.tasks_taken.load(std::memory_order_relaxed);
  const std::uint64_t later = tasks_posted_ - taken;
  if (later >= recent_tasks_.size()) return std::nullopt;
  return recent_tasks_[recent_tasks_.size() - 1 - later];
}

bool TrainerEndpoint::drained() const {
  // The loads must be in this order. The worker leaves kIdle before it counts a task, and publishes
  // the result before it is idle again.
  const Header& shared = header();
  return shared.status.tasks_taken.load(std::memory_order_acquire) == tasks_posted_ &&
         status().phase == Phase::kIdle && shared.results.empty();
}

std::string_view TrainerEndpoint::shortage() const {
  const Status& status = header().status;
  const std::size_t length = status.shortage_length.load(std::memory_order_acquire);
  return {status.shortage.data(), std::min(length, status.shortage.size())};
}

}  // namespace shmloader
