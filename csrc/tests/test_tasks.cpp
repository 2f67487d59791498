// The trainer's half of the talk: tasks, orders, and what it can tell of the worker.
#include "tests/fixtures.h"

namespace shmloader::testing {
namespace {

TEST(tasks_larger_than_the_ring_wait_in_a_backlog_that_poll_sends_on) {
  Link link(0);
  for (std::uint64_t i = 0; i < 3; ++i) link.trainer->post(pattern(i, 100 * KiB));
  for (std::uint64_t i = 0; i < 3; ++i) {
    std::optional<Message> task;
    while (!(task = link.worker.next_task())) CHECK(!link.trainer->poll());
    CHECK(is_pattern(task->front().bytes.span(), i, 100 * KiB));
  }
}

TEST(an_order_passes_a_full_task_ring) {
  Link link(0);
  link.trainer->post(pattern(1, 100 * KiB));
  CHECK(!rang(link.trainer->worker_bell_fd()));
  link.trainer->order(kFinish);
  CHECK(rang(link.trainer->worker_bell_fd()));
  CHECK(link.worker.ordered(kFinish) && !link.worker.ordered(kStop));
}

TEST(the_current_task_is_the_one_taken_last) {
  Link link(0);
  link.trainer->post(pattern(0, 8));
  CHECK(!link.trainer->current_task());
  for (std::uint64_t i = 0; i < 5; ++i) {
    CHECK(link.worker.next_task());
    link.trainer->post(pattern(i + 1, 8));
    CHECK(is_pattern(link.trainer->current_task().value().span(), i, 8));
  }
}

TEST(a_link_is_not_drained_at_any_step_from_task_to_result) {
  Link link(0);
  link.worker.enter(Phase::kIdle);
  CHECK(link.trainer->drained());
  link.trainer->post(pattern(1, 8));
  CHECK(!link.trainer->drained());
  CHECK(link.worker.next_task() && !link.trainer->drained());
  link.worker.post({{pattern(2, 8), nullptr, Route::kStreamed}});
  link.worker.pump();
  link.worker.enter(Phase::kIdle);
  CHECK(!link.trainer->drained());
  CHECK(link.trainer->poll() && link.trainer->drained());
}

}  // namespace
}  // namespace shmloader::testing
