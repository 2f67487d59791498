#include "python/trainer_link.h"

#include <sched.h>

namespace shmloader {

bool TrainerLink::send_plain(py::handle task) {
  Draft draft;
  if (!draft.add_plain(task)) return false;
  send(draft);
  return true;
}

void TrainerLink::send(Draft& draft) {
  if (end()) end()->post(pack_flat(draft.parcel()));
}

void TrainerLink::order(Order order) {
  if (end()) end()->order(order);
}

void TrainerLink::close() {
  last_status_ = status();
  pending_.reset();
  end_.reset();
}

py::object Inbox::receive(std::optional<double> timeout) {
  // Waking a halted core costs more than a small batch takes to make. So when the last wait was
  // that short we stay up, and yield: a worker that wants this core still gets it.
  constexpr double kSpinSeconds = 100e-6;
  const Deadline deadline(timeout);
  for (bool waited = false; !std::exchange(interrupted_, false); waited = true) {
    if (const auto position = poll()) {
      if (waited) spin_ = deadline.spent() < 3 * kSpinSeconds;
      return take(*position);
    }
    const int ms = deadline.remaining_ms();
    if (ms == 0) {
      spin_ = false;
      break;
    }
    if (spin_ && deadline.spent() < kSpinSeconds) {
      without_gil(::sched_yield);
      continue;
    }
    const bool quiet = std::ranges::all_of(
        links_, [](const auto& link) { return !link->end() || link->end()->arm(); });
    // Without the sleep too, so that a long stream leaves room for other threads and Ctrl-C.
    without_gil([&] {
      if (quiet) bell_->wait(ms);
    });
    for (const auto& link : links_) {
      if (link->end()) link->end()->disarm();
    }
  }
  return py::none();
}

void Inbox::interrupt() {
  interrupted_ = true;
  bell_->ring();
}

std::optional<std::size_t> Inbox::poll() {
  // In turn, so that a fast worker cannot starve the others.
  for (std::size_t tried = 0; tried < links_.size(); ++tried) {
    const std::size_t position = (next_ + tried) % links_.size();
    TrainerLink& link = *links_[position];
    if (!link.end()) continue;
    if (!link.pending_) link.pending_ = link.end()->poll();
    if (link.pending_) {
      next_ = position + 1;
      return position;
    }
  }
  return std::nullopt;
}

py::object Inbox::take(std::size_t position) {
  TrainerLink& link = *links_[position];
  Message message = *std::exchange(link.pending_, std::nullopt);
  Unpacked parcel = unpack(message);
  py::object item;
  try {
    try {
      item = decode(parcel);
    } catch (py::error_already_set& error) {
      if (!error.matches(PyExc_Exception)) throw;
      const py::object failure = decode_error(position, parcel.label.ticket);
      if (error.trace()) PyException_SetTraceback(error.value().ptr(), error.trace().ptr());
      PyException_SetCause(failure.ptr(), error.value().inc_ref().ptr());
      py::set_error(decode_error, failure);
      throw py::error_already_set();
    }
    // A signal that came meanwhile would otherwise raise just after the item has left us.
    if (PyErr_CheckSignals() != 0) throw py::error_already_set();
  } catch (const py::error_already_set& error) {
    if (!error.matches(decode_error) && link.end()) link.pending_ = std::move(message);
    throw;
  }
  if (parcel.label.is_batch) {
    const Route route = route_of(message);
    ++link.received_.batches[static_cast<std::size_t>(route)];
    for (const Part& part : message) link.received_.bytes += part.bytes.size;
    streamed_ |= route == Route::kStreamed;
  }
  return item;
}

}  // namespace shmloader
