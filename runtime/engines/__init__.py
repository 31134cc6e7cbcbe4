"""Gloo, MPI and NCCL behind one interface. Only this package imports torch or mpi4py."""
