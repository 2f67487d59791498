// Messages over a ring: half-written, larger than the ring, cut off by a kill, or wrong.
#include "tests/fixtures.h"

namespace shmloader::testing {
namespace {

Message message_of(std::initializer_list<std::size_t> sizes) {
  Message message;
  for (const std::size_t size : sizes) message.push_back(Part::streamed(pattern(size, size)));
  return message;
}

bool has_parts(const std::optional<Message>& message, std::initializer_list<std::size_t> sizes) {
  return message && std::ranges::equal(*message, sizes, [](const Part& part, std::size_t size) {
           return is_pattern(part.bytes.span(), size, size);
         });
}

std::optional<Message> read_forged(std::uint64_t count, PartRecord record) {
  Ring ring(256);
  auto writer = ring.writer();
  writer.write(std::as_bytes(std::span(&count, 1)));
  writer.write(std::as_bytes(std::span(&record, 1)));
  writer.publish();
  return MessageReader(ring.reader()).poll();
}

TEST(a_half_written_message_is_withheld_at_every_byte) {
  Ring ring(256);
  MessageWriter writer(ring.writer());
  MessageReader reader(ring.reader());
  writer.post(message_of({7, 0, 30}));
  CHECK(writer.pump());
  const std::uint64_t length = ring.control.written;
  for (std::uint64_t published = 0; published < length; ++published) {
    ring.control.written = published;
    CHECK(!reader.poll());
  }
  ring.control.written = length;
  CHECK(has_parts(reader.poll(), {7, 0, 30}));
  CHECK(!reader.poll());
}

TEST(messages_larger_than_the_ring_arrive_whole_and_in_order) {
  for (const std::size_t capacity : {1u, 7u, 8u, 24u, 25u, 1000u}) {
    Ring ring(capacity);
    MessageWriter writer(ring.writer());
    MessageReader reader(ring.reader());
    const auto receive = [&] {
      std::optional<Message> message;
      while (!(message = reader.poll())) writer.pump();
      return message;
    };
    writer.post(message_of({capacity - 1, capacity, capacity + 1}));
    writer.post(message_of({100 * capacity}));
    writer.post(message_of({0}));
    CHECK(!writer.pump());
    CHECK(has_parts(receive(), {capacity - 1, capacity, capacity + 1}));
    CHECK(has_parts(receive(), {100 * capacity}));
    CHECK(has_parts(receive(), {0}));
    CHECK(writer.idle());
  }
}

TEST(a_part_in_the_arena_puts_only_its_record_in_the_ring) {
  Ring ring(64);
  MessageWriter writer(ring.writer());
  writer.post({{{MiB, 2 * MiB, Route::kInPlace}, {}}});
  CHECK(writer.pump());
  const PartRecord got = MessageReader(ring.reader()).poll().value().at(0).record;
  CHECK(got.size == MiB && got.offset == 2 * MiB && got.route == Route::kInPlace);
}

TEST(a_writer_killed_mid_write_leaves_only_whole_messages) {
  Random random(1);
  for (int round = 0; round < 50; ++round) {
    Ring ring(1000);
    const Child child([&] {
      MessageWriter writer(ring.writer());
      for (std::size_t size = 900;; size += 37) {
        writer.post(message_of({size, 5}));
        while (!writer.pump()) writer.ring().sleep();
      }
    });
    MessageReader reader(ring.reader());
    std::size_t size = 900;
    const auto poll = [&] {
      const std::optional<Message> message = reader.poll();
      if (message) CHECK(has_parts(message, {std::exchange(size, size + 37), 5}));
    };
    for (const std::size_t bytes = 3000 + random.below(9000); ring.control.written < bytes;) {
      if (reader.ring().arm()) ring.reader_bell.wait(-1);
      poll();
    }
    child.kill();
    while (!reader.ring().arm()) poll();
    CHECK(size > 900 && !reader.poll());
  }
}

TEST(a_wrong_count_size_or_route_is_corrupt) {
  const PartRecord right{0, 0, Route::kStreamed};
  CHECK(read_forged(1, right));
  CHECK_THROWS(CorruptSegment, read_forged(0, right));
  CHECK_THROWS(CorruptSegment, read_forged(~std::uint64_t{0}, right));
  CHECK_THROWS(CorruptSegment, read_forged(1, {kMaxPartBytes + 1, 0, Route::kStreamed}));
  CHECK_THROWS(CorruptSegment, read_forged(1, {1, 0, Route{3}}));
}

}  // namespace
}  // namespace shmloader::testing
