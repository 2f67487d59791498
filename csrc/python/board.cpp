#include "python/board.h"

#include "python/arena_alloc/arena_allocator.h"
#include "python/segment.h"
#include "python/trainer.h"
#include "python/worker.h"

namespace shmloader {
namespace {

// Batches may always be loaded ahead up to this size in all.
constexpr std::size_t kFreeWindowBytes = 16 * MiB;

// It ignores all requests in a forked child.
class TrainerBoard {
 public:
  TrainerBoard(const Inbox& inbox, const Segment& segment, Board::Shape shape)
      : board(segment, shape), inbox_(inbox) {}

  // Returns false, having posted nothing, if the task is too large for a slot.
  bool post(std::uint64_t id, std::size_t samples, BatchEncoder& task) {
    task.locate();
    const Bytes bytes = pack_flat(task.batch());
    if (bytes.size > board.shape().task_bytes()) return false;
    if (owner_.inherited()) return true;
    if (id == 0) {
      set_due(0);
      hints().samples_stay.store(0, std::memory_order_relaxed);
    }
    const bool can_split = samples > 0 && samples <= Board::kMostSamples;
    board.post(id, can_split ? static_cast<std::uint32_t>(samples) : 1, bytes.span());
    wake(id == 0);
    return true;
  }

  void withdraw_all() {
    if (owner_.inherited()) return;
    for (std::size_t slot = 0; slot < board.shape().slots; ++slot) board.withdraw(slot);
  }

  // The ids of the tasks in which a dead worker had a part. Nobody else will start on them.
  std::vector<std::uint64_t> withdraw_from(std::size_t worker) {
    std::vector<std::uint64_t> ids;
    for (std::size_t slot = 0; slot < board.shape().slots && !owner_.inherited(); ++slot) {
      if (const std::optional<std::uint64_t> id = board.task_touched_by(slot, worker)) {
        board.withdraw(slot);
        ids.push_back(*id);
      }
    }
    return ids;
  }

  bool holds_back() const {
    return hints().window.load(std::memory_order_relaxed) < board.shape().slots;
  }

  void note_starved() {
    if (!owner_.inherited() && !hints().is_starved.exchange(1, std::memory_order_relaxed)) {
      wake(true);
    }
  }

  void note_delivery(std::uint64_t id) {
    if (owner_.inherited()) return;
    set_due(id + 1);
    const Arena* const arena = inbox_.arena();
    if (!holds_back() || !arena) return;
    const std::size_t free = kFreeWindowBytes / (arena->demand().batch_bytes() + 1);
    const bool grows = free > hints().window.load(std::memory_order_relaxed);
    if (grows) hints().window.store(free, std::memory_order_relaxed);
    wake(grows);
  }

  BoardHints& hints() const { return board.hints(); }

  Board board;

 private:
  void set_due(std::uint64_t id) {
    hints().is_starved.store(0, std::memory_order_relaxed);
    hints().due.store(id, std::memory_order_relaxed);
  }

  void wake(bool all) {
    hints().changes.fetch_add(1, std::memory_order_seq_cst);
    const double now = monotonic_seconds();
    inbox_.wake(now - std::exchange(woke_at_, now) > kBurstSeconds || all);
  }

  const Inbox& inbox_;
  Owner owner_;
  double woke_at_ = 0;
};

std::span<std::byte> bytes_of(const py::buffer_info& buffer) {
  return {static_cast<std::byte*>(buffer.ptr),
          static_cast<std::size_t>(buffer.size * buffer.itemsize)};
}

// Whether the caller must collate, or None if nobody will.
std::optional<bool> is_last(Board::Settled settled) {
  if (settled == Board::Settled::kWithdrawn) return std::nullopt;
  return settled == Board::Settled::kLast;
}

void bind_trainers_side(py::module_& m) {
  using Self = TrainerBoard;
  using Learnt = std::tuple<std::uint64_t, double, double>;
  m.def("board_bytes", [](std::size_t workers, std::size_t slots) {
    return Board::Shape{workers, slots}.bytes();
  });
  py::class_<Self> board(m, "TrainerBoard");
  board.def(py::init([](const Inbox& inbox, const PySegment& file, std::size_t workers,
                        std::size_t slots, Learnt learnt) {
              auto self = std::make_unique<Self>(inbox, file.segment, Board::Shape{workers, slots});
              self->hints().window.store(std::get<0>(learnt), std::memory_order_relaxed);
              self->hints().loading_seconds.store(std::get<1>(learnt), std::memory_order_relaxed);
              self->hints().travel_seconds.store(std::get<2>(learnt), std::memory_order_relaxed);
              return self;
            }),
            py::keep_alive<1, 2>());
  board.def("learnt", [](const Self& self) {
    return Learnt(self.hints().window.load(std::memory_order_relaxed),
                  self.hints().loading_seconds.load(std::memory_order_relaxed),
                  self.hints().travel_seconds.load(std::memory_order_relaxed));
  });
  board.def("post", &Self::post).def("withdraw_all", &Self::withdraw_all);
  board.def("post_plain", [](Self& self, std::uint64_t id, std::size_t samples, py::handle task) {
    BatchEncoder encoder;
    return encoder.add_plain(task) ? std::optional(self.post(id, samples, encoder)) : std::nullopt;
  });
  board.def("withdraw_from", &Self::withdraw_from).def("holds_back", &Self::holds_back);
  board.def("note_starved", &Self::note_starved).def("note_delivery", &Self::note_delivery);
  board.def("has_unsettled", [](const Self& self) { return self.board.has_unsettled(); });
  board.def("task", [](const Self& self, std::uint64_t id) {
    std::optional<Bytes> task = self.board.task(id);
    return task ? decode_task(std::move(*task)) : py::none();
  });
}

void bind_workers_side(py::module_& m) {
  using Self = BoardSeat;
  py::class_<Self, std::shared_ptr<Self>> seat(m, "BoardSeat");
  seat.def(py::init([](PyWorkerEndpoint& worker, NativeHandle file, std::size_t workers,
                       std::size_t slots, std::size_t index) {
    const Board::Shape shape{workers, slots};
    Board board(Segment::open(file, shape.bytes()), shape);
    return worker.seat = std::make_shared<Self>(worker.endpoint, std::move(board), index);
  }));
  seat.def_readwrite("may_split", &Self::may_split);
  seat.def("join", [](Self& self) -> py::object {
    std::optional<Self::Job> job = self.join();
    if (!job) return py::none();
    py::object task = decode_task(std::move(job->task));
    ArenaAllocator::instance().open(self.endpoint());
    return py::make_tuple(task, job->position);
  });
  seat.def("claim", &Self::claim).def("skip_the_rest", &Self::skip_the_rest);
  seat.def("settle_if_last", [](Self& self) { return is_last(self.settle_if_last()); });
  seat.def("settle", [](Self& self, const std::vector<py::buffer>& parts, double travel_seconds) {
    std::vector<py::buffer_info> held;
    std::vector<std::span<const std::byte>> spans;
    for (const py::buffer& part : parts)
      spans.push_back(bytes_of(held.emplace_back(part.request())));
    return is_last(self.settle(spans, travel_seconds));
  });
  seat.def("pieces", [](const Self& self) {
    std::vector<std::size_t> offsets;
    for (const Range piece : self.pieces()) offsets.push_back(piece.offset);
    return offsets;
  });
  seat.def("read", [](const Self& self, std::size_t offset, const py::buffer& into) {
    return self.read(offset, bytes_of(into.request(true)));
  });
  seat.def("end", &Self::end);
}

}  // namespace

void bind_board(py::module_& m) {
  bind_trainers_side(m);
  bind_workers_side(m);
}

}  // namespace shmloader
