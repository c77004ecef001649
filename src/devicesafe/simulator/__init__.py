"""Virtual GPUs: real CPU tensors that follow CUDA's rules for devices and dtypes.

Start at `session.py`, which installs the replacements in `patches.py` and two of torch's modes.
`functions/calls.py` sees each Python call into torch, and `dispatch.py` each op below autograd.
Both read a tensor's virtual device from `placement.py`.

A folder imports only those before it: `ops/`, `shapes/`, `libraries/`, `functions/`, `cuda/`,
`collectives/`.
"""
