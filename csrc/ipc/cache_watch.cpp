#include "ipc/cache_watch.h"

#include <chrono>
#include <cstdio>
#include <tuple>

#include "os/thread.h"

namespace shmloader {
namespace {

// The thread sleeps for as long as a job that grows at this rate would take to fill the memory.
constexpr std::int64_t kGrowthInAMillisecond = 8 * MiB;
constexpr std::int64_t kShortestSleepMs = 10, kLongestSleepMs = 1000;

std::optional<std::int64_t> sum_of(const MemoryGauge::Term& term) {
  const std::unique_ptr<std::FILE, int (*)(std::FILE*)> file(std::fopen(term.path.c_str(), "re"),
                                                             std::fclose);
  if (!file) return std::nullopt;
  long long sum = 0, value = 0;
  if (term.names.empty()) {
    if (std::fscanf(file.get(), "%lld", &sum) != 1) return std::nullopt;
    return sum;
  }
  for (char line[256], name[256]; std::fgets(line, sizeof line, file.get());) {
    if (std::sscanf(line, "%255s %lld", name, &value) == 2 &&
        std::find(term.names.begin(), term.names.end(), name) != term.names.end()) {
      sum += value;
    }
  }
  if (std::ferror(file.get())) return std::nullopt;
  return sum;
}

}  // namespace

std::optional<std::int64_t> MemoryGauge::read() const {
  std::int64_t total = base;
  for (const Term& term : terms) {
    const std::optional<std::int64_t> sum = sum_of(term);
    if (!sum) return std::nullopt;
    total += term.factor * *sum;
  }
  return total;
}

CacheWatch::CacheWatch(CacheStore& store, std::vector<MemoryGauge> gauges, std::int64_t reserve)
    : state_(new State{store, std::move(gauges), reserve}) {
  try {
    state_->thread =
        start_background_thread("shmloader_cache", [state = state_.get()] { state->run(); });
  } catch (const std::system_error& refusal) {
    throw HostError("cannot start a thread (see ulimit -u): " + refusal.code().message());
  }
}

CacheWatch::~CacheWatch() {
  if (owner_.inherited()) {
    std::ignore = state_.release();  // A forked child has no thread, and the mutex may be locked.
    return;
  }
  {
    const std::lock_guard lock(state_->mutex);
    state_->stopping = true;
  }
  state_->stopped.notify_one();
  state_->thread.join();
}

std::int64_t CacheWatch::State::least_free() const {
  std::int64_t least = INT64_MAX;
  for (const MemoryGauge& gauge : gauges) least = std::min(least, gauge.read().value_or(least));
  return least;
}

void CacheWatch::State::run() {
  for (;;) {
    const std::int64_t free = least_free();
    if (free < reserve / 2) store.give_back(static_cast<std::size_t>(reserve - free));
    const std::chrono::milliseconds sleep(
        std::clamp(free / kGrowthInAMillisecond, kShortestSleepMs, kLongestSleepMs));
    std::unique_lock lock(mutex);
    if (stopped.wait_for(lock, sleep, [this] { return stopping; })) return;
  }
}

}  // namespace shmloader
