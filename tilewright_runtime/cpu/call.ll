; Calls a kernel from Python, and checks its arguments in native code.
; `native.py` fills in the placeholders, and `loader.py` builds the structures.
;
; An Array is the start of NumPy's own structure. A Slot says what one argument must look like, and a
; Frame holds all that one call needs. The line below each type names its fields.

%Array = type { [$object_words x ptr], ptr, i32, ptr, ptr, ptr, ptr, i32 }
;               PyObject_HEAD, data, rank, shape, strides, base, dtype, flags
%Slot = type { i64, ptr, i32, i64, i64, [$max_rank x i64] }
;              place in the table, dtype, needed flags, bytes, rank, shape
%Frame = type { ptr, ptr, ptr, ptr, i64, i64, ptr }
;               numpy.ndarray, bind or null, run, table, tensors, first output, slots

declare ptr @PyEval_SaveThread()
declare void @PyEval_RestoreThread(ptr)
declare ptr @PyBool_FromLong(i64)

; This is `call(frame, *tensors) -> bool`, a built-in function with METH_FASTCALL. It writes each
; tensor's address into the frame's table, and runs the kernel with the GIL released. It gives False,
; and runs nothing, if a tensor does not fit its slot or an output overlaps another tensor.
define ptr @tw_call(ptr %self, ptr %arguments, i64 %given) nounwind {
entry:
  %holder = load ptr, ptr %arguments
  %frame.at = getelementptr %Array, ptr %holder, i64 0, i32 1
  %frame.address = load ptr, ptr %frame.at
  %frame = load %Frame, ptr %frame.address
  %table = extractvalue %Frame %frame, 3
  %count = extractvalue %Frame %frame, 4
  %first_output = extractvalue %Frame %frame, 5
  %slots = extractvalue %Frame %frame, 6
  %tensors = sub i64 %given, 1
  %complete = icmp eq i64 %tensors, %count
  br i1 %complete, label %check, label %refuse

check:
  %n = phi i64 [0, %entry], [%n.next, %checked]
  %n.next = add i64 %n, 1
  %array.at = getelementptr ptr, ptr %arguments, i64 %n.next
  %array = load ptr, ptr %array.at
  %slot = getelementptr %Slot, ptr %slots, i64 %n
  %ndarray = extractvalue %Frame %frame, 0
  %fits = call i1 @fits(ptr %array, ptr %ndarray, ptr %slot)
  br i1 %fits, label %record, label %refuse

record:
  %data.at = getelementptr %Array, ptr %array, i64 0, i32 1
  %data = load ptr, ptr %data.at
  %place = load i64, ptr %slot
  %entry.at = getelementptr ptr, ptr %table, i64 %place
  store ptr %data, ptr %entry.at
  %is_output = icmp uge i64 %n, %first_output
  br i1 %is_output, label %compare, label %checked

compare: ; an output must not overlap any tensor before it
  %m = phi i64 [0, %record], [%m.next, %overlap]
  %compared = icmp eq i64 %m, %n
  br i1 %compared, label %checked, label %overlap

overlap:
  %m.next = add i64 %m, 1
  %other = getelementptr %Slot, ptr %slots, i64 %m
  %this_first = call i1 @ends_before(ptr %table, ptr %slot, ptr %other)
  %other_first = call i1 @ends_before(ptr %table, ptr %other, ptr %slot)
  %apart = or i1 %this_first, %other_first
  br i1 %apart, label %compare, label %refuse

checked:
  %all = icmp eq i64 %n.next, %count
  br i1 %all, label %release, label %check

release:
  %state = call ptr @PyEval_SaveThread()
  %bind = extractvalue %Frame %frame, 1
  %bound = icmp eq ptr %bind, null
  br i1 %bound, label %launch, label %pack

pack:
  call void %bind(ptr %table, ptr @tw_parallel_for)
  br label %launch

launch:
  %run = extractvalue %Frame %frame, 2
  call void %run(ptr %table, ptr @tw_parallel_for)
  call void @PyEval_RestoreThread(ptr %state)
  %true = call ptr @PyBool_FromLong(i64 1)
  ret ptr %true

refuse:
  %false = call ptr @PyBool_FromLong(i64 0)
  ret ptr %false
}

; Says whether an object is an ndarray with the dtype, flags and shape that a slot asks for.
define internal i1 @fits(ptr %array, ptr %ndarray, ptr %slot) nounwind {
entry:
  %type.at = getelementptr ptr, ptr %array, i64 $type_word
  %type = load ptr, ptr %type.at
  %is_array = icmp eq ptr %type, %ndarray
  br i1 %is_array, label %fields, label %no

fields:
  %has = load %Array, ptr %array
  %wants = load { i64, ptr, i32, i64, i64 }, ptr %slot
  %dtype = extractvalue %Array %has, 6
  %dtype.wanted = extractvalue { i64, ptr, i32, i64, i64 } %wants, 1
  %dtype.ok = icmp eq ptr %dtype, %dtype.wanted
  %flags = extractvalue %Array %has, 7
  %flags.wanted = extractvalue { i64, ptr, i32, i64, i64 } %wants, 2
  %flags.set = and i32 %flags, %flags.wanted
  %flags.ok = icmp eq i32 %flags.set, %flags.wanted
  %rank.short = extractvalue %Array %has, 2
  %rank = sext i32 %rank.short to i64
  %rank.wanted = extractvalue { i64, ptr, i32, i64, i64 } %wants, 4
  %rank.ok = icmp eq i64 %rank, %rank.wanted
  %both = and i1 %dtype.ok, %flags.ok
  %ok = and i1 %both, %rank.ok
  %shape = extractvalue %Array %has, 3
  br i1 %ok, label %next, label %no

next:
  %d = phi i64 [0, %fields], [%d.next, %dimension]
  %done = icmp eq i64 %d, %rank
  br i1 %done, label %yes, label %dimension

dimension:
  %d.next = add i64 %d, 1
  %size.at = getelementptr i64, ptr %shape, i64 %d
  %size = load i64, ptr %size.at
  %wanted.at = getelementptr %Slot, ptr %slot, i64 0, i32 5, i64 %d
  %wanted = load i64, ptr %wanted.at
  %same = icmp eq i64 %size, %wanted
  br i1 %same, label %next, label %no

yes:
  ret i1 true
no:
  ret i1 false
}

; Says whether the first slot's tensor ends at or before the start of the second's.
define internal i1 @ends_before(ptr %table, ptr %first, ptr %second) nounwind {
  %first.place = load i64, ptr %first
  %first.at = getelementptr ptr, ptr %table, i64 %first.place
  %first.data = load ptr, ptr %first.at
  %bytes.at = getelementptr %Slot, ptr %first, i64 0, i32 3
  %bytes = load i64, ptr %bytes.at
  %end = getelementptr i8, ptr %first.data, i64 %bytes
  %second.place = load i64, ptr %second
  %second.at = getelementptr ptr, ptr %table, i64 %second.place
  %second.data = load ptr, ptr %second.at
  %before = icmp ule ptr %end, %second.data
  ret i1 %before
}
