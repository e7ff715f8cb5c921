package offload

import (
	"context"
	"io"
	"sync"

	"golang.org/x/sync/semaphore"

	"github.com/batchfit/batchfit/internal/buffer"
)

// This file lets a caller give up on a volume that hangs. A system call cannot be interrupted, so it runs in a goroutine that can
// be left behind, and never has the caller's bytes.

// blockBytes is how much is read or written at once, by each of mostFileCalls.
const blockBytes, mostFileCalls = 256 << 10, 64

// loan is a caller's bytes, for as long as its context lasts.
type loan struct {
	ctx   context.Context
	mu    sync.Mutex // held while bytes are copied
	bytes []byte
}

// lend runs do with a loan of some bytes, and returns when it does or ctx ends. Calls bounds the goroutines.
func lend(ctx context.Context, calls *semaphore.Weighted, bytes []byte, do func(*loan) error) error {
	if err := calls.Acquire(ctx, 1); err != nil {
		return err
	}
	l, done := &loan{ctx: ctx, bytes: bytes}, make(chan error, 1)
	go func() {
		defer calls.Release(1)
		done <- do(l)
	}()
	select {
	case err := <-done:
		return err
	case <-ctx.Done():
		l.mu.Lock() // no copy begins from now on
		defer l.mu.Unlock()
		return ctx.Err()
	}
}

func (l *loan) copy(dst, src []byte) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.ctx.Err() == nil {
		copy(dst, src)
	}
	return l.ctx.Err()
}

// eachBlock calls move with each part of the bytes, and a block of its length.
func (l *loan) eachBlock(move func(part, block []byte) error) (err error) {
	block := buffer.Get(blockBytes)
	defer block.Release()
	for at := 0; at < len(l.bytes) && err == nil; at += blockBytes {
		part := l.bytes[at:min(at+blockBytes, len(l.bytes))]
		err = move(part, block.B[:len(part)])
	}
	return err
}

func (l *loan) writeTo(file io.Writer) error {
	return l.eachBlock(func(part, block []byte) error {
		err := l.copy(block, part)
		if err == nil {
			_, err = file.Write(block)
		}
		return err
	})
}

func (l *loan) readFrom(file io.Reader) error {
	return l.eachBlock(func(part, block []byte) error {
		if _, err := io.ReadFull(file, block); err != nil {
			return err
		}
		return l.copy(part, block)
	})
}
