"""Gloo, MPI and NCCL behind one interface."""
