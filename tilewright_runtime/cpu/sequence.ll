; Runs the kernels of a model one after another. `sequence.py` builds the structures.
;
; An Address is a place in one of the regions of memory, whose starts come with each call. So the
; structures never change, and any number of threads may use them at once.

%Address = type { i64, i64 }
;                 region, offset in bytes
%Entry = type { ptr, ptr, i64, i64 }
;               entry point, its table as Addresses, their number, offset of its fault flag or -1

; Runs the entries from `first` up to `end`, on at most `threads` threads. Gives the number of the entry
; that met an index out of range and was the last to run, or else -1. Unless `durations` is null, it
; gets the nanoseconds that each entry took.
define i64 @tw_run_sequence(
    ptr %entries, i64 %first, i64 %end, ptr %regions, i64 %longest_table, i64 %threads, ptr %durations
) nounwind {
entry:
  ; The word before the table holds the limit on threads, for `limited_parallel_for` to find.
  %words = add i64 %longest_table, 1
  %limit.at = alloca i64, i64 %words
  store i64 %threads, ptr %limit.at
  %table = getelementptr i64, ptr %limit.at, i64 1
  %is_timed = icmp ne ptr %durations, null
  br label %next

next:
  %n = phi i64 [%first, %entry], [%n.next, %ran], [%n.next, %check]
  %n.next = add i64 %n, 1
  %finished = icmp eq i64 %n, %end
  br i1 %finished, label %succeeded, label %prepare

prepare:
  %this.at = getelementptr %Entry, ptr %entries, i64 %n
  %this = load %Entry, ptr %this.at
  %function = extractvalue %Entry %this, 0
  %addresses = extractvalue %Entry %this, 1
  %slots = extractvalue %Entry %this, 2
  br label %fill

fill: ; no table is empty, since each ends with the packed data and the scratch
  %slot = phi i64 [0, %prepare], [%slot.next, %fill]
  %address.at = getelementptr %Address, ptr %addresses, i64 %slot
  %address = load %Address, ptr %address.at
  %region = extractvalue %Address %address, 0
  %offset = extractvalue %Address %address, 1
  %start.at = getelementptr ptr, ptr %regions, i64 %region
  %start = load ptr, ptr %start.at
  %pointer = getelementptr i8, ptr %start, i64 %offset
  %slot.at = getelementptr ptr, ptr %table, i64 %slot
  store ptr %pointer, ptr %slot.at
  %slot.next = add i64 %slot, 1
  %filled = icmp eq i64 %slot.next, %slots
  br i1 %filled, label %launch, label %fill

launch:
  br i1 %is_timed, label %timed, label %untimed

untimed:
  call void %function(ptr %table, ptr @limited_parallel_for)
  br label %ran

timed:
  %began = call i64 @now()
  call void %function(ptr %table, ptr @limited_parallel_for)
  %ended = call i64 @now()
  %duration = sub i64 %ended, %began
  %duration.at = getelementptr i64, ptr %durations, i64 %n
  store i64 %duration, ptr %duration.at
  br label %ran

ran:
  %fault_offset = extractvalue %Entry %this, 3
  %may_fault = icmp sge i64 %fault_offset, 0
  br i1 %may_fault, label %check, label %next

check: ; the last pointer that went into the table is the scratch
  %fault.at = getelementptr i8, ptr %pointer, i64 %fault_offset
  %fault = load i32, ptr %fault.at
  %has_faulted = icmp ne i32 %fault, 0
  br i1 %has_faulted, label %failed, label %next

failed:
  ret i64 %n
succeeded:
  ret i64 -1
}

; This is `tw_parallel_for` with no more threads than the sequence was given.
define internal void @limited_parallel_for(ptr %body, ptr %table, i64 %tasks, i64 %threads) nounwind {
  %limit.at = getelementptr i64, ptr %table, i64 -1
  %limit = load i64, ptr %limit.at
  %allowed = call i64 @llvm.umin.i64(i64 %threads, i64 %limit)
  call void @tw_parallel_for(ptr %body, ptr %table, i64 %tasks, i64 %allowed)
  ret void
}
