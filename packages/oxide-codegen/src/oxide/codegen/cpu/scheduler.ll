; The CPU device's thread scheduler, compiled into every kernel.
;
; There is one way to wait: a thread names a word and a value, and is resumed once they differ.
; Barriers, warp exchanges and mbarriers all release their threads by changing such a word.
; The lowering fills in the dollar fields, and defines @oxide.thread.

; These four mirror oxide.runtime.abi.
%Launch = type {
  [3 x i32],  ; 0 grid
  [3 x i32],  ; 1 block
  [3 x i32],  ; 2 cluster
  i32,        ; 3 shared_bytes
  i64,        ; 4 first
  i64,        ; 5 count
  i64,        ; 6 resident
  ptr,        ; 7 waiting
  ptr         ; 8 session
}
%Session = type { ptr, ptr, ptr, ptr }  ; checker, stop, poll, argument
%FaultFlag = type { i32, ptr }
%Record = type { i32, i32, i64, [3 x i32], [3 x i32] }  ; ready, site, key, block, thread

%Run = type {
  ptr,  ; 0 launch
  i32,  ; 1 status
  i1,   ; 2 whether anything happened in this round
  i64,  ; 3 bytes from one resident block's memory to the next one's
  i64,  ; 4 safepoints since the last look at the time
  i64   ; 5 when the host's signal handlers are next due, or 0 before the first look
}
%Block = type {
  [3 x i32],   ; 0 position
  i32,         ; 1 threads that have not ended
  i32,         ; 2 threads at the barrier
  i32,         ; 3 barriers passed: the word they wait on
  i32,         ; 4 votes at the barrier
  i32,         ; 5 votes at the last barrier passed
  [32 x i32],  ; 6 for each warp, the lanes that have not ended
  [32 x i32]   ; 7 for each warp, the lanes at a rendezvous
}
%Thread = type {
  ptr,        ; 0 the word it waits on, or null once it has ended
  i32,        ; 1 the value that keeps it waiting
  i32,        ; 2 the site where it waits
  ptr,        ; 3 coroutine frame
  ptr,        ; 4 run
  ptr,        ; 5 block
  ptr,        ; 6 shared memory
  ptr,        ; 7 model state
  [3 x i32],  ; 8 position
  i32,        ; 9 rank in the block
  i32,        ; 10 rendezvous: lane mask
  i32,        ; 11 rendezvous: value offered
  i32,        ; 12 rendezvous: lane to read
  i32,        ; 13 rendezvous: value received
  i32,        ; 14 rendezvous: ballot
  i32,        ; 15 rendezvous: 1 when complete
  ptr         ; 16 the local memory that is too large for the host's stack
}

@oxide.zero = internal constant i32 0

declare ptr @calloc(i64, i64)
declare void @free(ptr)
declare void @llvm.coro.resume(ptr)
; Monotonic nanoseconds. The body depends on the operating system.
declare i64 @oxide.now()

; What a thread asks about itself.

define internal ptr @oxide.run(ptr %thread) {
  %place = getelementptr %Thread, ptr %thread, i32 0, i32 4
  %run = load ptr, ptr %place
  ret ptr %run
}

define internal ptr @oxide.launch(ptr %thread) {
  %run = call ptr @oxide.run(ptr %thread)
  %launch = load ptr, ptr %run
  ret ptr %launch
}

define internal ptr @oxide.block(ptr %thread) {
  %place = getelementptr %Thread, ptr %thread, i32 0, i32 5
  %block = load ptr, ptr %place
  ret ptr %block
}

define internal ptr @oxide.shared(ptr %thread) {
  %place = getelementptr %Thread, ptr %thread, i32 0, i32 6
  %shared = load ptr, ptr %place
  ret ptr %shared
}

define internal ptr @oxide.state(ptr %thread) {
  %place = getelementptr %Thread, ptr %thread, i32 0, i32 7
  %state = load ptr, ptr %place
  ret ptr %state
}

define internal ptr @oxide.heap(ptr %thread) {
  %place = getelementptr %Thread, ptr %thread, i32 0, i32 16
  %heap = load ptr, ptr %place
  ret ptr %heap
}

define internal i32 @oxide.word(ptr %words, i32 %position) {
  %place = getelementptr i32, ptr %words, i32 %position
  %word = load i32, ptr %place
  ret i32 %word
}

define internal i32 @oxide.thread_idx(ptr %thread, i32 %axis) {
  %position = getelementptr %Thread, ptr %thread, i32 0, i32 8
  %value = call i32 @oxide.word(ptr %position, i32 %axis)
  ret i32 %value
}

define internal i32 @oxide.block_idx(ptr %thread, i32 %axis) {
  %block = call ptr @oxide.block(ptr %thread)
  %value = call i32 @oxide.word(ptr %block, i32 %axis)
  ret i32 %value
}

; The launch begins with ten words: the grid, the block, the cluster and the shared bytes.
define internal i32 @oxide.grid_dim(ptr %thread, i32 %axis) {
  %launch = call ptr @oxide.launch(ptr %thread)
  %value = call i32 @oxide.word(ptr %launch, i32 %axis)
  ret i32 %value
}

define internal i32 @oxide.block_dim(ptr %thread, i32 %axis) {
  %position = add i32 %axis, 3
  %value = call i32 @oxide.grid_dim(ptr %thread, i32 %position)
  ret i32 %value
}

define internal i64 @oxide.shared_bytes(ptr %thread) {
  %word = call i32 @oxide.grid_dim(ptr %thread, i32 9)
  %bytes = zext i32 %word to i64
  ret i64 %bytes
}

define internal i64 @oxide.block_pitch(ptr %thread) {
  %run = call ptr @oxide.run(ptr %thread)
  %place = getelementptr %Run, ptr %run, i32 0, i32 3
  %pitch = load i64, ptr %place
  ret i64 %pitch
}

define internal void @oxide.stop(ptr %run, i32 %status) {
  %place = getelementptr %Run, ptr %run, i32 0, i32 1
  store i32 %status, ptr %place
  ret void
}

; Whether the launch has been interrupted. %weight is the number of safepoints that this one stands
; for: the scheduler has one for each thread that it starts or resumes. Signal handlers need the
; host's interpreter lock, which may take milliseconds to get, so they run only every 100 ms.
define internal i1 @oxide.safepoint(ptr %run, i64 %weight) noinline optnone nounwind
    memory(read, argmem: readwrite, inaccessiblemem: readwrite) {
entry:
  %count.place = getelementptr %Run, ptr %run, i32 0, i32 4
  %count = load i64, ptr %count.place
  %count.next = add i64 %count, %weight
  store i64 %count.next, ptr %count.place
  %is.soon = icmp ult i64 %count.next, 512
  br i1 %is.soon, label %onwards, label %look
look:
  store i64 0, ptr %count.place
  %launch = load ptr, ptr %run
  %session.place = getelementptr %Launch, ptr %launch, i32 0, i32 8
  %session = load ptr, ptr %session.place
  %is.alone = icmp eq ptr %session, null
  br i1 %is.alone, label %onwards, label %ask
ask:
  %stop.place = getelementptr %Session, ptr %session, i32 0, i32 1
  %stop.word = load ptr, ptr %stop.place
  %stop = load atomic i32, ptr %stop.word monotonic, align 4
  %is.stopped = icmp ne i32 %stop, 0
  br i1 %is.stopped, label %interrupted, label %time
time:
  %poll.place = getelementptr %Session, ptr %session, i32 0, i32 2
  %poll = load ptr, ptr %poll.place
  %has.poll = icmp ne ptr %poll, null
  %now = call i64 @oxide.now()
  %due.place = getelementptr %Run, ptr %run, i32 0, i32 5
  %due = load i64, ptr %due.place
  %is.late = icmp uge i64 %now, %due
  %is.due = and i1 %has.poll, %is.late
  br i1 %is.due, label %renew, label %onwards
renew:
  %due.next = add i64 %now, 100000000
  store i64 %due.next, ptr %due.place
  %is.first = icmp eq i64 %due, 0
  br i1 %is.first, label %onwards, label %handle
handle:
  %argument.place = getelementptr %Session, ptr %session, i32 0, i32 3
  %argument = load ptr, ptr %argument.place
  %raised = call i32 %poll(ptr %argument) nounwind
  %has.raised = icmp ne i32 %raised, 0
  br i1 %has.raised, label %interrupted, label %onwards
interrupted:
  call void @oxide.stop(ptr %run, i32 5)
  ret i1 true
onwards:
  ret i1 false
}

; A coroutine's frame is allocated once, and serves that thread of every later block.
define internal ptr @oxide.frame(ptr %thread, i64 %bytes) {
entry:
  %place = getelementptr %Thread, ptr %thread, i32 0, i32 3
  %old = load ptr, ptr %place
  %missing = icmp eq ptr %old, null
  br i1 %missing, label %allocate, label %reuse
reuse:
  ret ptr %old
allocate:
  %new = call ptr @calloc(i64 1, i64 %bytes)
  store ptr %new, ptr %place
  %failed = icmp eq ptr %new, null
  %status = select i1 %failed, i32 3, i32 0
  %run = call ptr @oxide.run(ptr %thread)
  call void @oxide.stop(ptr %run, i32 %status)
  ret ptr %new
}

; Stops the launch, and gives the record for the caller to add its values to.
define internal ptr @oxide.fault(ptr %thread, ptr %fault_flag, i32 %site, i64 %key) cold noinline {
  %run = call ptr @oxide.run(ptr %thread)
  call void @oxide.stop(ptr %run, i32 1)
  store i32 1, ptr %fault_flag
  %record.place = getelementptr %FaultFlag, ptr %fault_flag, i32 0, i32 1
  %record = load ptr, ptr %record.place
  store i32 1, ptr %record
  %site.place = getelementptr %Record, ptr %record, i32 0, i32 1
  store i32 %site, ptr %site.place
  %key.place = getelementptr %Record, ptr %record, i32 0, i32 2
  store i64 %key, ptr %key.place
  %block = call ptr @oxide.block(ptr %thread)
  %block.position = load [3 x i32], ptr %block
  %block.place = getelementptr %Record, ptr %record, i32 0, i32 3
  store [3 x i32] %block.position, ptr %block.place
  %position.place = getelementptr %Thread, ptr %thread, i32 0, i32 8
  %position = load [3 x i32], ptr %position.place
  %thread.place = getelementptr %Record, ptr %record, i32 0, i32 4
  store [3 x i32] %position, ptr %thread.place
  ret ptr %record
}

; Waiting. The thread calls one of these, then @oxide.suspend, and then suspends.

define internal void @oxide.wait(ptr %thread, ptr %word, i32 %value) {
  store ptr %word, ptr %thread
  %place = getelementptr %Thread, ptr %thread, i32 0, i32 1
  store i32 %value, ptr %place
  ret void
}

define internal void @oxide.yield(ptr %thread) {
  call void @oxide.wait(ptr %thread, ptr @oxide.zero, i32 1)
  ret void
}

define internal void @oxide.progress(ptr %thread, i1 %made) {
  %run = call ptr @oxide.run(ptr %thread)
  %place = getelementptr %Run, ptr %run, i32 0, i32 2
  %old = load i1, ptr %place
  %new = or i1 %old, %made
  store i1 %new, ptr %place
  ret void
}

define internal void @oxide.suspend(ptr %thread, i32 %site, i1 %progress) {
  %place = getelementptr %Thread, ptr %thread, i32 0, i32 2
  store i32 %site, ptr %place
  call void @oxide.progress(ptr %thread, i1 %progress)
  ret void
}

define internal void @oxide.increase(ptr %place, i32 %amount) {
  %old = load i32, ptr %place
  %new = add i32 %old, %amount
  store i32 %new, ptr %place
  ret void
}

define internal void @oxide.barrier(ptr %thread, i1 %vote) noinline {
  %block = call ptr @oxide.block(ptr %thread)
  %passed.place = getelementptr %Block, ptr %block, i32 0, i32 3
  %passed = load i32, ptr %passed.place
  call void @oxide.wait(ptr %thread, ptr %passed.place, i32 %passed)
  %arrived = getelementptr %Block, ptr %block, i32 0, i32 2
  call void @oxide.increase(ptr %arrived, i32 1)
  %votes = getelementptr %Block, ptr %block, i32 0, i32 4
  %one = zext i1 %vote to i32
  call void @oxide.increase(ptr %votes, i32 %one)
  call void @oxide.settle_barrier(ptr %block)
  ret void
}

define internal void @oxide.settle_barrier(ptr %block) {
entry:
  %live.place = getelementptr %Block, ptr %block, i32 0, i32 1
  %live = load i32, ptr %live.place
  %arrived.place = getelementptr %Block, ptr %block, i32 0, i32 2
  %arrived = load i32, ptr %arrived.place
  %complete = icmp eq i32 %arrived, %live
  br i1 %complete, label %release, label %done
release:
  store i32 0, ptr %arrived.place
  %passed = getelementptr %Block, ptr %block, i32 0, i32 3
  call void @oxide.increase(ptr %passed, i32 1)
  %votes.place = getelementptr %Block, ptr %block, i32 0, i32 4
  %votes = load i32, ptr %votes.place
  %outcome = getelementptr %Block, ptr %block, i32 0, i32 5
  store i32 %votes, ptr %outcome
  store i32 0, ptr %votes.place
  br label %done
done:
  ret void
}

define internal i64 @oxide.barrier_count(ptr %thread) {
  %block = call ptr @oxide.block(ptr %thread)
  %place = getelementptr %Block, ptr %block, i32 0, i32 5
  %votes = load i32, ptr %place
  %count = zext i32 %votes to i64
  ret i64 %count
}

define internal i32 @oxide.lane(ptr %thread) {
  %place = getelementptr %Thread, ptr %thread, i32 0, i32 9
  %rank = load i32, ptr %place
  %lane = and i32 %rank, 31
  ret i32 %lane
}

; The warp's mask of live lanes. Its mask of lanes at a rendezvous lies 32 words further on.
define internal ptr @oxide.warp(ptr %thread) {
  %place = getelementptr %Thread, ptr %thread, i32 0, i32 9
  %rank = load i32, ptr %place
  %warp = lshr i32 %rank, 5
  %block = call ptr @oxide.block(ptr %thread)
  %live = getelementptr %Block, ptr %block, i32 0, i32 6, i32 %warp
  ret ptr %live
}

define internal ptr @oxide.neighbour(ptr %thread, i32 %lane) {
  %own = call i32 @oxide.lane(ptr %thread)
  %distance = sub i32 %lane, %own
  %neighbour = getelementptr %Thread, ptr %thread, i32 %distance
  ret ptr %neighbour
}

; The thread of the lowest lane in a mask.
define internal ptr @oxide.lowest(ptr %thread, i32 %lanes) {
  %lane = call i32 @llvm.cttz.i32(i32 %lanes, i1 true)
  %lowest = call ptr @oxide.neighbour(ptr %thread, i32 %lane)
  ret ptr %lowest
}

define internal i32 @oxide.without_lowest(i32 %lanes) {
  %below = sub i32 %lanes, 1
  %rest = and i32 %lanes, %below
  ret i32 %rest
}

define internal void @oxide.rendezvous(ptr %thread, i32 %mask, i32 %value, i32 %source) noinline {
  %mask.place = getelementptr %Thread, ptr %thread, i32 0, i32 10
  store i32 %mask, ptr %mask.place
  %value.place = getelementptr %Thread, ptr %thread, i32 0, i32 11
  store i32 %value, ptr %value.place
  %source.place = getelementptr %Thread, ptr %thread, i32 0, i32 12
  %source.lane = and i32 %source, 31
  store i32 %source.lane, ptr %source.place
  %complete = getelementptr %Thread, ptr %thread, i32 0, i32 15
  store i32 0, ptr %complete
  call void @oxide.wait(ptr %thread, ptr %complete, i32 0)
  %live = call ptr @oxide.warp(ptr %thread)
  %arrived = getelementptr i32, ptr %live, i32 32
  %lane = call i32 @oxide.lane(ptr %thread)
  %bit = shl i32 1, %lane
  call void @oxide.increase(ptr %arrived, i32 %bit)
  call void @oxide.settle_rendezvous(ptr %thread)
  ret void
}

; Completes the rendezvous that a thread waits at, if every live lane of its mask is there too.
define internal void @oxide.settle_rendezvous(ptr %thread) noinline {
entry:
  %live.place = call ptr @oxide.warp(ptr %thread)
  %live = load i32, ptr %live.place
  %arrived.place = getelementptr i32, ptr %live.place, i32 32
  %arrived = load i32, ptr %arrived.place
  %mask.place = getelementptr %Thread, ptr %thread, i32 0, i32 10
  %mask = load i32, ptr %mask.place
  %members = and i32 %mask, %live
  %present = and i32 %members, %arrived
  %all = icmp eq i32 %present, %members
  %any = icmp ne i32 %members, 0
  %ready = and i1 %all, %any
  br i1 %ready, label %count, label %done
count:
  %uncounted = phi i32 [%members, %entry], [%uncounted.next, %counted]
  %ballot = phi i32 [0, %entry], [%ballot.next, %counted]
  %voter = call ptr @oxide.lowest(ptr %thread, i32 %uncounted)
  %voter.mask.place = getelementptr %Thread, ptr %voter, i32 0, i32 10
  %voter.mask = load i32, ptr %voter.mask.place
  %same = icmp eq i32 %voter.mask, %mask
  br i1 %same, label %counted, label %done
counted:
  %vote.place = getelementptr %Thread, ptr %voter, i32 0, i32 11
  %vote = load i32, ptr %vote.place
  %yes = icmp ne i32 %vote, 0
  %uncounted.next = call i32 @oxide.without_lowest(i32 %uncounted)
  %voter.bit = xor i32 %uncounted, %uncounted.next
  %vote.bit = select i1 %yes, i32 %voter.bit, i32 0
  %ballot.next = or i32 %ballot, %vote.bit
  %more.voters = icmp ne i32 %uncounted.next, 0
  br i1 %more.voters, label %count, label %deliver
deliver:
  %unserved = phi i32 [%members, %counted], [%unserved.next, %deliver]
  %reader = call ptr @oxide.lowest(ptr %thread, i32 %unserved)
  %source.place = getelementptr %Thread, ptr %reader, i32 0, i32 12
  %source = load i32, ptr %source.place
  %source.bit = lshr i32 %members, %source
  %is.member = trunc i32 %source.bit to i1
  %giver = call ptr @oxide.neighbour(ptr %thread, i32 %source)
  %safe.giver = select i1 %is.member, ptr %giver, ptr %reader
  %offered.place = getelementptr %Thread, ptr %safe.giver, i32 0, i32 11
  %offered = load i32, ptr %offered.place
  ; What an absent lane gives is undefined on a GPU. All ones is a NaN, and so hard to miss.
  %received = select i1 %is.member, i32 %offered, i32 -1
  %received.place = getelementptr %Thread, ptr %reader, i32 0, i32 13
  store i32 %received, ptr %received.place
  %ballot.place = getelementptr %Thread, ptr %reader, i32 0, i32 14
  store i32 %ballot.next, ptr %ballot.place
  %complete = getelementptr %Thread, ptr %reader, i32 0, i32 15
  store i32 1, ptr %complete
  %unserved.next = call i32 @oxide.without_lowest(i32 %unserved)
  %more.readers = icmp ne i32 %unserved.next, 0
  br i1 %more.readers, label %deliver, label %leave
leave:
  %still = xor i32 %arrived, %members
  store i32 %still, ptr %arrived.place
  br label %done
done:
  ret void
}

define internal i32 @oxide.received(ptr %thread) {
  %place = getelementptr %Thread, ptr %thread, i32 0, i32 13
  %value = load i32, ptr %place
  ret i32 %value
}

define internal i32 @oxide.ballot(ptr %thread) {
  %place = getelementptr %Thread, ptr %thread, i32 0, i32 14
  %value = load i32, ptr %place
  ret i32 %value
}

; A thread has ended, and nobody waits for it any longer.
define internal void @oxide.retire(ptr %thread) noinline {
entry:
  store ptr null, ptr %thread
  call void @oxide.progress(ptr %thread, i1 true)
  %block = call ptr @oxide.block(ptr %thread)
  %live = getelementptr %Block, ptr %block, i32 0, i32 1
  call void @oxide.increase(ptr %live, i32 -1)
  call void @oxide.settle_barrier(ptr %block)
  %lanes = call ptr @oxide.warp(ptr %thread)
  %lane = call i32 @oxide.lane(ptr %thread)
  %minus.bit = shl i32 -1, %lane
  call void @oxide.increase(ptr %lanes, i32 %minus.bit)
  br label %next
next:
  %unvisited = phi i32 [-1, %entry], [%rest, %visit]
  %arrived = call i32 @oxide.word(ptr %lanes, i32 32)
  %waiting = and i32 %unvisited, %arrived
  %any = icmp ne i32 %waiting, 0
  br i1 %any, label %visit, label %done
visit:
  %waiter = call ptr @oxide.lowest(ptr %thread, i32 %waiting)
  call void @oxide.settle_rendezvous(ptr %waiter)
  %rest = call i32 @oxide.without_lowest(i32 %waiting)
  br label %next
done:
  ret void
}

; Running the grid.

; Stores the (x, y, z) of the element numbered %flat in a box of the given lengths.
define internal void @oxide.unflatten(ptr %position, i64 %flat, ptr %lengths) noinline {
  %width.word = load i32, ptr %lengths
  %height.word = call i32 @oxide.word(ptr %lengths, i32 1)
  %width = zext i32 %width.word to i64
  %height = zext i32 %height.word to i64
  %x = urem i64 %flat, %width
  %row = udiv i64 %flat, %width
  %y = urem i64 %row, %height
  %z = udiv i64 %row, %height
  %x.word = trunc i64 %x to i32
  %y.word = trunc i64 %y to i32
  %z.word = trunc i64 %z to i32
  %with.x = insertvalue [3 x i32] poison, i32 %x.word, 0
  %with.y = insertvalue [3 x i32] %with.x, i32 %y.word, 1
  %with.z = insertvalue [3 x i32] %with.y, i32 %z.word, 2
  store [3 x i32] %with.z, ptr %position
  ret void
}

; Blocks are numbered cluster by cluster, so that those of one cluster are resident side by side.
define internal void @oxide.place_block(ptr %position, i64 %flat, ptr %launch) {
  %cluster.place = getelementptr %Launch, ptr %launch, i32 0, i32 2
  %cluster = load <3 x i32>, ptr %cluster.place, align 4
  %grid = load <3 x i32>, ptr %launch, align 4
  %clusters = udiv <3 x i32> %grid, %cluster
  %clusters.place = alloca <3 x i32>
  store <3 x i32> %clusters, ptr %clusters.place
  %blocks = call i64 @oxide.cluster_blocks(ptr %launch)
  %number = udiv i64 %flat, %blocks
  call void @oxide.unflatten(ptr %position, i64 %number, ptr %clusters.place)
  %which = load <3 x i32>, ptr %position, align 4
  %rank = urem i64 %flat, %blocks
  call void @oxide.unflatten(ptr %position, i64 %rank, ptr %cluster.place)
  %within = load <3 x i32>, ptr %position, align 4
  %corner = mul <3 x i32> %which, %cluster
  %whole = add <3 x i32> %corner, %within
  store <3 x i32> %whole, ptr %position, align 4
  ret void
}

define internal i64 @oxide.cluster_blocks(ptr %launch) {
  %place = getelementptr %Launch, ptr %launch, i32 0, i32 2
  %cluster = load <3 x i32>, ptr %place, align 4
  %product = call i32 @llvm.vector.reduce.mul.v3i32(<3 x i32> %cluster)
  %blocks = zext i32 %product to i64
  ret i64 %blocks
}

; Gives a resident block's place to block number %flat.
define internal void @oxide.reset_block(ptr %first, i64 %flat, ptr %launch, i32 %size) {
entry:
  %block = call ptr @oxide.block(ptr %first)
  call void @oxide.place_block(ptr %block, i64 %flat, ptr %launch)
  %shared = call ptr @oxide.shared(ptr %first)
  %shared.bytes = call i64 @oxide.shared_bytes(ptr %first)
  call void @llvm.memset.p0.i64(ptr %shared, i8 -1, i64 %shared.bytes, i1 false)
  %state = call ptr @oxide.state(ptr %first)
  call void @llvm.memset.p0.i64(ptr %state, i8 0, i64 $state_bytes, i1 false)
  %live = getelementptr %Block, ptr %block, i32 0, i32 1
  store i32 %size, ptr %live
  br i1 $waits, label %warp, label %done
warp:
  %number = phi i32 [0, %entry], [%number.next, %warp]
  %left = phi i32 [%size, %entry], [%left.next, %warp]
  %absent = call i32 @llvm.usub.sat.i32(i32 32, i32 %left)
  %lanes = lshr i32 -1, %absent
  %place = getelementptr %Block, ptr %block, i32 0, i32 6, i32 %number
  store i32 %lanes, ptr %place
  %number.next = add i32 %number, 1
  %left.next = sub i32 %left, 32
  %more = icmp sgt i32 %left.next, 0
  br i1 %more, label %warp, label %done
done:
  ret void
}

; Resumes whoever can run, round after round, until all have ended or the launch stops.
define internal void @oxide.drain(ptr %run, ptr %threads, i64 %count) {
entry:
  %status.place = getelementptr %Run, ptr %run, i32 0, i32 1
  %progress.place = getelementptr %Run, ptr %run, i32 0, i32 2
  br label %round
round:
  %quiet = phi i32 [0, %entry], [%quiet.next, %judge]
  store i1 false, ptr %progress.place
  %interrupted = call i1 @oxide.safepoint(ptr %run, i64 %count)
  br i1 %interrupted, label %done, label %visit
visit:
  %number = phi i64 [0, %round], [%number.next, %visited]
  %alive = phi i1 [false, %round], [%alive.next, %visited]
  %thread = getelementptr %Thread, ptr %threads, i64 %number
  %word.place = load ptr, ptr %thread
  %waits = icmp ne ptr %word.place, null
  br i1 %waits, label %test, label %visited
test:
  %word = load i32, ptr %word.place
  %value.place = getelementptr %Thread, ptr %thread, i32 0, i32 1
  %value = load i32, ptr %value.place
  %released = icmp ne i32 %word, %value
  br i1 %released, label %resume, label %visited
resume:
  %frame.place = getelementptr %Thread, ptr %thread, i32 0, i32 3
  %frame = load ptr, ptr %frame.place
  call void @llvm.coro.resume(ptr %frame)
  %status = load i32, ptr %status.place
  %stopped = icmp ne i32 %status, 0
  br i1 %stopped, label %done, label %visited
visited:
  %alive.next = or i1 %alive, %waits
  %number.next = add i64 %number, 1
  %more = icmp ult i64 %number.next, %count
  br i1 %more, label %visit, label %ended
ended:
  br i1 %alive.next, label %judge, label %done
judge:
  ; One iteration of a polling loop may take many quiet rounds, one for each wait in it.
  %progress = load i1, ptr %progress.place
  %quieter = add i32 %quiet, 1
  %quiet.next = select i1 %progress, i32 0, i32 %quieter
  %hopeful = icmp ult i32 %quiet.next, 1024
  br i1 %hopeful, label %round, label %deadlock
deadlock:
  call void @oxide.stop(ptr %run, i32 2)
  %launch = load ptr, ptr %run
  %waiting.place = getelementptr %Launch, ptr %launch, i32 0, i32 7
  %waiting = load ptr, ptr %waiting.place
  br label %census
census:
  %counted = phi i64 [0, %deadlock], [%counted.next, %census]
  %sleeper = getelementptr %Thread, ptr %threads, i64 %counted
  %its.word = load ptr, ptr %sleeper
  %is.stuck = icmp ne ptr %its.word, null
  %one = zext i1 %is.stuck to i32
  %site.place = getelementptr %Thread, ptr %sleeper, i32 0, i32 2
  %site = load i32, ptr %site.place
  %tally = getelementptr i32, ptr %waiting, i32 %site
  call void @oxide.increase(ptr %tally, i32 %one)
  %counted.next = add i64 %counted, 1
  %uncounted = icmp ult i64 %counted.next, %count
  br i1 %uncounted, label %census, label %done
done:
  ret void
}

; Each resident block has one piece of memory: shared memory, model state, then its %Block.
; Threads that never wait run one after another, so they can all have the same heap.
define i32 @$symbol(ptr %parameters, ptr %launch) {
entry:
  %run = alloca %Run
  store %Run zeroinitializer, ptr %run
  store ptr %launch, ptr %run
  %status.place = getelementptr %Run, ptr %run, i32 0, i32 1
  %fields = load %Launch, ptr %launch
  %lengths = getelementptr %Launch, ptr %launch, i32 0, i32 1
  %width = extractvalue %Launch %fields, 1, 0
  %height = extractvalue %Launch %fields, 1, 1
  %depth = extractvalue %Launch %fields, 1, 2
  %shared.word = extractvalue %Launch %fields, 3
  %first = extractvalue %Launch %fields, 4
  %resident = extractvalue %Launch %fields, 6
  %area = mul i32 %width, %height
  %size.word = mul i32 %area, %depth
  %size = zext i32 %size.word to i64
  %thread.count = mul i64 %size, %resident
  %thread.end = getelementptr %Thread, ptr null, i32 1
  %thread.bytes = ptrtoint ptr %thread.end to i64
  %threads = call ptr @calloc(i64 %thread.count, i64 %thread.bytes)
  %shared.bytes = zext i32 %shared.word to i64
  %shared.padded = or i64 %shared.bytes, 1023
  %state.at = add i64 %shared.padded, 1
  %block.at = add i64 %state.at, $state_bytes
  %piece.end = add i64 %block.at, 2047
  %piece.bytes = and i64 %piece.end, -1024
  %pitch.place = getelementptr %Run, ptr %run, i32 0, i32 3
  store i64 %piece.bytes, ptr %pitch.place
  %heap.pitch = select i1 $waits, i64 $heap_bytes, i64 0
  %heaps.bytes = mul i64 %heap.pitch, %thread.count
  %blocks.bytes = mul i64 %resident, %piece.bytes
  %used.bytes = add i64 %blocks.bytes, %heaps.bytes
  %padded.bytes = add i64 %used.bytes, 1023
  %memory.bytes = add i64 %padded.bytes, $heap_bytes
  %memory = call ptr @calloc(i64 1, i64 %memory.bytes)
  %memory.slack = getelementptr i8, ptr %memory, i64 1023
  %aligned = call ptr @llvm.ptrmask.p0.i64(ptr %memory.slack, i64 -1024)
  %heaps = getelementptr i8, ptr %aligned, i64 %blocks.bytes
  %no.threads = icmp eq ptr %threads, null
  %no.memory = icmp eq ptr %memory, null
  %failed = or i1 %no.threads, %no.memory
  br i1 %failed, label %exhausted, label %place
exhausted:
  call void @oxide.stop(ptr %run, i32 3)
  br label %done
place:
  %placed = phi i64 [0, %entry], [%placed.next, %place]
  %new = getelementptr %Thread, ptr %threads, i64 %placed
  %seat = udiv i64 %placed, %size
  %rank = urem i64 %placed, %size
  %piece.at = mul i64 %seat, %piece.bytes
  %shared = getelementptr i8, ptr %aligned, i64 %piece.at
  %state = getelementptr i8, ptr %shared, i64 %state.at
  %block = getelementptr i8, ptr %shared, i64 %block.at
  %new.run = getelementptr %Thread, ptr %new, i32 0, i32 4
  store ptr %run, ptr %new.run
  %new.block = getelementptr %Thread, ptr %new, i32 0, i32 5
  store ptr %block, ptr %new.block
  %new.shared = getelementptr %Thread, ptr %new, i32 0, i32 6
  store ptr %shared, ptr %new.shared
  %new.state = getelementptr %Thread, ptr %new, i32 0, i32 7
  store ptr %state, ptr %new.state
  %heap.at = mul i64 %placed, %heap.pitch
  %heap = getelementptr i8, ptr %heaps, i64 %heap.at
  %new.heap = getelementptr %Thread, ptr %new, i32 0, i32 16
  store ptr %heap, ptr %new.heap
  %new.position = getelementptr %Thread, ptr %new, i32 0, i32 8
  call void @oxide.unflatten(ptr %new.position, i64 %rank, ptr %lengths)
  %new.rank = getelementptr %Thread, ptr %new, i32 0, i32 9
  %rank.word = trunc i64 %rank to i32
  store i32 %rank.word, ptr %new.rank
  %placed.next = add i64 %placed, 1
  %unplaced = icmp ult i64 %placed.next, %thread.count
  br i1 %unplaced, label %place, label %wave
wave:
  %flat = phi i64 [%first, %place], [%flat.next, %wave.end]
  %status = load i32, ptr %status.place
  %healthy = icmp eq i32 %status, 0
  ; Read each time, since a fault in a coarsened kernel changes it.
  %count.place = getelementptr %Launch, ptr %launch, i32 0, i32 5
  %count = load i64, ptr %count.place
  %last = add i64 %first, %count
  %unfinished = icmp ult i64 %flat, %last
  %go = and i1 %healthy, %unfinished
  br i1 %go, label %admit, label %release
admit:
  %admitted = phi i64 [0, %wave], [%admitted.next, %admitted.one]
  %leader.at = mul i64 %admitted, %size
  %leader = getelementptr %Thread, ptr %threads, i64 %leader.at
  %number = add i64 %flat, %admitted
  call void @oxide.reset_block(ptr %leader, i64 %number, ptr %launch, i32 %size.word)
  %interrupted = call i1 @oxide.safepoint(ptr %run, i64 %size)
  br i1 %interrupted, label %release, label %start
start:
  %started = phi i64 [0, %admit], [%started.next, %started.one]
  %thread = getelementptr %Thread, ptr %leader, i64 %started
  %handle = call ptr @oxide.thread(ptr %thread, ptr %parameters)
  %outcome = load i32, ptr %status.place
  %stopped = icmp ne i32 %outcome, 0
  br i1 %stopped, label %release, label %started.one
started.one:
  %started.next = add i64 %started, 1
  %unstarted = icmp ult i64 %started.next, %size
  br i1 %unstarted, label %start, label %admitted.one
admitted.one:
  %admitted.next = add i64 %admitted, 1
  %unadmitted = icmp ult i64 %admitted.next, %resident
  br i1 %unadmitted, label %admit, label %running
running:
  br i1 $waits, label %drain, label %wave.end
drain:
  call void @oxide.drain(ptr %run, ptr %threads, i64 %thread.count)
  br label %wave.end
wave.end:
  %flat.next = add i64 %flat, %resident
  br label %wave
release:
  %released = phi i64 [0, %wave], [0, %admit], [0, %start], [%released.next, %release]
  %frame.place = getelementptr %Thread, ptr %threads, i64 %released, i32 3
  %frame = load ptr, ptr %frame.place
  call void @free(ptr %frame)
  %released.next = add i64 %released, 1
  %unreleased = icmp ult i64 %released.next, %thread.count
  br i1 %unreleased, label %release, label %done
done:
  call void @free(ptr %threads)
  call void @free(ptr %memory)
  %result = load i32, ptr %status.place
  ret i32 %result
}
