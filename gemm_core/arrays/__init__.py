"""One adapter for each kind of array: its address, strides, stream and allocator."""
