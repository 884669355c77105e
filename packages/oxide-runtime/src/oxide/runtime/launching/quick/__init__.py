"""Generated Python for usual launches, on which the general path would waste the host's time.

None of it decides anything: what is new or unusual is declined, and goes the general way.

- `shortcut` launches once the arguments have been described, for any layouts.
- `repeater` launches straight from the arguments, if they are like earlier ones. `express` says
  which launches get one.
- `unrolling` does that for all the launches and allocations of a `Routine`.
"""
