package main

import (
	"bytes"
	"fmt"
	"io"
	"slices"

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
	prepare  func() (requests []*request, baseline func())
	tls      bool
	// offload adds a batchfit with offload on. The work has no record that needs it.
	offload bool
}

func works() []work {
	produce := func(name string, inFlight, topics, partitions, bytes int) work {
		return work{name: name, inFlight: inFlight, prepare: func() ([]*request, func()) { return produceRequests(topics, partitions, bytes), nil }}
	}
	fetch := func(name string, version int16, partition int32) work {
		return work{name: name, inFlight: 1, prepare: func() ([]*request, func()) { return []*request{newFetchRequest(version, partition)}, nil }}
	}
	newest := protocol.MaxVersion(kmsg.Fetch)
	alsoWithTLS := []work{
		produce("produce 1 KB, one at a time", 1, 1, 1, 1000),
		produce("produce 16 KB, 5 in flight", 5, 1, 1, 16_000),
		produce("produce 900 KB, 5 in flight", 5, 1, 1, 900_000),
		produce("split 5 MB", 1, 1, 1, 5_000_000),
	}
	all := slices.Concat(alsoWithTLS, []work{
		produce("split 2 MB", 1, 1, 1, 2_000_000),
		fetch(fmt.Sprint("fetch 1 MB, v", newest), newest, oneBatch), fetch("fetch 1 MB, v12", 12, oneBatch),
		produce("1 KB over 10 topics", 1, 10, 1, 1000),
		produce("1 KB over 10000 topics", 1, 10_000, 1, 1000),
		produce("100 partitions of 1 KB in a request", 5, 1, 100, 1000),
		{name: "750 KB of lz4, 3 MB plain, that fits a zstd topic", inFlight: 5, prepare: func() ([]*request, func()) {
			return []*request{newProduceRequest(zstdTopic, 1, fourfoldLZ4())}, nil
		}},
	})
	for codec := int8(k.Gzip); codec <= k.Zstd; codec++ {
		all = append(all, work{name: "split 5 MB, " + k.Codecs[codec], inFlight: 1, prepare: func() ([]*request, func()) {
			batch := textBatch(codec, 20, 5_000_000)
			return []*request{newProduceRequest(topicName(0), 1, batch)}, codecRoundTrip(codec, batch.Encode()[recordsAt:])
		}})
	}
	for _, w := range alsoWithTLS {
		w.name, w.tls = "TLS: "+w.name, true
		all = append(all, w)
	}
	for _, w := range []work{
		fetch("fetch 1 MB in one batch", newest, oneBatch),
		fetch("fetch 1 MB in batches of 16 records", newest, batchesOf16Records),
		fetch("fetch 1 MB in batches of one record", newest, batchesOfOneRecord),
		fetch("fetch 1 MB in lz4 batches of one record", newest, compressedBatchesOfOneRecord),
		produce("produce 16 KB, 5 in flight", 5, 1, 1, 16_000),
		produce("produce 900 KB, 5 in flight", 5, 1, 1, 900_000),
		produce("produce one record, 5 in flight", 5, 1, 1, 1000),
		{name: "produce one lz4 record, 5 in flight", inFlight: 5, prepare: func() ([]*request, func()) {
			return []*request{newProduceRequest(topicName(0), 1, oneLZ4Record())}, nil
		}},
	} {
		w.name, w.offload = "offload: "+w.name, true
		all = append(all, w)
	}
	return all
}

func topicName(number int) string { return fmt.Sprintf("topic-%05d", number) }

// produceRequests returns a request for each topic, with that many bytes for each partition.
func produceRequests(topics, partitions, bytes int) (requests []*request) {
	batch := k.Uncompressed(k.Noise(1, bytes/1000, 990))
	for i := range topics {
		requests = append(requests, newProduceRequest(topicName(i), partitions, batch))
	}
	return requests
}

// fourfoldLZ4 returns 750 KB that decompress to 3 MB.
func fourfoldLZ4() k.Batch { return textBatch(k.LZ4, 7, 750_000) }

// textBatch makes a batch of JSON that has about the given size once compressed. The more noise bytes each object has,
// the less it compresses.
func textBatch(codec int8, noise, compressedBytes int) k.Batch {
	const objects = 10
	batchOf := func(n int) k.Batch {
		records := k.Noise(1, n, objects*noise)
		for i, r := range records {
			// A producer fills a batch within moments, however many records it has.
			records[i].Value, records[i].Timestamp = nil, records[0].Timestamp+int64(i/100)
			for step := range objects {
				records[i].Value = fmt.Appendf(records[i].Value, `{"service":"checkout","step":%d,"status":"ok","trace":"%x"},`, step, r.Value[noise*step:][:noise])
			}
		}
		return k.Batch{Magic: 2, Codec: codec, Records: records}
	}
	return batchOf(1000 * compressedBytes / len(batchOf(1000).Encode()))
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
