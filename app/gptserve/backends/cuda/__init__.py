"""The GPU backend: a lowered program is emitted as Triton launches, and replayed as a CUDA graph.

A launch covers a whole bucket of rows and reads the step's real counts on the device, so one CUDA
graph serves every step of its bucket, whether it prefills, decodes or recomputes a cropped window.
"""
