"""What lets the checker be written in the kernel language: structs, and real functions."""
