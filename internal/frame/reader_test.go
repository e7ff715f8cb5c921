package frame_test

import (
	"bytes"
	"errors"
	"io"
	"testing"
	"testing/iotest"

	"github.com/twmb/franz-go/pkg/kbin"

	"github.com/batchfit/batchfit/internal/frame"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
)

func FuzzReader(f *testing.F) {
	f.Add(kbin.AppendBytes(kbin.AppendBytes(nil, []byte("first")), []byte("second")))
	f.Add([]byte("\x05\x00\x00\x00claimed"))
	f.Add([]byte("GET / HTTP/1.1"))
	f.Fuzz(func(t *testing.T, stream []byte) {
		frames := frame.NewReader(iotest.HalfReader(bytes.NewReader(stream)), 128<<20)
		var read []byte
		for {
			reserved := 0
			next, err := frames.Read(func(bytes int) error { reserved += bytes; return nil })
			if len(stream) < frame.FirstAllocation {
				k.Equal(t, "a length that is only claimed costs little", reserved <= frame.FirstAllocation, true)
			}
			if err != nil {
				k.Equal(t, "a clean end only after whole frames", errors.Is(err, io.EOF), bytes.Equal(read, stream))
				return
			}
			read = append(read, next.B...)
			k.Equal(t, "frames are the stream's own bytes", bytes.HasPrefix(stream, read), true)
			next.Release()
		}
	})
}

func TestLargeFrameArrivesWhole(t *testing.T) {
	stream := kbin.AppendBytes(nil, k.Noise(1, 1, 3<<20)[0].Value)
	got, err := frame.NewReader(bytes.NewReader(stream), frame.AnyLength).Read(nil)
	k.Must(t, err)
	k.Equal(t, "the same bytes", bytes.Equal(got.B, stream), true)
}
