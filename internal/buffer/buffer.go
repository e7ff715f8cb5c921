// Package buffer pools byte slices by size, so that moving a frame allocates nothing.
package buffer

import (
	"math/bits"
	"sync"
	"sync/atomic"
)

const (
	smallestClass = 9  // 512 B
	largestClass  = 20 // 1 MiB; larger buffers are kept in idle

	// MaxReadAhead bounds the buffers from ReadAhead that are larger than their callers' least.
	MaxReadAhead = 4 << 20
)

// pools[c] holds buffers whose capacity is at least 1<<c.
var pools [largestClass + 1]sync.Pool

var readAhead atomic.Int64

// Buffer is a pooled slice. Its owner may reslice B from the start and append to it.
type Buffer struct {
	B []byte
	// readAhead is its part of MaxReadAhead.
	readAhead int
}

func classOf(n int) int { return max(bits.Len(uint(max(n, 1)-1)), smallestClass) }

// Capacity returns the memory that a buffer for n bytes takes: a power of two up to 1 MiB, and at most a quarter more
// than n above that.
func Capacity(n int) int {
	class := classOf(n)
	if class <= largestClass {
		return 1 << class
	}
	step := 1 << (class - 3)
	return (n + step - 1) / step * step
}

// Get returns an empty buffer with capacity for at least n bytes.
func Get(n int) *Buffer {
	class := classOf(n)
	if class > largestClass {
		return idle.get(Capacity(n))
	}
	if b, ok := pools[class].Get().(*Buffer); ok {
		return b
	}
	idle.makeWay(1 << class)
	return &Buffer{B: make([]byte, 0, 1<<class)}
}

// ReadAhead returns a buffer for n bytes, or for only least while all such buffers together are at MaxReadAhead. It is
// for reads that are large only to save system calls.
func ReadAhead(n, least int) *Buffer {
	if n <= least {
		return Get(n)
	}
	size := Capacity(n)
	if readAhead.Add(int64(size)) > MaxReadAhead {
		readAhead.Add(-int64(size))
		return Get(least)
	}
	b := Get(n)
	b.readAhead = size
	return b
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
	if b.readAhead > 0 {
		readAhead.Add(-int64(b.readAhead))
		b.readAhead = 0
	}
	switch size := cap(b.B); {
	case size < 1<<smallestClass:
	case size <= 1<<largestClass:
		b.B = b.B[:0]
		pools[bits.Len(uint(size))-1].Put(b)
	case size == Capacity(size): // append can have given it any other size
		b.B = b.B[:0]
		idle.put(b)
	}
}
