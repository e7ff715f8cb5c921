package buffer

// IdleBytes returns the size of the large buffers that are kept for reuse.
func IdleBytes() int { return idle.bytes }
