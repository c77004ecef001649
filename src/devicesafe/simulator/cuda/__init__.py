"""Simulates torch.cuda: devices, streams, random generators and the memory allocator."""
