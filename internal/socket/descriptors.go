package socket

import "sync/atomic"

// A splice borrows a pipe, which is two descriptors. Go keeps pipes for reuse and closes them only after two
// collections, so as many again may be open.
const descriptorsPerSplice = 4

var (
	descriptorLimit = readDescriptorLimit()
	// maxSplices keeps pipes to an eighth of the descriptors.
	maxSplices = int64(descriptorLimit / 8 / descriptorsPerSplice)
	splices    atomic.Int64
)

// Descriptors returns the process's limit on open files, and how many of them are left for sockets.
func Descriptors() (limit, forSockets int) {
	return descriptorLimit, descriptorLimit - int(maxSplices)*descriptorsPerSplice
}
