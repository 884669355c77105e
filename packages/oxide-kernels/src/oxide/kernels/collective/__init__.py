"""What the families of kernels share, from one thread's loads up to a whole device's reduction.

| Module | Has |
|---|---|
| `tiles` | Vectorised loads and stores |
| `monoid` | The protocol for an associative operator |
| `exponents`, `user_operators` | Monoids for a product of floats, and for a user's functions |
| `block` | Reductions and scans over a warp, a CTA or a cluster |
| `tile_status` | Partials that one CTA hands to others within a launch |
| `device_reduce`, `heuristics` | The reduction of whole arrays: its kernels, and its planning |
"""
