// Times the tasks of one worker, or of a loader with no workers. No batch depends on any of this.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <string_view>
#include <utility>

#include "os/usage.h"

namespace shmloader {

// All times are in seconds. `Cell` is Relaxed where another process reads, and Plain in a copy.
template <template <class> class Cell>
struct BasicTiming {
  struct Task {
    Cell<double> start;
    Cell<float> samples, collate, sending;
  };
  // Only some tasks are probed for what they waited for.
  struct Probed {
    Cell<double> seconds, io, core_wait;
  };
  static constexpr std::size_t kRecent = 64, kSlowestWords = 80;

  Cell<double> ready_at;  // When the worker's start-up ended, or 0 until then.
  Cell<std::uint64_t> tasks;
  Cell<std::uint64_t> shares;  // Those of the tasks whose batch another worker collated.
  Cell<double> samples, collate, sending;
  Cell<double> first_samples;  // Of the first task.
  Probed probed_samples, probed_collate;
  std::array<Task, kRecent> recent;                        // Task number `n` is at n % kRecent.
  std::array<Cell<std::uint64_t>, kSlowestWords> slowest;  // A text, padded with zeros.
};

template <class T>
using Plain = T;

// It has one writer.
template <class T>
class Relaxed {
 public:
  operator T() const { return value_.load(std::memory_order_relaxed); }
  void operator=(T value) { value_.store(value, std::memory_order_relaxed); }
  void operator+=(T more) { *this = T{*this} + more; }

 private:
  std::atomic<T> value_;
  static_assert(std::atomic<T>::is_always_lock_free);
};

using Timing = BasicTiming<Relaxed>;
using TimingCopy = BasicTiming<Plain>;

TimingCopy copy_of(const Timing& timing);

// Call the four steps of a task in their order. A step that comes out of turn is ignored.
class Meter {
 public:
  // In a worker, other threads work for the samples. In a trainer, they work for the step.
  Meter(Timing& timing, bool in_worker) : timing_(timing), in_worker_(in_worker) {}

  void begin_samples();
  // The seconds since the last lap, or since begin_samples(). While whole tasks are quick, a lap
  // of under a few milliseconds may give 0, and count towards the next.
  double lap();
  void end_samples();
  void end_collate(double now);
  void end_sending(double now);
  // In place of the last two steps, for samples that have gone to another worker.
  void end_share(double now);
  // How long the last task's samples took. Gives 0 until there has been another task.
  double take_loading_seconds() { return std::exchange(loading_seconds_, 0); }

  void note_ready(double now) { timing_.ready_at = now; }
  // Cuts off what does not fit.
  void set_slowest(std::string_view text);
  const Timing& timing() const { return timing_; }

 private:
  enum class Step { kNone, kSamples, kCollate, kSending };

  // Probing a task takes about 20 µs. Each second of loading pays for so many, which makes 0.5%.
  static constexpr double kProbesPerSecond = 250, kMostSavedProbes = 64;
  static constexpr double kQuickSeconds = 50e-6;

  void probe(Timing::Probed& into, double spent);

  Timing& timing_;
  bool in_worker_;
  Step step_ = Step::kNone;
  double start_ = 0, lap_start_ = 0, samples_end_ = 0, collate_end_ = 0;
  double loading_seconds_ = 0;
  double probes_left_ = 1;
  bool is_probed_ = false, is_quick_ = false;
  std::int64_t coarse_ = 0;
  Usage before_;
};

}  // namespace shmloader
