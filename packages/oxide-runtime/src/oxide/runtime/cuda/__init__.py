"""The CUDA device. Only `survey` may be imported before a GPU is asked for."""
