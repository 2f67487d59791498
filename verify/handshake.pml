/* The sleep/wake handshake of csrc/core/ring.h, as TrainerEnd and WorkerEnd use it: a task ring and
 * a result ring. Each process reads one ring and sleeps on a doorbell. Its Sender's thread writes
 * the other ring and sleeps on a futex. Each statement is one access to shared memory.
 * Spin interleaves them in every order, which is what seq_cst promises. No sleep has a timeout, so
 * a lost wake-up is a deadlock, which Spin calls an invalid end state.
 *
 * FAULT breaks the handshake on purpose. See model.sh.
 */

#define CAPACITY 2
#define TASKS 2
#define TASK_BYTES 3 /* Both are longer than a ring, so that writers must sleep too. */
#define RESULT_BYTES 3

#define NONE 0
#define NO_RECHECK_IN_TASK_READER 1
#define NO_RECHECK_IN_TASK_WRITER 2
#define NO_RECHECK_IN_RESULT_READER 3
#define NO_RECHECK_IN_RESULT_WRITER 4
#define RECHECK_BEFORE_FLAG 5 /* As a processor may do if the flag's store is only a release. */

typedef Ring {
  byte written;
  byte consumed;
  bit reader_asleep;
  bit writer_asleep
}

Ring tasks, results;
bit trainer_bell, worker_bell;
bit trainer_parked, worker_parked; /* Whether the sending thread is in the kernel's futex queue. */
byte unsent_tasks, unsent_results; /* In bytes. */

/* Doorbell::wait is a poll and then a read, which also takes any ring that came in between. */
inline wait(bell) {
  bell == 1;
  bell = 0
}

/* The kernel compares the flag and queues the thread in one step. */
inline futex_wait(asleep, parked) {
  atomic { parked = asleep };
  parked == 0
}

/* Rings a doorbell with 1, or wakes a futex with 0. */
inline wake_if_asleep(asleep, what, value) {
  if
  :: asleep ->
    if
    :: atomic { asleep -> asleep = 0 }; what = value
    :: else
    fi
  :: else
  fi
}

/* RingReader::arm and RingWriter::arm. The caller sleeps if `stuck` comes out true. */
inline arm(asleep, condition, fault) {
  if
  :: FAULT == fault -> asleep = 1; stuck = true
  :: FAULT == RECHECK_BEFORE_FLAG -> stuck = condition; asleep = 1
  :: else -> asleep = 1; stuck = condition
  fi
}

/* A side moves all the bytes that it saw it could, or just one. */
inline some_of(count, most) {
  if
  :: count > most -> count = most
  :: else
  fi;
  if
  :: count > 1 -> count = 1
  :: skip
  fi
}

/* Sender's thread: MessageWriter::pump, and the sleep when that ends armed. */
inline send(ring, backlog, reader_bell, parked, fault) {
end:
  do
  :: backlog > 0 ->
    n = CAPACITY - (ring.written - ring.consumed);
    some_of(n, backlog);
    if
    :: n > 0 ->
      backlog = backlog - n;
      ring.written = ring.written + n;
      assert(ring.written - ring.consumed <= CAPACITY);
      wake_if_asleep(ring.reader_asleep, reader_bell, 1)
    :: else ->
      arm(ring.writer_asleep, (ring.written - ring.consumed == CAPACITY), fault);
      if
      :: stuck -> futex_wait(ring.writer_asleep, parked)
      :: else
      fi
    fi
  od
}

/* MessageReader::poll. It leaves in `n` how many bytes it read. */
inline poll(ring, wanted, writer_parked) {
  n = ring.written - ring.consumed;
  some_of(n, wanted);
  if
  :: n > 0 ->
    wanted = wanted - n;
    ring.consumed = ring.consumed + n;
    assert(ring.consumed <= ring.written);
    wake_if_asleep(ring.writer_asleep, writer_parked, 0)
  :: else
  fi
}

active proctype trainer() {
  byte unposted = TASKS, unread = TASKS * RESULT_BYTES, n;
  bool stuck;
  do
  :: unposted > 0 -> unposted--; unsent_tasks = unsent_tasks + TASK_BYTES
  :: unread > unposted * RESULT_BYTES ->
    poll(results, unread, worker_parked);
    if
    :: unread > unposted * RESULT_BYTES ->
      arm(results.reader_asleep, (results.written == results.consumed),
          NO_RECHECK_IN_RESULT_READER);
      if
      :: stuck -> wait(trainer_bell)
      :: else
      fi;
      results.reader_asleep = 0
    :: else
    fi
  :: unread == 0 -> break
  od
}

active proctype worker() {
  byte done, unread, n;
  bool stuck;
  do
  :: done < TASKS ->
    unread = TASK_BYTES;
    do
    :: poll(tasks, unread, trainer_parked);
      if
      :: unread == 0 -> break
      :: else -> arm(tasks.reader_asleep, (tasks.written == tasks.consumed),
                     NO_RECHECK_IN_TASK_READER)
      fi;
      if
      :: stuck -> wait(worker_bell)
      :: else
      fi
    od;
    unsent_results = unsent_results + RESULT_BYTES;
    done++
  :: else -> break
  od
}

active proctype task_sender() {
  byte n;
  bool stuck;
  send(tasks, unsent_tasks, worker_bell, trainer_parked, NO_RECHECK_IN_TASK_WRITER)
}

active proctype result_sender() {
  byte n;
  bool stuck;
  send(results, unsent_results, trainer_bell, worker_parked, NO_RECHECK_IN_RESULT_WRITER)
}

/* Another worker, an order or a signal wakes a sleeper for nothing. */
active proctype stray_ring() {
  if
  :: trainer_bell = 1
  :: worker_bell = 1
  fi
}
