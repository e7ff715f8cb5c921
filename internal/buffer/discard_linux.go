package buffer

import "golang.org/x/sys/unix"

// discard gives the pages of a dead buffer back without waiting for the collector. The memory stays Go's, and reads as
// zeros. If the buffer does not start at a page, the call fails and the collector does the work.
func discard(b []byte) { _ = unix.Madvise(b, unix.MADV_DONTNEED) }
