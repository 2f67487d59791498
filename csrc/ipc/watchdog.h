// Ties a worker's life to its trainer's, whatever the worker's own threads are doing.
#pragma once

#include <functional>

#include "ipc/worker_endpoint.h"
#include "os/process.h"

namespace shmloader {

// Starts a thread that lasts as long as the process. When the trainer is gone, the thread removes
// `leftovers` (files, or folders that are empty by then) and tells the worker to stop. Half a
// second later it kills the process.
void start_watchdog(std::shared_ptr<const WorkerEndpoint> endpoint, ProcessId trainer,
                    std::vector<std::string> leftovers);

// Starts a thread that calls `answer` each time that the trainer asks for the worker's stacks.
void answer_probes(std::shared_ptr<const WorkerEndpoint> endpoint, std::function<void()> answer);

// Starts a thread that kills this process as soon as `parent` is gone.
void end_with(ProcessId parent);

// Lets the trainer decide what a signal to the whole job means. From now on this process survives
// another's SIGINT. It exits at a SIGTERM that follows kTerminate, and survives any other if the
// trainer does.
void leave_signals_to_trainer(std::shared_ptr<const WorkerEndpoint> endpoint, ProcessId trainer);

}  // namespace shmloader
