package offload

import (
	"bytes"
	"context"
	"errors"
	"io"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/sync/semaphore"

	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
)

func TestACallerGetsItsBytesBackFromAVolumeThatHangs(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		file, volume := io.Pipe()
		calls, dst := semaphore.NewWeighted(1), make([]byte, 10)
		for range 2 { // the second finds no goroutine to spare
			ctx, cancel := context.WithTimeout(t.Context(), time.Second)
			err := lend(ctx, calls, dst, func(l *loan) error { return l.readFrom(file) })
			cancel()
			k.Equal(t, "it times out", errors.Is(err, context.DeadlineExceeded), true)
		}
		_, err := volume.Write([]byte("much later"))
		k.Must(t, err)
		synctest.Wait()
		k.Equal(t, "the bytes are untouched", bytes.Equal(dst, make([]byte, 10)), true)
		k.Equal(t, "the goroutine has ended", calls.TryAcquire(1), true)
	})
}
