package protocol

import (
	"errors"
	"fmt"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/batchfit/batchfit/internal/buffer"
)

// Room is a decompression budget: the memory in which batches are opened.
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

func (r *Records) take(bytes int) error {
	if err := r.budget.Take(bytes); err != nil {
		return &BatchError{Code: kerr.RequestTimedOut.Code, Reason: "there was no memory to open the batch", cause: err}
	}
	r.taken += bytes
	return nil
}

func (r *Records) give(bytes int) {
	r.budget.Give(bytes)
	r.taken -= bytes
}

// grow allocates for n more decompressed bytes.
func (r *Records) grow(n int) error {
	if r.inflated == nil {
		r.inflated = new(buffer.Buffer)
	}
	have, want := cap(r.inflated.B), len(r.inflated.B)+n
	if want <= have {
		return nil
	}
	if err := r.take(buffer.Capacity(want) - have); err != nil {
		return err
	}
	r.inflated.Grow(n)
	return nil
}

// makeIndex allocates an index of n records.
func (r *Records) makeIndex(n int) error {
	const entryBytes = 32
	if n > r.maxBytes/entryBytes {
		return r.overBudget()
	}
	if err := r.take(n * entryBytes); err != nil {
		return err
	}
	r.index = make([]entry, n)
	return nil
}
