"""Prints how far a run's weights are from a reference's, as a share of how far those moved."""

import sys

import torch

if __name__ == "__main__":
    reference, other = sys.argv[1:]
    start, end = (torch.load(f"{reference}/{name}.pt") for name in ("start", "end"))
    print(((torch.load(f"{other}/end.pt") - end).norm() / (end - start).norm()).item())
