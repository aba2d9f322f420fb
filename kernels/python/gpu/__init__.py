"""The GPU back end. Nothing else imports Triton.

Each module holds kernels and the functions that launch them. Three rules keep them fit for CUDA graphs and quick to
start: a grid follows tensors' shapes and never their contents; a number that changes between steps is never
specialised on, so nothing is compiled after the warm-up; and offsets that grow with the batch or the pool are 64-bit.
"""
