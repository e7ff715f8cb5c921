package offload

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"io"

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

// bodyOf returns a reader without WriteTo. The SDK cuts net/http off from a body before a request returns, and for that
// waits for the call in progress, which with WriteTo would be a write of the whole value.
func bodyOf(value []byte) io.ReadSeeker {
	return io.NewSectionReader(bytes.NewReader(value), 0, int64(len(value)))
}
