; Runs a kernel's parallel loops on OpenMP's threads. `native.py` fills in the placeholders.
;
; A loop ends only when every thread of its team has been on a core. On a busy machine that can take a
; scheduler's slice of several milliseconds, however short the loop is. So the caller times how long it
; waits for its team. After a stall, loops run on half the threads for a few times as long, which keeps
; stalls to a small share of the time. `native.py` has the figures.

%Job = type { ptr, ptr, i64, i64, i64, ptr, i64 }
;             body, table, tasks, threads, tasks per claim, a claim counter per thread,
;             nanoseconds that the caller spent on tasks

@tw_start_team = global ptr null ; GOMP_parallel, or null to run everything on the caller's thread
@tw_thread_number = global ptr null ; omp_get_thread_num
@tw_clock = global ptr null ; clock_gettime
@tw_backoff = global i64 $backoff ; how many times a stall's length the team stays small
@tw_small_team = global i64 1 ; how many threads a loop may use after a stall
@tw_small_until = global i64 0 ; the time on the clock, in nanoseconds, until which that holds

declare i64 @llvm.umin.i64(i64, i64)
declare i64 @llvm.umax.i64(i64, i64)
declare i64 @llvm.smax.i64(i64, i64)

; Runs tasks 0 to `tasks` on up to `threads` threads, as calls of `body(table, thread, first, end)`.
define void @tw_parallel_for(ptr %body, ptr %table, i64 %tasks, i64 %threads) nounwind {
entry:
  %job = alloca %Job
  switch i64 %tasks, label %several [i64 0, label %done  i64 1, label %serial] ; at a small run-time size

several:
  %start_team = load ptr, ptr @tw_start_team
  %no_threads = icmp eq ptr %start_team, null
  br i1 %no_threads, label %serial, label %choose

choose:
  %started = call i64 @now()
  %small_until = load atomic i64, ptr @tw_small_until monotonic, align 8
  %is_small = icmp slt i64 %started, %small_until
  %small = load atomic i64, ptr @tw_small_team monotonic, align 8
  %allowed = select i1 %is_small, i64 %small, i64 %threads
  %team = call i64 @llvm.umin.i64(i64 %threads, i64 %allowed)
  %alone = icmp eq i64 %team, 1
  br i1 %alone, label %serial, label %prepare

serial:
  call void %body(ptr %table, i64 0, i64 0, i64 %tasks)
  ret void

prepare:
  %counters = alloca [16 x i64], i64 %threads, align 128 ; far enough apart not to share lines
  br label %clear

clear:
  %t = phi i64 [0, %prepare], [%t.next, %clear]
  %counter = getelementptr [16 x i64], ptr %counters, i64 %t
  store i64 0, ptr %counter
  %t.next = add i64 %t, 1
  %cleared = icmp eq i64 %t.next, %threads
  br i1 %cleared, label %start, label %clear

start:
  %claims = mul i64 %threads, 32 ; a thread claims a 32nd of its run at a time, or one task
  %share = udiv i64 %tasks, %claims
  %claim = call i64 @llvm.umax.i64(i64 %share, i64 1)
  %job.0 = insertvalue %Job poison, ptr %body, 0
  %job.1 = insertvalue %Job %job.0, ptr %table, 1
  %job.2 = insertvalue %Job %job.1, i64 %tasks, 2
  %job.3 = insertvalue %Job %job.2, i64 %threads, 3
  %job.4 = insertvalue %Job %job.3, i64 %claim, 4
  %job.5 = insertvalue %Job %job.4, ptr %counters, 5
  store %Job %job.5, ptr %job
  %team.short = trunc i64 %team to i32
  call void %start_team(ptr @work, ptr %job, i32 %team.short, i32 0)
  %ended = call i64 @now()
  %worked.at = getelementptr %Job, ptr %job, i64 0, i32 6
  %worked = load i64, ptr %worked.at
  ; Half the team would have taken twice the caller's own time. What is beyond that is a stall.
  %elapsed = sub i64 %ended, %started
  %with_half = shl i64 %worked, 1
  %stall = sub i64 %elapsed, %with_half
  %has_stalled = icmp sgt i64 %stall, $shortest_stall_ns
  br i1 %has_stalled, label %back_off, label %done

back_off: ; callers may race here, and any one's figures will do
  %counted = call i64 @llvm.umin.i64(i64 %stall, i64 $longest_stall_ns)
  %backoff = load i64, ptr @tw_backoff
  %pause = mul i64 %counted, %backoff
  %with_credit = sub i64 %ended, $credit_ns
  %from = call i64 @llvm.smax.i64(i64 %small_until, i64 %with_credit)
  %until = add i64 %from, %pause
  %half = lshr i64 %team, 1
  store atomic i64 %half, ptr @tw_small_team monotonic, align 8
  store atomic i64 %until, ptr @tw_small_until monotonic, align 8
  br label %done

done:
  ret void
}

; Gives the monotonic clock in nanoseconds.
define internal i64 @now() nounwind {
  %time = alloca { i64, i64 }
  %clock = load ptr, ptr @tw_clock
  call i32 %clock(i32 $monotonic_clock, ptr %time)
  %both = load { i64, i64 }, ptr %time
  %seconds = extractvalue { i64, i64 } %both, 0
  %nanoseconds = extractvalue { i64, i64 } %both, 1
  %scaled = mul i64 %seconds, 1000000000
  %total = add i64 %scaled, %nanoseconds
  ret i64 %total
}

; Does one thread's part of a job. The thread takes its own run of tasks first, which keeps their data
; in its cache from call to call, and then helps with the others' runs. So a slow core, or a team
; smaller than asked for, does no harm.
define internal void @work(ptr %job.address) nounwind {
entry:
  %job = load %Job, ptr %job.address
  %body = extractvalue %Job %job, 0
  %table = extractvalue %Job %job, 1
  %tasks = extractvalue %Job %job, 2
  %threads = extractvalue %Job %job, 3
  %claim = extractvalue %Job %job, 4
  %counters = extractvalue %Job %job, 5
  %thread_number = load ptr, ptr @tw_thread_number
  %thread.short = call i32 %thread_number()
  %thread = zext i32 %thread.short to i64
  %is_caller = icmp eq i64 %thread, 0
  br i1 %is_caller, label %start_timing, label %ready

start_timing:
  %now = call i64 @now()
  br label %ready

ready:
  %began = phi i64 [0, %entry], [%now, %start_timing]
  br label %visit

visit:
  %visited = phi i64 [0, %ready], [%visited.next, %exhausted]
  %turn = add i64 %thread, %visited
  %owner = urem i64 %turn, %threads
  %begin.scaled = mul i64 %owner, %tasks
  %begin = udiv i64 %begin.scaled, %threads
  %limit.scaled = add i64 %begin.scaled, %tasks
  %limit = udiv i64 %limit.scaled, %threads
  %counter = getelementptr [16 x i64], ptr %counters, i64 %owner
  br label %take

take:
  %taken = atomicrmw add ptr %counter, i64 %claim monotonic
  %first = add i64 %begin, %taken
  %some = icmp ult i64 %first, %limit
  br i1 %some, label %perform, label %exhausted

perform:
  %reach = add i64 %first, %claim
  %end = call i64 @llvm.umin.i64(i64 %reach, i64 %limit)
  call void %body(ptr %table, i64 %thread, i64 %first, i64 %end)
  br label %take

exhausted:
  %visited.next = add i64 %visited, 1
  %all = icmp eq i64 %visited.next, %threads
  br i1 %all, label %finished, label %visit

finished:
  br i1 %is_caller, label %stop_timing, label %done

stop_timing:
  %ended = call i64 @now()
  %worked = sub i64 %ended, %began
  %worked.at = getelementptr %Job, ptr %job.address, i64 0, i32 6
  store i64 %worked, ptr %worked.at
  br label %done

done:
  ret void
}
