package offload

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"io/fs"
	"sync"

	v4 "github.com/aws/aws-sdk-go-v2/aws/signer/v4"
	"github.com/aws/aws-sdk-go-v2/service/s3"
	"github.com/aws/smithy-go/middleware"
)

// signedWith gives a request's signature the SHA-256 of its body. The SDK then does not compute it, and the server rejects a
// body that differs.
func signedWith(digest [sha256.Size]byte) func(*s3.Options) {
	set := middleware.InitializeMiddlewareFunc("KnownPayloadHash",
		func(ctx context.Context, in middleware.InitializeInput, next middleware.InitializeHandler) (middleware.InitializeOutput, middleware.Metadata, error) {
			return next.HandleInitialize(v4.SetPayloadHash(ctx, hex.EncodeToString(digest[:])), in)
		})
	return s3.WithAPIOptions(func(stack *middleware.Stack) error { return stack.Initialize.Add(set, middleware.Before) })
}

// loan lets net/http read a caller's bytes until end. Its transport can go on reading a body after the request has failed.
type loan struct {
	mu    sync.Mutex
	bytes []byte
	ended bool
}

func (l *loan) ReadAt(into []byte, position int64) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.ended {
		return 0, fs.ErrClosed
	}
	return bytes.NewReader(l.bytes).ReadAt(into, position)
}

func (l *loan) end() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.bytes, l.ended = nil, true
}
