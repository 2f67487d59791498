#include "ipc/arena.h"

#include <bit>
#include <chrono>
#include <thread>

namespace shmloader {
namespace {

constexpr std::size_t kWordBits = 64;

// Calls `action(word, mask)` for each word that holds some of the bits [first, end), until it
// returns false. Returns the first bit of the mask that was refused, or `end` if none was.
template <class Action>
std::size_t for_each_word(std::size_t first, std::size_t end, Action action) {
  while (first < end) {
    const std::size_t count = std::min(kWordBits - first % kWordBits, end - first);
    const std::uint64_t mask = ~std::uint64_t{0} >> (kWordBits - count) << first % kWordBits;
    if (!action(first / kWordBits, mask)) break;
    first += count;
  }
  return first;
}

void raise_to(std::atomic<std::uint64_t>& most, std::uint64_t value) {
  std::uint64_t seen = most.load(std::memory_order_relaxed);
  while (seen < value && !most.compare_exchange_weak(seen, value, std::memory_order_relaxed)) {
  }
}

}  // namespace

void Arena::Gauge::add(std::size_t bytes) {
  const std::uint64_t total = now_.fetch_add(bytes, std::memory_order_relaxed) + bytes;
  raise_to(peak_, total - std::min(total, inherited_.load(std::memory_order_relaxed)));
}

void Arena::Gauge::inherit() {
  inherited_.store(now(), std::memory_order_relaxed);
  peak_.store(0, std::memory_order_relaxed);
}

std::size_t Arena::table_bytes(std::size_t size) {
  const std::size_t words = size / granule() / kWordBits + 1;
  return whole_pages(sizeof(Header) + words * sizeof(Word));
}

Arena::Arena(Segment segment, Shape shape)
    : segment_(std::make_shared<Segment>(std::move(segment))),
      shape_(shape),
      begin_(table_bytes(shape.size)),
      granules_((shape.segment_bytes() - begin_) / granule()),
      table_(segment_->map(begin_)),
      header_(*reinterpret_cast<Header*>(table_->data())),
      words_(reinterpret_cast<Word*>(table_->data() + sizeof(Header))) {
  const std::size_t needed = shape.grows ? begin_ : begin_ + capacity();
  if (segment_->accessible_bytes(needed) < needed) {
    throw std::invalid_argument("the arena is not committed");
  }
}

void Arena::initialise() {
  const Range first_page{0, page_size()};
  const bool punches = segment_->discard(first_page) && table_->discard(first_page);
  segment_->commit(first_page);
  header_.punches_holes.store(punches, std::memory_order_relaxed);
  demand().cap_spare(SIZE_MAX);
  demand().set_trainer_waits(true);
}

std::size_t Arena::reach() const {
  return std::min<std::size_t>(header_.reach.load(std::memory_order_relaxed), granules_);
}

std::size_t Arena::spare() const {
  const std::size_t committed = shape_.grows ? header_.committed.now() : capacity();
  return committed - std::min(committed, used());
}

std::size_t Arena::peak_committed() const {
  if (!shape_.grows) return shape_.segment_bytes();
  // Memory that an earlier iterator committed counts as far as this one has used it.
  return begin_ + std::max(header_.committed.peak(), peak_used());
}

// The first run of `least` or more granules that are set in `bits(word)`, cut off at `most`.
template <class Bits>
std::optional<Arena::Run> Arena::first_run(Run within, std::size_t least, std::size_t most,
                                           Bits bits) const {
  Run run{within.first, 0};
  while (run.end() < within.end() && run.count < most) {
    const std::size_t at = run.end();
    const std::size_t left = std::min(kWordBits - at % kWordBits, within.end() - at);
    const std::uint64_t word = bits(words_[at / kWordBits]) >> at % kWordBits;
    if (word & 1) {
      run.count += std::min(static_cast<std::size_t>(std::countr_one(word)), left);
    } else if (run.count >= least) {
      break;
    } else {
      run = {at + std::min(static_cast<std::size_t>(std::countr_zero(word)), left), 0};
    }
  }
  if (run.count < least) return std::nullopt;
  return Run{run.first, std::min(run.count, most)};
}

// Takes the lowest room that fits, so that spare granules gather at the end of the segment.
std::optional<Arena::Run> Arena::find_room(std::size_t count, bool may_grow) const {
  if (shape_.grows) {
    const auto run = first_run({0, reach()}, count, count, [](Word& word) { return word.spare(); });
    if (run || !may_grow) return run;
  }
  return first_run({0, granules_}, count, count,
                   [](Word& word) { return ~word.taken.load(std::memory_order_relaxed); });
}

bool Arena::claim(Run run) {
  const std::size_t end = for_each_word(run.first, run.end(), [&](auto word, std::uint64_t mask) {
    std::atomic<std::uint64_t>& taken = words_[word].taken;
    std::uint64_t seen = taken.load(std::memory_order_relaxed);
    // Acquire: the last owner's accesses precede ours. Pairs with unclaim(). seq_cst also puts this
    // claim before our loads of `closed` and `truncating`.
    while (!(seen & mask)) {
      if (taken.compare_exchange_weak(seen, seen | mask, std::memory_order_seq_cst)) return true;
    }
    return false;
  });
  if (end < run.end()) unclaim({run.first, end - run.first});
  // close() discards the table, after which a block that the trainer keeps would look free.
  return end == run.end() && !header_.closed.load(std::memory_order_seq_cst);
}

void Arena::unclaim(Run run) {
  for_each_word(run.first, run.end(), [&](std::size_t word, std::uint64_t mask) {
    // Release: our last access to the block precedes its reuse. Pairs with claim().
    words_[word].taken.fetch_and(~mask, std::memory_order_release);
    return true;
  });
}

std::optional<Range> Arena::allocate(std::size_t size, bool may_grow) {
  if (size == 0 || size > capacity()) return std::nullopt;
  std::optional<Run> run;
  do {
    run = find_room(round_up(size, granule()) / granule(), may_grow);
    if (!run || header_.closed.load(std::memory_order_relaxed)) return std::nullopt;
  } while (!claim(*run));
  if (!outlast_truncation()) {
    unclaim(*run);
    return std::nullopt;
  }
  header_.used.add(run->count * granule());
  if (claims_) {
    for_each_word(run->first, run->end(), [&](std::size_t word, std::uint64_t mask) {
      claims_->word(word).fetch_or(mask, std::memory_order_relaxed);
      return true;
    });
  }
  return bytes_of(*run);
}

// Waits for any truncate_spare() that began before our claim, as it may cut our block off. Gives up
// after 100 ms, as its process may be stopped, and then fails at once until that truncation ends.
bool Arena::outlast_truncation() {
  while (header_.truncating.load(std::memory_order_seq_cst)) {
    if (truncation_waits_.load(std::memory_order_relaxed) >= 200) return false;
    truncation_waits_.fetch_add(1, std::memory_order_relaxed);
    std::this_thread::sleep_for(std::chrono::microseconds(500));
  }
  truncation_waits_.store(0, std::memory_order_relaxed);
  return true;
}

void Arena::commit(Range bytes, std::byte* mapped) {
  if (!shape_.grows) return;
  const Run block = run_of(bytes);
  const auto missing = [](Word& word) { return ~word.committed.load(std::memory_order_relaxed); };
  std::optional<Run> run = first_run(block, 1, SIZE_MAX, missing);
  // The arena must grow, so any spare pieces are too small for this block. Discard some of them.
  if (run) trim_to(std::max(kFragmentBytes, used() / 8), run->count * granule());
  for (; run; run = first_run({run->end(), block.end() - run->end()}, 1, SIZE_MAX, missing)) {
    const Range range = bytes_of(*run);
    segment_->commit(range, mapped ? mapped + (range.offset - bytes.offset) : nullptr);
    raise_to(header_.reach, run->end());
    mark(*run, true);
  }
}

void Arena::mark(Run run, bool committed) {
  std::size_t changed = 0;
  for_each_word(run.first, run.end(), [&](std::size_t word, std::uint64_t mask) {
    std::atomic<std::uint64_t>& bits = words_[word].committed;
    mask &= committed ? ~bits.fetch_or(mask, std::memory_order_relaxed)
                      : bits.fetch_and(~mask, std::memory_order_relaxed);
    changed += static_cast<std::size_t>(std::popcount(mask)) * granule();
    return true;
  });
  if (committed) return header_.committed.add(changed);
  header_.committed.subtract(changed);
  header_.discards.fetch_add(1, std::memory_order_relaxed);
}

void Arena::release(Range block) {
  if (block.size == 0) return;
  if (claims_) forget_claim(*claims_, block);
  header_.used.subtract(block.size);
  unclaim(run_of(block));
}

void Arena::forget_claim(const Claims& claims, Range block) const {
  const Run run = run_of(block);
  for_each_word(run.first, run.end(), [&](std::size_t word, std::uint64_t mask) {
    claims.word(word).fetch_and(~mask, std::memory_order_relaxed);
    return true;
  });
}

void Arena::release_claims(const Claims& claims) {
  const auto claimed = [&](Word& word) {
    return claims.word(static_cast<std::size_t>(&word - words_)).load(std::memory_order_relaxed);
  };
  for (Run rest{0, granules_};
       const std::optional<Run> run = first_run(rest, 1, SIZE_MAX, claimed);) {
    // The worker may have died halfway through a commit, whose pages nothing would account for.
    if (shape_.grows && punches_holes() && segment_->discard(bytes_of(*run))) mark(*run, false);
    release(bytes_of(*run));
    rest = {run->end(), granules_ - run->end()};
  }
}

// Discards spare memory beyond `bytes`. `owed` bytes count as used but are not committed yet.
void Arena::trim_to(std::size_t bytes, std::size_t owed) {
  const std::size_t committed = header_.committed.now() + owed;
  const std::size_t excess = committed - std::min(committed, used());
  if (!shape_.grows || excess <= bytes) return;
  const std::size_t count = round_up(excess - bytes, granule()) / granule();
  punches_holes() ? punch_spare(count) : truncate_spare(count);
}

// Discards the last `count` spare granules.
void Arena::punch_spare(std::size_t count) {
  const auto is_spare = [&](std::size_t at) {
    return (words_[at / kWordBits].spare() >> at % kWordBits & 1) != 0;
  };
  for (std::size_t end = reach(); end > 0 && count > 0;) {
    Run run{end, 0};
    while (run.first > 0 && run.count < count && is_spare(run.first - 1)) {
      run = {run.first - 1, run.count + 1};
    }
    if (run.count > 0 && claim(run)) {
      if (!shape_.grows) return unclaim(run);
      // Marked first, so that a worker which is killed in between leaves the count right.
      mark(run, false);
      if (!segment_->discard(bytes_of(run))) mark(run, true);
      unclaim(run);
      count -= run.count;
    }
    end = run.count > 0 ? run.first : end - 1;
  }
}

// Scans the whole table: a block that is claimed and still being committed lies past reach().
std::size_t Arena::end_of_taken() const {
  std::size_t end = 0;
  for (std::size_t word = 0; word * kWordBits < granules_; ++word) {
    if (const std::uint64_t taken = words_[word].taken.load(std::memory_order_seq_cst)) {
      end = word * kWordBits + static_cast<std::size_t>(std::bit_width(taken));
    }
  }
  return end;
}

// Discards up to `count` granules from the end of the segment. A claim cannot guard this, as
// another process may commit past the end. So we set `truncating` and then look for claims, while
// allocate() claims and then looks at `truncating`.
void Arena::truncate_spare(std::size_t count) {
  if (header_.truncating.exchange(1, std::memory_order_seq_cst)) return;
  const std::size_t last_taken = end_of_taken();
  const std::size_t end = reach();
  const std::size_t first = std::max(last_taken, end - std::min(end, count));
  if (first < end && segment_->discard_end(bytes_of({first, end - first}))) {
    mark({first, end - first}, false);
    header_.reach.store(first, std::memory_order_relaxed);
  }
  // Release: pairs with outlast_truncation().
  header_.truncating.store(0, std::memory_order_seq_cst);
}

void Arena::reclaim(const std::vector<Range>& kept) {
  unclaim({0, reach()});
  std::size_t bytes = 0;
  for (const Range& block : kept) {
    claim(run_of(block));
    bytes += block.size;
  }
  header_.used.set(bytes);
  header_.truncating.store(0, std::memory_order_relaxed);
  demand().start_over(shape_.depth);
  trim();
}

void Arena::resume(std::size_t depth) {
  shape_.depth = depth;
  header_.used.inherit();
  header_.committed.inherit();
}

void Arena::close(const std::vector<Range>& kept) {
  // The first page is not discarded, as a worker that is still running must see `closed`.
  header_.closed.store(1, std::memory_order_seq_cst);
  // macOS visits each page that it is told to discard, so stop at the last that may be committed.
  const std::size_t taken = std::min(end_of_taken(), granules_);
  const std::size_t end =
      shape_.grows ? bytes_of({std::max(taken, reach()), 0}).offset : shape_.segment_bytes();
  std::size_t from = page_size();
  for (const Range& block : kept) {
    if (block.offset > from) segment_->discard({from, block.offset - from});
    from = block.end();
  }
  // Closing our handle is not enough to free the memory: a forked child may have a handle too.
  if (from < end && !segment_->discard({from, end - from})) {
    // Spare what a worker still holds: if its forked child touched that, it would get SIGBUS.
    from = std::max(from, bytes_of({taken, 0}).offset);
    if (from < end) segment_->discard_end({from, end - from});
  }
  segment_.reset();
}

Range Arena::block_around(Range bytes) {
  const auto inside = [&](std::size_t accessible) {
    const std::size_t end = std::min(accessible, begin_ + capacity());
    return bytes.offset >= begin_ && bytes.offset < end && bytes.size <= end - bytes.offset;
  };
  if (!inside(known_accessible_.load(std::memory_order_relaxed))) {
    const std::size_t size = segment_->accessible_bytes(bytes.end());
    known_accessible_.store(size, std::memory_order_relaxed);
    if (!inside(size)) throw CorruptSegment("a block lies outside the arena");
  }
  if (bytes.size == 0) throw CorruptSegment("a block is empty");
  const std::size_t first = (bytes.offset - begin_) / granule();
  const std::size_t end = round_up(bytes.offset + bytes.size - begin_, granule()) / granule();
  return bytes_of({first, end - first});
}

}  // namespace shmloader
