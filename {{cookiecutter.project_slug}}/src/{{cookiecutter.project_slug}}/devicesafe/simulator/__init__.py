"""Virtual GPUs: real CPU tensors that obey CUDA's placement rules."""
