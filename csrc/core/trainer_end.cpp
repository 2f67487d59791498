#include "core/trainer_end.h"

namespace shmloader {
namespace {

// Holding many small batches is common (gradient accumulation), and cheaper than copying them.
constexpr std::size_t kFreeAllowance = 64 * MiB;

// A batch kept from a closed loader keeps a mapping, and the kernel allows 65,530 in all.
constexpr std::size_t kMaxMappings = 2048;

}  // namespace

TrainerEnd::TrainerEnd(Segment segment, std::size_t control_bytes,
                       std::shared_ptr<Doorbell> own_bell, std::size_t depth)
    : segment_(std::move(segment)),
      control_mapping_(segment_.map(control_bytes)),
      control_({control_mapping_->data(), control_bytes}),
      own_bell_(std::move(own_bell)),
      tasks_({header().tasks, control_.task_ring(), worker_bell_}),
      results_({header().results, control_.result_ring(), worker_bell_}),
      ledger_(std::make_shared<Ledger>(control_mapping_)),
      known_size_(segment_.size()),
      depth_(depth),
      allowance_(kFreeAllowance) {
  if (known_size_ < control_bytes) throw std::invalid_argument("the segment is not committed");
  // An arena of fixed size must keep room for the batches on their way.
  if (known_size_ > control_bytes) {
    allowance_ = std::min(allowance_, (known_size_ - control_bytes) / 2);
  }
}

TrainerEnd::~TrainerEnd() {
  if (inherited()) return;
  order(kStop);
  try {
    reap_forks();
    // The header stays: a worker that is still running must see the order.
    ledger_->close(segment_, round_up(sizeof(Header), page_size()));
  } catch (const std::exception&) {
    // Then the memory goes with the last mapping instead.
  }
}

void TrainerEnd::post(Bytes task) {
  const std::uint64_t taken = header().status.tasks_taken.load(std::memory_order_relaxed);
  while (recent_tasks_.size() > 1 && tasks_posted_ - recent_tasks_.size() + 1 < taken) {
    recent_tasks_.pop_front();
  }
  tasks_.post({Part::streamed(task)});
  recent_tasks_.push_back(std::move(task));
  ++tasks_posted_;
  tasks_.pump();
}

void TrainerEnd::order(Order order) {
  // Release: pairs with WorkerEnd::ordered. The ring is unconditional, so it needs no handshake.
  header().orders.fetch_or(order, std::memory_order_release);
  worker_bell_.ring();
}

std::optional<Message> TrainerEnd::poll() {
  tasks_.pump();
  std::optional<Message> message = results_.poll();
  if (!message) return message;
  reap_forks_lazily();
  for (const Part& part : *message) check(part.record);
  const bool copy_out = hoarding(*message);
  for (Part& part : *message) {
    if (part.record.route != Route::kStreamed) attach(part, copy_out);
  }
  return message;
}

void TrainerEnd::check(const PartRecord& record) {
  if (record.route == Route::kStreamed) return;
  const auto inside = [&] {
    return record.offset >= control_mapping_->size() && record.offset < known_size_ &&
           record.size <= known_size_ - record.offset;
  };
  if (!inside()) known_size_ = segment_.size();
  if (!inside() || record.size == 0 || record.slot >= kSlots) {
    throw CorruptSegment("a block lies outside the arena");
  }
}

bool TrainerEnd::hoarding(const Message& message) {
  std::size_t bytes = 0;
  for (const Part& part : message) {
    if (part.record.route != Route::kStreamed) bytes += round_up(part.record.size, page_size());
  }
  allowance_ = std::max(allowance_, depth_ * bytes);
  return ledger_->held_bytes() + bytes > allowance_ || Mapping::count() > kMaxMappings;
}

void TrainerEnd::attach(Part& part, bool copy_out) {
  PartRecord& record = part.record;
  const auto mapped = [&] { return mapping_ && mapping_->size() >= record.offset + record.size; };
  if (!mapped()) {
    try {
      mapping_ = segment_.map_with_room(known_size_);
    } catch (const HostError&) {
      // Out of address space. Reading the file needs only enough for this part.
      part.bytes = Bytes::on_heap(record.size);
      segment_.read(record.offset, part.bytes.span());
      header().release(record.slot);
      record.route = Route::kCopied;
      return;
    }
  }
  part.bytes = {mapping_->data() + record.offset, record.size,
                ledger_->lease(mapping_, record.slot, record.offset, record.size)};
  if (copy_out) {
    part.bytes = Bytes::copy_of(part.bytes.span());
    record.route = Route::kCopied;
  }
}

WorkerStatus TrainerEnd::status() const {
  const Status& shared = header().status;
  WorkerStatus status;
  status.phase = static_cast<Phase>(shared.phase.load(std::memory_order_acquire) % kPhases);
  status.interrupts = shared.interrupts.load(std::memory_order_relaxed);
  for (std::size_t i = 0; i < kPhases; ++i) {
    status.nanoseconds[i] = shared.nanoseconds[i].load(std::memory_order_relaxed);
  }
  status.peak_bytes = shared.peak_bytes.load(std::memory_order_relaxed);
  status.segment_bytes = segment_.size();
  return status;
}

std::optional<Bytes> TrainerEnd::current_task() const {
  const std::uint64_t taken = header().status.tasks_taken.load(std::memory_order_relaxed);
  const std::uint64_t later = tasks_posted_ - taken;
  if (later >= recent_tasks_.size()) return std::nullopt;
  return recent_tasks_[recent_tasks_.size() - 1 - later];
}

bool TrainerEnd::drained() const {
  // In this order. The worker leaves kIdle before it counts a task, and publishes the result
  // before it is idle again.
  const Header& shared = header();
  return shared.status.tasks_taken.load(std::memory_order_acquire) == tasks_posted_ &&
         status().phase == Phase::kIdle &&
         shared.results.written.load(std::memory_order_acquire) ==
             shared.results.consumed.load(std::memory_order_relaxed);
}

std::string TrainerEnd::shortage() const {
  const Status& status = header().status;
  const std::size_t length = status.shortage_length.load(std::memory_order_acquire);
  return {status.shortage.data(), std::min(length, status.shortage.size())};
}

}  // namespace shmloader
