; How a coarsened kernel records a fault. It is compiled only into such kernels, after scheduler.ll.
;
; Its logical threads do not run in launch order, so the first fault may not be the lowest. The
; launch therefore goes on through every block that may hold a lower thread.

; A logical thread, as the operands of `gpu.logical_position`: its global position and its block's
; lengths. This gives its block's position, then its own in that block, as a record has them.
define internal <6 x i32> @oxide.logical_place(ptr %logical) {
  %global = load <3 x i32>, ptr %logical, align 4
  %lengths.place = getelementptr i32, ptr %logical, i32 3
  %lengths = load <3 x i32>, ptr %lengths.place, align 4
  %block = udiv <3 x i32> %global, %lengths
  %thread = urem <3 x i32> %global, %lengths
  %place = shufflevector <3 x i32> %block, <3 x i32> %thread,
      <6 x i32> <i32 0, i32 1, i32 2, i32 3, i32 4, i32 5>
  ret <6 x i32> %place
}

; A number that sorts places in launch order, on a little-endian host.
define internal i192 @oxide.launch_order(<6 x i32> %place) {
  %words = shufflevector <6 x i32> %place, <6 x i32> poison,
      <6 x i32> <i32 3, i32 4, i32 5, i32 0, i32 1, i32 2>
  %order = bitcast <6 x i32> %words to i192
  ret i192 %order
}

; Whether a logical thread comes before every one that has faulted.
define internal i1 @oxide.precedes_faults(ptr %fault_flag, ptr %logical) {
entry:
  %claimed = load i32, ptr %fault_flag
  %is.clear = icmp eq i32 %claimed, 0
  br i1 %is.clear, label %clear, label %compare
clear:
  ret i1 true
compare:
  %record.place = getelementptr %FaultFlag, ptr %fault_flag, i32 0, i32 1
  %record = load ptr, ptr %record.place
  %recorded.place = getelementptr %Record, ptr %record, i32 0, i32 3
  %recorded = load <6 x i32>, ptr %recorded.place, align 4
  %recorded.order = call i192 @oxide.launch_order(<6 x i32> %recorded)
  %own = call <6 x i32> @oxide.logical_place(ptr %logical)
  %own.order = call i192 @oxide.launch_order(<6 x i32> %own)
  %precedes = icmp ult i192 %own.order, %recorded.order
  ret i1 %precedes
}

; Follows @oxide.fault: puts the logical thread in the record, and lets the launch go on.
define internal void @oxide.logical_fault(ptr %thread, ptr %record, ptr %logical, <3 x i64> %tile)
    cold noinline {
  %run = call ptr @oxide.run(ptr %thread)
  call void @oxide.stop(ptr %run, i32 0)
  %place = call <6 x i32> @oxide.logical_place(ptr %logical)
  %recorded.place = getelementptr %Record, ptr %record, i32 0, i32 3
  store <6 x i32> %place, ptr %recorded.place, align 4

  ; The physical block that holds the far corner of the logical one.
  %launch = load ptr, ptr %run
  %block.words = shufflevector <6 x i32> %place, <6 x i32> poison, <3 x i32> <i32 0, i32 1, i32 2>
  %block = zext <3 x i32> %block.words to <3 x i64>
  %lengths.place = getelementptr i32, ptr %logical, i32 3
  %lengths.words = load <3 x i32>, ptr %lengths.place, align 4
  %lengths = zext <3 x i32> %lengths.words to <3 x i64>
  %next = add <3 x i64> %block, splat (i64 1)
  %end = mul <3 x i64> %next, %lengths
  %corner = sub <3 x i64> %end, splat (i64 1)
  %physical.place = getelementptr %Launch, ptr %launch, i32 0, i32 1
  %physical.words = load <3 x i32>, ptr %physical.place, align 4
  %physical = zext <3 x i32> %physical.words to <3 x i64>
  %span = mul <3 x i64> %physical, %tile
  %holder = udiv <3 x i64> %corner, %span

  ; The logical blocks of earlier rows and layers are lower too, however far along those they lie.
  %grid.words = load <3 x i32>, ptr %launch, align 4
  %grid = zext <3 x i32> %grid.words to <3 x i64>
  %edge = sub <3 x i64> %grid, splat (i64 1)
  %y.z.none = shufflevector <3 x i64> %block, <3 x i64> zeroinitializer,
      <3 x i32> <i32 1, i32 2, i32 3>
  %z.none.none = shufflevector <3 x i64> %block, <3 x i64> zeroinitializer,
      <3 x i32> <i32 2, i32 3, i32 3>
  %earlier = or <3 x i64> %y.z.none, %z.none.none
  %has.earlier = icmp ne <3 x i64> %earlier, zeroinitializer
  %clipped = call <3 x i64> @llvm.umin.v3i64(<3 x i64> %holder, <3 x i64> %edge)
  %last = select <3 x i1> %has.earlier, <3 x i64> %edge, <3 x i64> %clipped

  %x = extractelement <3 x i64> %last, i32 0
  %y = extractelement <3 x i64> %last, i32 1
  %z = extractelement <3 x i64> %last, i32 2
  %width = extractelement <3 x i64> %grid, i32 0
  %height = extractelement <3 x i64> %grid, i32 1
  %layer = mul i64 %z, %height
  %row = add i64 %layer, %y
  %row.start = mul i64 %row, %width
  %flat = add i64 %row.start, %x
  %stop = add i64 %flat, 1
  %first.place = getelementptr %Launch, ptr %launch, i32 0, i32 4
  %first = load i64, ptr %first.place
  %count = sub i64 %stop, %first
  %count.place = getelementptr %Launch, ptr %launch, i32 0, i32 5
  store i64 %count, ptr %count.place
  ret void
}
