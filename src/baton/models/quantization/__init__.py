"""Quantized weights: reading quantized checkpoints, quantizing at load, and choosing each matrix's packing."""
