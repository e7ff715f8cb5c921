package protocol

import "github.com/zeebo/xxh3"

// Digest identifies the keys, values and headers of a run of a magic 2 batch, each at its sequence number.
// Timestamps are left out. The digests of adjacent runs add up to that of both. The journal stores them, so they are
// the same in every process and every release.
func (r *Records) Digest(from, to int) uint64 {
	var sum uint64
	for i := from; i < to; i++ {
		e := &r.index[i]
		hash := e.hash
		if !r.hashed {
			hash = xxh3.Hash(r.data[e.start:e.end])
		}
		// A different odd factor for each place makes the order count, and loses no bit of the hash.
		sum += hash * (2*uint64(r.SequenceAt(i)) + 1)
	}
	return sum
}
