/* The sleep/wake handshake of csrc/core/ring.h, as TrainerEnd and WorkerEnd use it: a task ring and
 * a result ring, and one doorbell for each process. Each statement is one access to shared memory.
 * Spin interleaves them in every order, which is what seq_cst promises. No sleep has a timeout, so
 * a lost wake-up is a deadlock, which Spin calls an invalid end state.
 *
 * FAULT breaks the handshake on purpose. See model.sh.
 */

#define CAPACITY 2
#define TASKS 3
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

/* Doorbell::wait is a poll and then a read, which also takes any ring that came in between. */
inline wait(bell) {
  bell == 1;
  bell = 0
}

inline wake_if_asleep(asleep, bell) {
  if
  :: asleep ->
    if
    :: atomic { asleep -> asleep = 0 }; bell = 1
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

/* MessageWriter::pump. It ends with no backlog, or armed. */
inline pump(ring, backlog, reader_bell, fault) {
  stuck = false;
  do
  :: backlog > 0 && !stuck ->
    n = CAPACITY - (ring.written - ring.consumed);
    some_of(n, backlog);
    if
    :: n > 0 ->
      backlog = backlog - n;
      ring.written = ring.written + n;
      assert(ring.written - ring.consumed <= CAPACITY);
      wake_if_asleep(ring.reader_asleep, reader_bell)
    :: else -> arm(ring.writer_asleep, (ring.written - ring.consumed == CAPACITY), fault)
    fi
  :: else -> break
  od
}

/* MessageReader::poll. It leaves in `n` how many bytes it read. */
inline poll(ring, wanted, writer_bell) {
  n = ring.written - ring.consumed;
  some_of(n, wanted);
  if
  :: n > 0 ->
    wanted = wanted - n;
    ring.consumed = ring.consumed + n;
    assert(ring.consumed <= ring.written);
    wake_if_asleep(ring.writer_asleep, writer_bell)
  :: else
  fi
}

active proctype trainer() {
  byte unposted = TASKS, unsent, unread = TASKS * RESULT_BYTES, n;
  bool stuck;
  do
  :: unposted > 0 -> unposted--; unsent = unsent + TASK_BYTES
  :: unread > unposted * RESULT_BYTES ->
    pump(tasks, unsent, worker_bell, NO_RECHECK_IN_TASK_WRITER);
    poll(results, unread, worker_bell);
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
  byte done, unread, unsent, n;
  bool stuck;
  do
  :: done < TASKS ->
    unread = TASK_BYTES;
    do
    :: poll(tasks, unread, trainer_bell);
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
    unsent = RESULT_BYTES;
    do
    :: pump(results, unsent, trainer_bell, NO_RECHECK_IN_RESULT_WRITER);
      if
      :: unsent == 0 -> break
      :: else -> wait(worker_bell)
      fi
    od;
    done++
  :: else -> break
  od
}

/* Another worker, an order or a signal wakes a sleeper for nothing. */
active proctype stray_ring() {
  if
  :: trainer_bell = 1
  :: worker_bell = 1
  fi
}
