"""Detects tensors on the wrong device, ranks on the wrong GPU, and growing memory."""
