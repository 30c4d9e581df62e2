"""The marked draw, on a CPU (numba) and on a GPU (Triton). Import the one that you need."""
