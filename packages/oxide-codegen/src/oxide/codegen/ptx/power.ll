; pow for the GPU. libdevice's is off by an ulp even for 4.0 ** -2, where Python's is exact. So a
; small whole power is multiplied out in twice the precision, and a square root is taken as one.
; The dollar fields name the type.

define internal {$type, $type} @oxide.times.$suffix($type %a, $type %a.low, $type %b, $type %b.low) {
  %product = fmul $type %a, %b
  %minus = fneg $type %product
  %lost = call $type @llvm.fma.$suffix($type %a, $type %b, $type %minus)
  %cross = call $type @llvm.fma.$suffix($type %a, $type %b.low, $type %lost)
  %low = call $type @llvm.fma.$suffix($type %a.low, $type %b, $type %cross)
  %first = insertvalue {$type, $type} poison, $type %product, 0
  %both = insertvalue {$type, $type} %first, $type %low, 1
  ret {$type, $type} %both
}

define internal $type @oxide.pow.$suffix($type %x, $type %y) alwaysinline {
entry:
  %is.half = fcmp oeq $type %y, 0.5
  %is.positive = fcmp ogt $type %x, 0.0
  %is.root = and i1 %is.half, %is.positive
  br i1 %is.root, label %root, label %sort
root:
  %square.root = call $type @llvm.sqrt.$suffix($type %x)
  ret $type %square.root
sort:
  %size = call $type @llvm.fabs.$suffix($type %y)
  %rounded = call $type @llvm.rint.$suffix($type %y)
  %is.whole = fcmp oeq $type %y, %rounded
  %is.small = fcmp ole $type %size, 1024.0
  %is.easy = and i1 %is.whole, %is.small
  br i1 %is.easy, label %start, label %general
start:
  %count = fptoui $type %size to i32
  br label %multiply
multiply:
  %left = phi i32 [%count, %start], [%left.next, %multiply]
  %high = phi $type [1.0, %start], [%high.next, %multiply]
  %low = phi $type [0.0, %start], [%low.next, %multiply]
  %base = phi $type [%x, %start], [%base.next, %multiply]
  %base.low = phi $type [0.0, %start], [%base.low.next, %multiply]
  %is.odd = trunc i32 %left to i1
  %grown = call {$type, $type} @oxide.times.$suffix($type %high, $type %low, $type %base, $type %base.low)
  %grown.high = extractvalue {$type, $type} %grown, 0
  %grown.low = extractvalue {$type, $type} %grown, 1
  %high.next = select i1 %is.odd, $type %grown.high, $type %high
  %low.next = select i1 %is.odd, $type %grown.low, $type %low
  %squared = call {$type, $type} @oxide.times.$suffix($type %base, $type %base.low, $type %base, $type %base.low)
  %base.next = extractvalue {$type, $type} %squared, 0
  %base.low.next = extractvalue {$type, $type} %squared, 1
  %left.next = lshr i32 %left, 1
  %more = icmp ne i32 %left.next, 0
  br i1 %more, label %multiply, label %judge
judge:
  ; Near the ends of the range the low part is lost, and zeros, infinities and NaN have rules.
  %magnitude = call $type @llvm.fabs.$suffix($type %high.next)
  %above = fcmp ogt $type %magnitude, $tiny
  %below = fcmp olt $type %magnitude, $huge
  %is.safe = and i1 %above, %below
  br i1 %is.safe, label %finish, label %general
finish:
  %power = fadd $type %high.next, %low.next
  %guess = fdiv $type 1.0, %power
  %minus.guess = fneg $type %guess
  %short = call $type @llvm.fma.$suffix($type %minus.guess, $type %high.next, $type 1.0)
  %shorter = call $type @llvm.fma.$suffix($type %minus.guess, $type %low.next, $type %short)
  %inverse = call $type @llvm.fma.$suffix($type %shorter, $type %guess, $type %guess)
  %is.negative = fcmp olt $type %y, 0.0
  %result = select i1 %is.negative, $type %inverse, $type %power
  ret $type %result
general:
  %approximate = call $type @$library($type %x, $type %y)
  ret $type %approximate
}
