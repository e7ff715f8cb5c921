package main

import (
	"bytes"
	"encoding/hex"
	"fmt"
	"io"

	"github.com/klauspost/compress/gzip"
	"github.com/klauspost/compress/s2"
	"github.com/klauspost/compress/snappy"
	"github.com/klauspost/compress/zstd"
	"github.com/pierrec/lz4/v4"
	"github.com/twmb/franz-go/pkg/kmsg"

	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/protocol"
)

// work is a row of the benchmark. If prepare returns no baseline, that is HAProxy.
type work struct {
	name     string
	inFlight int
	prepare  func() (frames [][]byte, baseline func())
}

func works() []work {
	produce := func(name string, inFlight, topics, bytes int) work {
		return work{name, inFlight, func() ([][]byte, func()) { return produceFrames(topics, bytes), nil }}
	}
	fetch := func(version int16) work {
		return work{fmt.Sprint("fetch 1 MB, v", version), 1, func() ([][]byte, func()) { return [][]byte{frameOf(&kmsg.FetchRequest{Version: version})}, nil }}
	}
	all := []work{
		produce("produce 1 KB, one at a time", 1, 1, 1000),
		produce("produce 16 KB, 5 in flight", 5, 1, 16_000),
		produce("produce 900 KB, 5 in flight", 5, 1, 900_000),
		fetch(protocol.MaxVersion(kmsg.Fetch)), fetch(12),
		produce("split 2 MB", 1, 1, 2_000_000), produce("split 5 MB", 1, 1, 5_000_000),
		produce("1 KB over 10 topics", 1, 10, 1000),
		produce("1 KB over 10000 topics", 1, 10_000, 1000),
	}
	for codec := int8(k.Gzip); codec <= k.Zstd; codec++ {
		all = append(all, work{"split 5 MB, " + k.Codecs[codec], 1, func() ([][]byte, func()) { return compressedWork(codec) }})
	}
	return all
}

func frameOf(req kmsg.Request) []byte {
	return kmsg.NewRequestFormatter(kmsg.FormatterClientID("bench")).AppendRequest(nil, req, 1)
}

// framesOf makes the batches idempotent, as today's clients do by default, so that the ledger's cost counts. There
// are more than it remembers, so that none looks like a retry.
func framesOf(batch k.Batch, topics int) (frames [][]byte) {
	for i := range max(topics, 10) {
		batch.Producer = &k.Producer{ID: 1, Sequence: int32(i / topics * len(batch.Records))}
		req := k.Produce(fmt.Sprintf(topicFormat, i%topics), batch)
		req.Version = produceVersion
		frames = append(frames, frameOf(req))
	}
	return frames
}

func produceFrames(topics, bytes int) [][]byte {
	return framesOf(k.Uncompressed(k.Noise(1, bytes/1000, 990)), topics)
}

// compressedWork makes a batch of text that is about 5 MB once compressed.
func compressedWork(codec int8) (frames [][]byte, baseline func()) {
	batchOf := func(n int) k.Batch {
		records := k.Noise(1, n, 200)
		for i, r := range records {
			records[i].Value = nil
			for field := range 10 {
				records[i].Value = fmt.Appendf(records[i].Value, `{"service":"checkout","step":%d,"status":"ok","trace":"%s"},`, field, hex.EncodeToString(r.Value[20*field:][:20]))
			}
		}
		return k.Batch{Magic: 2, Codec: codec, Records: records}
	}
	batch := batchOf(1000 * 5_000_000 / len(batchOf(1000).Encode()))
	packed := batch.Encode()[protocol.BatchOverhead:]
	return framesOf(batch, 1), codecRoundTrip(codec, packed)
}

// codecRoundTrip returns the least that splitting must do, with every buffer and coder kept between calls.
// Errors are dropped, as the data is the benchmark's own.
func codecRoundTrip(codec int8, packed []byte) func() {
	uncompressed, out := bytes.NewBuffer(make([]byte, 0, 64<<20)), bytes.NewBuffer(make([]byte, 0, 64<<20))
	stream := func(r io.Reader, w io.WriteCloser) {
		uncompressed.Reset()
		out.Reset()
		_, _ = uncompressed.ReadFrom(r)
		_, _ = w.Write(uncompressed.Bytes())
		_ = w.Close()
	}
	switch codec {
	case k.Gzip:
		r, w := new(gzip.Reader), gzip.NewWriter(nil)
		return func() {
			_ = r.Reset(bytes.NewReader(packed))
			w.Reset(out)
			stream(r, w)
		}
	case k.LZ4:
		r, w := lz4.NewReader(nil), lz4.NewWriter(nil)
		_ = w.Apply(lz4.BlockSizeOption(lz4.Block64Kb), lz4.ChecksumOption(false))
		return func() {
			r.Reset(bytes.NewReader(packed))
			w.Reset(out)
			stream(r, w)
		}
	case k.Snappy:
		return func() {
			text, _ := snappy.Decode(uncompressed.AvailableBuffer(), packed)
			s2.EncodeSnappy(out.AvailableBuffer(), text)
		}
	}
	r, _ := zstd.NewReader(nil, zstd.WithDecoderConcurrency(1))
	w, _ := zstd.NewWriter(nil, zstd.WithEncoderConcurrency(1), zstd.WithEncoderCRC(false))
	return func() {
		text, _ := r.DecodeAll(packed, uncompressed.AvailableBuffer())
		w.EncodeAll(text, out.AvailableBuffer())
	}
}
