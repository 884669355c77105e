"""What differs between operating systems in the code for the CPU device."""

from string import Template

_DECLARATION = "declare i64 @oxide.now()"

_POSIX = Template("""
declare i32 @clock_gettime(i32, ptr)
define internal i64 @oxide.now() nounwind noinline optnone {
  %timespec = alloca [2 x i64]
  call i32 @clock_gettime(i32 $clock, ptr %timespec)
  %time = load [2 x i64], ptr %timespec
  %seconds = extractvalue [2 x i64] %time, 0
  %rest = extractvalue [2 x i64] %time, 1
  %whole = mul i64 %seconds, 1000000000
  %now = add i64 %whole, %rest
  ret i64 %now
}""")

_WINDOWS = """
declare i32 @QueryPerformanceCounter(ptr)
declare i32 @QueryPerformanceFrequency(ptr)
define internal i64 @oxide.now() nounwind noinline optnone {
  %place = alloca i64
  call i32 @QueryPerformanceCounter(ptr %place)
  %ticks = load i64, ptr %place
  call i32 @QueryPerformanceFrequency(ptr %place)
  %rate = load i64, ptr %place
  %seconds = udiv i64 %ticks, %rate
  %rest.ticks = urem i64 %ticks, %rate
  %scaled = mul i64 %rest.ticks, 1000000000
  %rest = udiv i64 %scaled, %rate
  %whole = mul i64 %seconds, 1000000000
  %now = add i64 %whole, %rest
  ret i64 %now
}"""

_CLOCK_MONOTONIC_OF_LINUX = 1
_CLOCK_UPTIME_RAW_OF_MACOS = 8


def with_clock(text: str, triple: str) -> str:
    """A module's text, with a body for the scheduler's `@oxide.now`."""
    if "windows" in triple:
        return text.replace(_DECLARATION, _WINDOWS, 1)
    clock = _CLOCK_UPTIME_RAW_OF_MACOS if "apple" in triple else _CLOCK_MONOTONIC_OF_LINUX
    return text.replace(_DECLARATION, _POSIX.substitute(clock=clock), 1)
