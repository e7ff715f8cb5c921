package protocol

import (
	"errors"
	"fmt"
	"sort"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/batchfit/batchfit/internal/buffer"
)

// SpareBytes is what an open batch may take beyond one and a half times a Room's MaxBytes: decompressed, with its index,
// and with the buffers in which a run of it is encoded. A compressor's own state is extra.
const SpareBytes = 4 << 20

// Room is a decompression budget: the memory in which batches are opened and encoded.
type Room interface {
	// MaxBytes bounds what one batch may decompress to, and the index of its records.
	MaxBytes() int
	// Take waits until more bytes may be used. Give hands them back.
	Take(bytes int) error
	Give(bytes int)
}

// FixedRoom is a Room that only bounds each batch.
type FixedRoom int

// MaxBytes returns the bound.
func (r FixedRoom) MaxBytes() int { return int(r) }

// Take never waits.
func (FixedRoom) Take(int) error { return nil }

// Give does nothing.
func (FixedRoom) Give(int) {}

// ErrNoRoom is wrapped by the error for a batch that is over a Room's MaxBytes.
var ErrNoRoom = errors.New("too large when decompressed")

func (r *Records) overBudget() error {
	return &BatchError{Code: kerr.MessageTooLarge.Code, Reason: fmt.Sprintf("the batch takes more than %d bytes once decompressed", r.maxBytes), cause: ErrNoRoom}
}

// Take counts more bytes against the batch's Room, until Give or Close. Errors are of type *BatchError.
func (r *Records) Take(bytes int) error {
	if err := r.budget.Take(bytes); err != nil {
		return &BatchError{Code: kerr.RequestTimedOut.Code, Reason: "there was no memory to open the batch", cause: err}
	}
	r.taken += bytes
	return nil
}

// Give hands back bytes from Take.
func (r *Records) Give(bytes int) {
	r.budget.Give(bytes)
	r.taken -= bytes
}

// allowance returns the most that the batch may take in all.
func (r *Records) allowance() int { return buffer.Capacity(r.maxBytes)*3/2 + SpareBytes }

// grow allocates for n more decompressed bytes. The old buffer is held until it is copied, so none but the last is over
// half of the bound.
func (r *Records) grow(n int) error {
	if r.inflated == nil {
		r.inflated = new(buffer.Buffer)
	}
	have, want := r.inflatedBytes, len(r.inflated.B)+n
	if want <= have {
		return nil
	}
	size := buffer.Capacity(max(want, 2*have))
	if size > r.maxBytes/2 {
		size = buffer.Capacity(max(r.maxBytes, want))
	}
	if err := r.Take(size); err != nil {
		return err
	}
	r.inflated.Grow(size - len(r.inflated.B))
	r.inflated.B = r.inflated.B[:len(r.inflated.B):size]
	r.inflatedBytes = size
	r.Give(have)
	return nil
}

// makeIndex allocates an index of n records.
func (r *Records) makeIndex(n int) error {
	if n > r.maxBytes/entryBytes || r.taken+n*entryBytes > r.allowance()-SpareBytes {
		return r.overBudget()
	}
	if err := r.Take(indexCapacity(n) * entryBytes); err != nil {
		return err
	}
	r.index, r.encodingRoom = getIndex(n), r.allowance()-r.taken
	return nil
}

// maxRunBytes returns how large a run may be for its encoding to stay within the allowance. A compressed run is held up
// to three times, each a fifth larger and in a buffer a quarter larger. An uncompressed one leaves half for SizeWith.
func (r *Records) maxRunBytes() int {
	if r.Codec == None {
		return r.encodingRoom * 2 / 5
	}
	return r.encodingRoom / 5
}

// runBytes returns the length of a run as it was sent, uncompressed.
func (r *Records) runBytes(from, to int) int { return int(r.index[to-1].end - r.index[from].start) }

// reachBytes returns the end of the longest run from a record that is within some runBytes. It has at least that record.
func (r *Records) reachBytes(from, bytes int) (to int) {
	return from + 1 + sort.Search(len(r.index)-from-1, func(more int) bool { return r.runBytes(from, from+2+more) > bytes })
}

// LongestRun returns the end of the longest run from a record that the Room has the memory to encode. It depends only on
// the batch, its codec and MaxBytes.
func (r *Records) LongestRun(from int) (to int) { return r.reachBytes(from, r.maxRunBytes()) }

// CanEncode reports whether the Room has the memory to encode record i alone.
func (r *Records) CanEncode(i int) bool { return r.runBytes(i, i+1) <= r.maxRunBytes() }

// CheckRuns fails with ErrNoRoom unless the Room has the memory to encode any run of up to so many records: 1, or Count.
func (r *Records) CheckRuns(records int) error {
	if r.runBytes(0, r.Count) <= r.maxRunBytes() {
		return nil
	}
	for from := 0; from+records <= r.Count; from++ {
		if r.runBytes(from, from+records) > r.maxRunBytes() {
			return &BatchError{Code: kerr.MessageTooLarge.Code, cause: ErrNoRoom,
				Reason: fmt.Sprintf("the batch has %d bytes to encode at once, and there is memory for %d", r.runBytes(from, from+records), r.maxRunBytes())}
		}
	}
	return nil
}

// EncodingBytes returns the memory that AppendBatch takes for a run, beside its destination.
func (r *Records) EncodingBytes(from, to int) int {
	if r.Codec == None {
		return 0
	}
	buffers := 1
	if r.Magic < 2 {
		buffers = 2
	}
	return buffers*buffer.Capacity(r.MaxEncodedSize(from, to)) + r.Codec.compressorBytes()
}
