"""The process and its files. Nothing here imports torch.

signals.py      installs handlers for SIGINT, SIGTERM and SIGHUP
console.py      keeps a closed pipe or a narrow encoding from ending the run
atomic.py       writes a file completely or not at all
allocator.py    tunes glibc's malloc, which speeds up steps on the CPU
"""
