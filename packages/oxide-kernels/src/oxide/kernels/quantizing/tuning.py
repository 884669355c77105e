"""The numbers that decide how fast quantisation is. It gives the same bits with any of them."""

THREADS = 256
"""In a thread block: a power of two."""

RUN = 16
"""The adjacent elements that a thread quantises and stores together: a power of two from 2."""
LOADS = 2
"""The runs that it has in flight."""
MOST_LOADS = 4
"""The same, if that lets a long block stay in registers. A longer one is read twice."""
FEWEST_MEMBERS = 2
"""The threads that share a block with a run for each, so that their stores fill a sector."""

DECODING_LOADS = 4
"""The runs of codes that a thread has in flight, each of which gives a vector."""
