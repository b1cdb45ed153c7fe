"""Check fsdpfix on one GPU, and print a verdict. `scripts/check-gpu.sh` runs this package.

`__main__`, `table`, `launch` and `results` run in the first process, which never imports torch.
The rest runs in the ranks that `launch` starts.
"""
