// The trainer's half of the talk: tasks, orders, and what it can tell of the worker.
#include "tests/fixtures.h"

namespace shmloader::testing {
namespace {

TEST(tasks_larger_than_the_ring_arrive_while_the_trainer_is_away) {
  Link link(0);
  for (std::uint64_t i = 0; i < 3; ++i) link.trainer->post(pattern(i, 100 * KiB));
  for (std::uint64_t i = 0; i < 3; ++i) CHECK(is_pattern(link.next_task().span(), i, 100 * KiB));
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
    link.next_task();
    link.trainer->post(pattern(i + 1, 8));
    CHECK(is_pattern(link.trainer->current_task().value().span(), i, 8));
  }
}

TEST(a_link_is_not_drained_at_any_step_from_task_to_result) {
  Link link(0);
  link.worker.pause();
  CHECK(link.trainer->drained());
  link.trainer->post(pattern(1, 8));
  CHECK(!link.trainer->drained());
  CHECK(link.worker.task_ready() && !link.trainer->drained());
  link.worker.take_task();
  CHECK(!link.trainer->drained());
  link.worker.post({{pattern(2, 8), nullptr, Route::kStreamed}});
  link.worker.pause();
  CHECK(!link.trainer->drained());
  CHECK(link.trainer->poll() && link.trainer->drained());
}

TEST(nor_while_a_result_waits_for_room) {
  Link link(0);
  link.worker.post({{pattern(2, MiB), nullptr, Route::kStreamed}});
  do {
    link.worker.pause();
    CHECK(!link.trainer->drained() && !link.worker.wanted());
  } while (!link.trainer->poll());
}

}  // namespace
}  // namespace shmloader::testing
