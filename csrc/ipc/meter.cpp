#include "ipc/meter.h"

#include <algorithm>
#include <utility>

namespace shmloader {

TimingCopy copy_of(const Timing& from) {
  const auto copy = [](const Timing::Probed& it) {
    return TimingCopy::Probed{it.seconds, it.io, it.core_wait};
  };
  TimingCopy to{from.ready_at,
                from.tasks,
                from.shares,
                from.samples,
                from.collate,
                from.sending,
                from.first_samples,
                copy(from.probed_samples),
                copy(from.probed_collate),
                {},
                {}};
  std::ranges::transform(from.recent, to.recent.begin(), [](const Timing::Task& task) {
    return TimingCopy::Task{task.start, task.samples, task.collate, task.sending};
  });
  std::copy(from.slowest.begin(), from.slowest.end(), to.slowest.begin());
  return to;
}

void Meter::begin_samples() {
  step_ = Step::kSamples;
  if ((is_probed_ = probes_left_ >= 1)) before_ = usage_so_far(in_worker_);
  start_ = lap_start_ = monotonic_seconds();
}

double Meter::lap() {
  if (is_quick_) {
    const std::int64_t now = coarse_time();
    if (std::exchange(coarse_, now) == now) return 0;
  }
  const double before = std::exchange(lap_start_, monotonic_seconds());
  return lap_start_ - before;
}

void Meter::end_samples() {
  if (step_ != Step::kSamples) return;
  step_ = Step::kCollate;
  samples_end_ = monotonic_seconds();
  loading_seconds_ = samples_end_ - start_;
  is_quick_ = loading_seconds_ < kQuickSeconds;
  if (is_probed_) probe(timing_.probed_samples, samples_end_ - start_);
}

void Meter::probe(Timing::Probed& into, double spent) {
  const Usage after = usage_so_far(in_worker_);
  double off_cpu = spent - (after.cpu_seconds - before_.cpu_seconds);
  // Where sleeps are not counted, the CPU time comes in large steps. Only the sum of many
  // differences is right there, so the negative ones must count too.
  if (after.sleeps >= 0) off_cpu = std::max(off_cpu, 0.0);
  // With no sleep there was no I/O. A virtual machine's host may also have taken the core.
  const bool slept = after.sleeps < 0 || after.sleeps != before_.sleeps;
  const double queued = after.core_wait_seconds - before_.core_wait_seconds;
  const double core_wait = slept ? std::clamp(queued, 0.0, std::max(off_cpu, 0.0)) : off_cpu;
  into.seconds += spent;
  into.core_wait += core_wait;
  into.io += off_cpu - core_wait;
  before_ = after;
}

void Meter::end_collate(double now) {
  if (step_ != Step::kCollate) return;
  step_ = Step::kSending;
  collate_end_ = now;
  if (is_probed_) probe(timing_.probed_collate, now - samples_end_);
  const double earned = (now - start_) * kProbesPerSecond;
  probes_left_ = std::min(probes_left_ - is_probed_ + earned, kMostSavedProbes);
}

void Meter::end_sending(double now) {
  if (std::exchange(step_, Step::kNone) != Step::kSending) return;
  Timing::Task& task = timing_.recent[timing_.tasks % Timing::kRecent];
  task.start = start_;
  task.samples = static_cast<float>(samples_end_ - start_);
  task.collate = static_cast<float>(collate_end_ - samples_end_);
  task.sending = static_cast<float>(now - collate_end_);
  timing_.samples += samples_end_ - start_;
  timing_.collate += collate_end_ - samples_end_;
  timing_.sending += now - collate_end_;
  if (timing_.tasks == 0) timing_.first_samples = samples_end_ - start_;
  timing_.tasks += 1;
}

void Meter::end_share(double now) {
  if (step_ != Step::kCollate) return;
  const bool is_probed = std::exchange(is_probed_, false);
  end_collate(samples_end_);
  probes_left_ -= is_probed;
  end_sending(now);
  timing_.shares += 1;
}

void Meter::set_slowest(std::string_view text) {
  std::array<std::uint64_t, Timing::kSlowestWords> words{};
  text.copy(reinterpret_cast<char*>(words.data()), sizeof words);
  for (std::size_t i = 0; i < words.size(); ++i) timing_.slowest[i] = words[i];
}

}  // namespace shmloader
