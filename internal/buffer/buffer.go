// Package buffer pools byte slices by size, so that moving a frame allocates nothing.
package buffer

import (
	"math/bits"
	"sync"
)

const (
	smallestClass = 9  // 512 B
	largestClass  = 28 // 256 MiB; anything larger is left to the garbage collector
)

// pools[c] holds buffers whose capacity is at least 1<<c.
var pools [largestClass + 1]sync.Pool

// Buffer is a pooled slice. Its owner may reslice B from the start and append to it.
type Buffer struct{ B []byte }

func classOf(n int) int { return max(bits.Len(uint(max(n, 1)-1)), smallestClass) }

// Capacity returns the memory that a buffer for n bytes takes.
func Capacity(n int) int {
	if class := classOf(n); class <= largestClass {
		return 1 << class
	}
	return n
}

// Get returns an empty buffer with capacity for at least n bytes.
func Get(n int) *Buffer {
	class := classOf(n)
	if class > largestClass {
		return &Buffer{B: make([]byte, 0, n)}
	}
	if b, ok := pools[class].Get().(*Buffer); ok {
		return b
	}
	return &Buffer{B: make([]byte, 0, 1<<class)}
}

// Grow makes space for n more bytes and keeps the contents.
func (b *Buffer) Grow(n int) {
	if cap(b.B)-len(b.B) >= n {
		return
	}
	larger := Get(len(b.B) + n)
	b.B, larger.B = append(larger.B, b.B...), b.B
	larger.Release()
}

// Release gives the buffer back. Nothing may use it, or a slice of it, afterwards. A nil buffer is ignored.
func (b *Buffer) Release() {
	if b == nil {
		return
	}
	if class := bits.Len(uint(cap(b.B))) - 1; class >= smallestClass && class <= largestClass {
		b.B = b.B[:0]
		pools[class].Put(b)
	}
}
