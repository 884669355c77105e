"""The CUDA back end. It imports cuda-bindings, so `discovery` imports it only when needed."""
