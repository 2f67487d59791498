/* A model of csrc/ipc/board.h: one slot, and two workers that share its task's samples.
 *
 * The trainer posts two tasks in turn. It may replace the first at any moment, as it does at a
 * new epoch. A worker may be killed at any step, and the trainer then withdraws the task if that
 * worker had touched it. Whoever collates must have exactly that task's samples. The last task
 * must be collated or withdrawn: otherwise the trainer waits for ever, an invalid end state.
 */
#define NONE 0
#define NO_CHECK_AFTER_READING 1
#define PIECE_FREED_AT_ONCE 2
#define CLAIM_BEFORE_ENTERING 3
#define SETTLE_BEFORE_PIECE 4

#define WORKERS 2
#define SAMPLES 3

byte serial, unclaimed, unsettled; /* The slot's word. */
byte posted;                       /* The task's bytes. */
byte cell_serial[WORKERS];
bit has_piece[WORKERS];
/* Each worker's block: the task whose samples it holds, and how many. 0 once it is freed. */
byte piece_task[WORKERS], piece_count[WORKERS];
bit dead[WORKERS], doomed;
byte collated[3];

#define ENTER has_piece[me] = 0; cell_serial[me] = ticket

active [WORKERS] proctype worker() {
  byte me = _pid, ticket, task, count, other, got_task, got_count;
  bit last, is_open;
  {
end_idle:
    do
    :: atomic { piece_task[me] && serial != ticket -> piece_task[me] = 0 }
    :: atomic { unclaimed > 0 && !piece_task[me] -> ticket = serial; count = 0; last = 0 }
#if FAULT != CLAIM_BEFORE_ENTERING
       ENTER;
#endif
       atomic {
         if
         :: serial == ticket && unclaimed > 0 -> unclaimed--; count = 1
         :: else
         fi
       }
#if FAULT == CLAIM_BEFORE_ENTERING
       ENTER;
#endif
       task = posted;
       if
       :: count == 0 || serial != ticket
       :: else ->
          do
          :: atomic { serial == ticket && unclaimed > 0 -> unclaimed--; count++ }
          :: serial != ticket || unclaimed == 0 -> break
          od;
          atomic {
            if
            :: serial == ticket && unsettled == count -> unsettled = 0; last = 1
            :: else
            fi
          }
          if
          :: last
          :: else ->
#if FAULT != SETTLE_BEFORE_PIECE
             piece_task[me] = task; piece_count[me] = count; has_piece[me] = 1;
#endif
             atomic {
               if
               :: serial == ticket -> unsettled = unsettled - count; last = (unsettled == 0)
               :: else
               fi
             }
#if FAULT == SETTLE_BEFORE_PIECE
             piece_task[me] = task; piece_count[me] = count; has_piece[me] = 1;
#elif FAULT == PIECE_FREED_AT_ONCE
             piece_task[me] = 0;
#endif
          fi;
          if
          :: last ->
             other = 1 - me; got_task = task; got_count = 0;
             if
             :: cell_serial[other] == ticket ->
                if
                :: has_piece[other] -> got_task = piece_task[other]; got_count = piece_count[other]
                :: else
                fi
             :: else
             fi;
             atomic {
               is_open = (serial == ticket || FAULT == NO_CHECK_AFTER_READING);
               if
               :: is_open ->
                  assert(got_task == task && count + got_count == SAMPLES && task == ticket / 2);
                  assert(collated[task] == 0);
                  serial = ticket | 1
               :: else
               fi
             }
             if
             :: is_open -> collated[task]++
             :: else
             fi
          :: else
          fi
       fi
    od
  } unless { doomed && me == 0 };
  dead[me] = 1
}

active proctype killer() {
  if
  :: doomed = 1
  :: skip
  fi
}

active proctype trainer() {
  byte task;
  for (task : 1 .. 2) {
    d_step { serial = serial | 1; unclaimed = 0; unsettled = 0 }
    posted = task;
    d_step { serial++; unclaimed = SAMPLES; unsettled = SAMPLES }
  }
  if
  :: collated[2]
  :: dead[0] && cell_serial[0] == 4 ->
     d_step { serial = serial | 1; unclaimed = 0; unsettled = 0 }
     piece_task[0] = 0 /* The dead worker's blocks are freed only now. */
  fi
}
