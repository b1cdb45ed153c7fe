"""What FSDP1 and FSDP2 both need during a step, within one process.

Start with `process_changes.py`, which has every change to torch, and with the notes at the top of
`copies.py` and `calls.py`.
"""
