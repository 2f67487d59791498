// The board: who gets which samples, and what a withdrawn posting does to those who work on it.
#include "ipc/board_seat.h"
#include "tests/fixtures.h"

namespace shmloader::testing {
namespace {

using Settled = Board::Settled;

// Its copies share one mapping, as ThreadSanitizer goes by address.
Board new_board(std::size_t workers, std::size_t slots) {
  const Board::Shape shape{workers, slots};
  Board board(committed(shape.bytes()), shape);
  board.hints().window = slots;
  return board;
}

Ticket post(Board& board, std::uint64_t id, std::uint32_t samples) {
  board.post(id, samples, pattern(id, 100).span());
  return board.offer(id % board.shape().slots).value().ticket;
}

TEST(the_worker_that_settles_the_last_sample_gets_the_other_pieces) {
  Board board = new_board(3, 2);
  const Ticket ticket = post(board, 5, 3);
  CHECK(is_pattern(board.task(5).value().span(), 5, 100) && !board.task(7));
  for (std::uint32_t worker = 0; worker < 3; ++worker) {
    board.enter(ticket, worker);
    CHECK(board.claim(ticket, 1, 1).value().left == 3 - worker);
  }
  CHECK(!board.claim(ticket, 1, 1) && !board.offer(1) && board.has_unsettled());
  CHECK(board.settle(ticket, 1, true) == Settled::kNotLast);
  board.set_piece(ticket, 2, {64, 9});
  CHECK(board.settle(ticket, 1, false) == Settled::kNotLast);
  CHECK(board.settle(ticket, 1, false) == Settled::kNotLast);  // This one has no piece.
  CHECK(board.settle(ticket, 1, true) == Settled::kLast && !board.has_unsettled());
  CHECK(board.pieces(ticket, 0).size() == 1 && board.pieces(ticket, 0)[0].offset == 64);
  CHECK(!board.has_ended(ticket) && board.end(ticket) && board.has_ended(ticket));
  CHECK(board.task_touched_by(1, 2) == 5u && !board.task_touched_by(0, 2));
}

TEST(no_step_succeeds_on_a_posting_that_was_withdrawn_or_replaced) {
  for (const bool is_replaced : {false, true}) {
    Board board = new_board(1, 1);
    const Ticket ticket = post(board, 0, 2);
    board.enter(ticket, 0);
    CHECK(board.claim(ticket, 1, 1) && board.is_open(ticket));
    is_replaced ? void(post(board, 1, 2)) : board.withdraw(0);
    CHECK(!board.claim(ticket, 1, 1) && !board.is_open(ticket) && !board.end(ticket));
    CHECK(board.settle(ticket, 1, false) == Settled::kWithdrawn && board.has_ended(ticket));
    CHECK(board.task_touched_by(0, 0).has_value() != is_replaced);
  }
}

std::optional<std::uint64_t> dealt(const Board& board, double now, bool may_split = true) {
  const std::optional<Board::Offer> offer = deal(board, may_split, now).offer;
  return offer ? std::optional(offer->id) : std::nullopt;
}

TEST(a_worker_helps_only_where_loading_takes_far_longer_than_sending) {
  Board board = new_board(2, 4);
  board.hints().travel_seconds = 0.001;
  board.claim(post(board, 1, 8), 1, 1);
  const Ticket next = post(board, 2, 8);
  board.hints().loading_seconds = 0.1;
  CHECK(dealt(board, 0) == 1u && dealt(board, 0, false) == 2u);
  board.hints().loading_seconds = 0.01;
  CHECK(dealt(board, 0) == 2u && !deal(board, true, 0).is_whole);
  board.hints().loading_seconds = 0.00001;
  CHECK(deal(board, true, 0).is_whole);
  board.claim(next, 8, 8);
  CHECK(!dealt(board, 0) && deal(board, true, 0).must_recheck);
  CHECK(dealt(board, 1) == 1u);  // Its one sample has taken a second so far.
  board.hints().loading_seconds = 0.01;
  CHECK(dealt(board, 0) == 1u);
  board.hints().samples_stay = 1;
  CHECK(!dealt(board, 1));
}

TEST(a_task_beyond_the_window_waits_until_the_trainer_does) {
  Board board = new_board(2, 4);
  board.hints().window = 2;
  post(board, 2, 8);
  CHECK(!dealt(board, 0));
  board.hints().is_starved = 1;
  CHECK(dealt(board, 0) == 2u);
  board.hints().is_starved = 0;
  board.hints().due = 1;
  CHECK(dealt(board, 0) == 2u);
}

// The samples are plain memory, so ThreadSanitizer checks that the board orders each access.
TEST(racing_workers_collate_each_task_once_and_whole) {
  constexpr std::size_t kWorkers = 3, kSlots = 2, kSamples = 5, kTasks = 3000;
  Board board = new_board(kWorkers, kSlots);
  std::vector<std::array<std::uint64_t, kSamples>> pieces(kWorkers * kTasks);
  std::vector<std::atomic<int>> collated(kTasks);
  std::atomic<bool> is_over{false};

  const auto work = [&](std::size_t worker) {
    for (; !is_over.load(); std::this_thread::yield()) {
      const std::optional<Board::Offer> offer = deal(board, true, 0).offer;
      if (!offer) continue;
      const Ticket ticket = offer->ticket;
      board.enter(ticket, worker);
      std::optional<Board::Claim> claim = board.claim(ticket, 1, 1);
      const std::optional<Bytes> task = board.task(offer->id);
      if (!claim || !task || !board.is_open(ticket)) continue;
      CHECK(is_pattern(task->span(), offer->id, 100));
      std::array<std::uint64_t, kSamples> batch{};
      std::uint32_t count = 0;
      for (; claim; ++count, claim = board.claim(ticket, 1, 1)) {
        batch[kSamples - claim->left] = offer->id + 1;
        std::this_thread::yield();
      }
      Settled settled = board.settle(ticket, count, true);
      if (settled == Settled::kNotLast) {
        pieces[offer->id * kWorkers + worker] = batch;
        board.set_piece(ticket, worker, {offer->id * kWorkers + worker, 1});
        settled = board.settle(ticket, count, false);
      }
      if (settled != Settled::kLast) continue;
      const std::vector<Range> others = board.pieces(ticket, worker);
      if (!board.end(ticket)) continue;
      for (const Range piece : others) {
        for (std::size_t at = 0; at < kSamples; ++at) batch[at] += pieces[piece.offset][at];
      }
      CHECK(std::ranges::count(batch, offer->id + 1) == kSamples);
      collated[offer->id].fetch_add(1);
    }
  };
  std::vector<std::thread> workers;
  for (std::size_t worker = 0; worker < kWorkers; ++worker) workers.emplace_back(work, worker);

  // Every third task is replaced at some moment, finished or not.
  Random random(0);
  for (std::size_t id = 0; id < kTasks + kSlots; ++id) {
    for (std::size_t n = random.below(20); n > 0; --n) std::this_thread::yield();
    while (id >= kSlots && id % 3 != 0 && collated[id - kSlots] == 0) std::this_thread::yield();
    if (id < kTasks) board.post(id, kSamples, pattern(id, 100).span());
  }
  is_over = true;
  for (std::thread& worker : workers) worker.join();
  CHECK(std::ranges::all_of(collated, [](const std::atomic<int>& count) { return count <= 1; }));
}

TEST(a_piece_is_kept_until_it_has_been_read) {
  EndpointPair pair(MiB);
  const std::shared_ptr<WorkerEndpoint> endpoint(&pair.worker, [](WorkerEndpoint*) {});
  Board board = new_board(2, 1);
  BoardSeat first(endpoint, board, 0), second(endpoint, board, 1);
  first.may_split = second.may_split = true;
  post(board, 0, 2);

  pair.trainer->post(pattern(9, 8));
  CHECK(!first.has_job());  // Its ring comes first.
  pair.next_task();
  CHECK(first.join().value().position == 0u && second.join().value().position == 1u);
  CHECK(pair.trainer->status().board_task == 1 && !first.claim());

  const Bytes sample = pattern(1, 100), copy = Bytes::on_heap(100);
  const std::span<const std::byte> parts[] = {sample.span()};
  CHECK(first.settle(parts, 0) == Settled::kNotLast && second.settle_if_last() == Settled::kLast);
  CHECK(!first.has_job() && first.patience_ms() > 0 && pair.worker.arena().used() > 0);
  CHECK(second.read(second.pieces().at(0).offset, copy.span()) && is_pattern(copy.span(), 1, 100));
  CHECK(second.end() && !second.read(0, copy.span()));
  CHECK(!first.has_job() && pair.worker.arena().used() == 0);
}

}  // namespace
}  // namespace shmloader::testing
