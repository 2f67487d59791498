// A thread that has a cache give memory back when the job is about to run out. It needs no GIL: one
// call, such as pickle.dumps, can hold that while it takes all the memory that is left.
#pragma once

#include <condition_variable>
#include <string>
#include <thread>
#include <vector>

#include "ipc/cache_store.h"
#include "os/fork.h"

namespace shmloader {

// How to work out the free memory under one limit: `base` plus each term. Python knows which limits
// there are, and which files tell of them.
struct MemoryGauge {
  // `factor` times the sum of the named counters in a file of "name value" lines. With no names,
  // `factor` times the number that the file holds.
  struct Term {
    std::string path;
    std::vector<std::string> names;
    std::int64_t factor;
  };

  // Nothing if a file cannot be read.
  std::optional<std::int64_t> read() const;

  std::int64_t base;
  std::vector<Term> terms;
};

class CacheWatch {
 public:
  // Whenever a gauge shows under half of `reserve`, the store gives back what makes it whole again.
  // The store must outlive this object. Throws HostError if the thread cannot start.
  CacheWatch(CacheStore& store, std::vector<MemoryGauge> gauges, std::int64_t reserve);
  ~CacheWatch();

 private:
  struct State {
    CacheStore& store;
    const std::vector<MemoryGauge> gauges;
    const std::int64_t reserve;

    std::mutex mutex{};  // Guards `stopping`.
    std::condition_variable stopped{};
    bool stopping = false;
    std::thread thread{};

    void run();
    std::int64_t least_free() const;
  };

  Owner owner_;
  std::unique_ptr<State> state_;
};

}  // namespace shmloader
