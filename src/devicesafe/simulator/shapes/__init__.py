"""`--shapes-only`: large tensors get their shape, dtype, device and memory, and no values.

session.py      turns it on
running.py      decides for each op whether it is computed. Start here
hollow.py       storages that take no RAM, and the marks on what lacks values
layouts.py      the shapes, strides and dtypes of an op's results, from torch's meta kernels
assumptions.py  what stands in for a value that the script reads
saving.py       files that hold such tensors, and large files that are loaded
"""
