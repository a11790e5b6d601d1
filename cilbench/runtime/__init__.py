"""Device, precision, memory, tensor files and CPU kernels. Independent of the backbone."""
