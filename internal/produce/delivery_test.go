package produce_test

import (
	"bytes"
	"math"
	"slices"
	"testing"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"
	"pgregory.net/rapid"

	"github.com/batchfit/batchfit/config"
	"github.com/batchfit/batchfit/internal/observe"
	"github.com/batchfit/batchfit/internal/produce"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/protocol"
)

type ampleMemory struct{ protocol.FixedRoom }

func (ampleMemory) Full() bool   { return false }
func (ampleMemory) Scarce() bool { return false }

var memory = ampleMemory{1 << 30}

// connection is a pipeline in split mode, and a broker with one partition that responds at once.
type connection struct {
	shared   *produce.Shared
	pipeline *produce.Pipeline
	log      k.Log
	limit    int
	// configsDenied makes the pipeline learn the limit.
	configsDenied bool
}

func connect(limit int) *connection {
	shared := newShared(config.Config{Mode: config.Split})
	c := &connection{shared: shared, pipeline: shared.NewPipeline(memory), limit: limit}
	c.pipeline.Identified(kafka)
	return c
}

// framesOf returns the parts of the frame of each of an Output's Sends.
func framesOf(out produce.Output) (frames [][][]byte) {
	for _, send := range out.Sends {
		n := 0
		for left := send.Bytes; left > 0; n++ {
			left -= len(out.Frames[n])
		}
		frames, out.Frames = append(frames, out.Frames[:n]), out.Frames[n:]
	}
	return frames
}

// exchange writes an Output, and takes the responses that respond gives.
func (c *connection) exchange(out produce.Output, respond func(produce.Send, [][]byte) kmsg.Response) {
	var responses [][]byte
	for i, frame := range framesOf(out) {
		responses = append(responses, k.ResponseFrame(0, respond(out.Sends[i], frame)))
	}
	c.pipeline.Written()
	for _, frame := range responses {
		if err := takeResponse(c.pipeline, frame, start); err != nil {
			panic(err)
		}
	}
}

// run takes a request through the pipeline, with respond as the broker.
func (c *connection) run(r *produce.Request, respond func(produce.Send, [][]byte) kmsg.Response) (o observe.Batch) {
	for c.exchange(c.pipeline.Add(start, r), respond); c.pipeline.HasWork(); {
		c.exchange(c.pipeline.Step(start), respond)
	}
	c.pipeline.Finished()[0].Observe(0, &o, memory, start)
	c.pipeline.Retire()
	return o
}

func (c *connection) deliver(batch k.Batch) observe.Batch {
	return c.run(decode(c.shared, requestFrame(k.Produce("events", batch), 0), memory, start), c.respond)
}

func (c *connection) respond(_ produce.Send, frame [][]byte) kmsg.Response {
	e := k.ParseExchange(slices.Concat(frame...)[4:])
	if req, ok := e.Request.(*kmsg.DescribeConfigsRequest); ok {
		return describeConfigs(req, c.limit, false, c.configsDenied)
	}
	if req, ok := e.Request.(*kmsg.ListOffsetsRequest); ok {
		return k.ListEnds(req, func(string, int32) *k.Log { return &c.log })
	}
	return k.RespondToEach(e.Produce(), func(_ kmsg.ProduceRequestTopic, p kmsg.ProduceRequestTopicPartition) k.Response {
		return c.log.Append(p.Records, c.limit)
	})
}

func TestBatchIsStoredWholeAndInOrderOrNotAtAll(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		batch, c := k.AnyBatch().Draw(t, "batch"), connect(rapid.IntRange(200, 20_000).Draw(t, "limit"))
		want := k.Values(batch.Records)
		if o := c.deliver(batch); o.Error != 0 {
			if want = nil; c.limit > 1600 || o.Cause == "" {
				t.Fatalf("every record fits, or no cause is given: %+v", o)
			}
		}
		if !slices.EqualFunc(k.Values(c.log.Records), want, bytes.Equal) {
			t.Fatalf("stored %d records, want %d", len(c.log.Records), len(want))
		}
	})
}

func TestUnknownLimitIsFoundFromRejections(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		batch, c := k.AnyBatch().Draw(t, "batch"), connect(rapid.IntRange(3000, 20_000).Draw(t, "limit"))
		c.configsDenied = true
		if o := c.deliver(batch); o.Error != 0 || !slices.EqualFunc(k.Values(c.log.Records), k.Values(batch.Records), bytes.Equal) {
			t.Fatalf("stored %d of %d records: %+v", len(c.log.Records), len(batch.Records), o)
		}
	})
}

func TestUncompressedPiecesAreAsFewAsCanBe(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		batch, c := k.Uncompressed(k.AnyBatch().Draw(t, "batch").Records), connect(rapid.IntRange(1600, 20_000).Draw(t, "limit"))
		fewest := 1
		for from, to := 0, 1; to <= len(batch.Records); to++ {
			if len(k.Uncompressed(batch.Records[from:to]).Encode()) > c.limit {
				from, fewest = to-1, fewest+1
			}
		}
		if c.deliver(batch); len(c.log.Sizes) != fewest {
			t.Fatalf("%d pieces, want %d", len(c.log.Sizes), fewest)
		}
	})
}

func TestCompressedPiecesAreWellFilledAndAlwaysCutAlike(t *testing.T) {
	const limit = 50_000
	records := k.Noise(1, 3000, 600)
	for i := range records { // stretches that compress well, badly and not at all
		clear(records[i].Value[:[]int{0, 550, 300}[i/400%3]])
	}
	for codec := int8(k.Gzip); codec <= k.Zstd; codec++ {
		batch, c, again := k.Batch{Magic: 2, Codec: codec, Records: records}, connect(limit), connect(limit)
		c.deliver(batch)
		again.deliver(batch)
		k.Equal(t, "the same cuts", slices.Equal(c.log.Sizes, again.log.Sizes), true)
		total, full := 0, c.log.Sizes[:len(c.log.Sizes)-1]
		for _, size := range full {
			total += size
		}
		fill := 100 * total / len(full) / limit
		t.Logf("%s: %d%% full", k.Codecs[codec], fill)
		k.Equal(t, "at least 80% full", fill >= 80, true)
	}
}

func TestRecordIsJudgedOnceCompressed(t *testing.T) {
	records, c := k.Noise(1, 100, 1000), connect(20_000)
	records[50].Value = make([]byte, 200_000)
	k.Equal(t, "error", c.deliver(k.Batch{Magic: 2, Codec: k.Zstd, Records: records}).Error, 0)
	k.SameValues(t, k.Values(c.log.Records), k.Values(records))
}

// tenPieces delivers an idempotent batch of 40 records, and returns its error.
func (c *connection) tenPieces(seed uint64, sequence int32) *kerr.Error {
	return kerr.TypedErrorForCode(c.deliver(k.Batch{Magic: 2, Producer: &k.Producer{ID: 1, Sequence: sequence}, Records: k.Noise(seed, 40, 100)}).Error)
}

func TestRecordsOfADeletedTopicAreNotAcknowledgedFromTheLedger(t *testing.T) {
	c := connect(500)
	k.Equal(t, "error", c.tenPieces(1, 0), nil)
	c.log = k.Log{}
	k.Equal(t, "error", c.tenPieces(2, 40), nil)
	k.Equal(t, "error of the retry", c.tenPieces(1, 0), kerr.OutOfOrderSequenceNumber)
}

func TestRangesAreComparedAcrossTheWrap(t *testing.T) {
	c := connect(500)
	k.Equal(t, "error", c.tenPieces(1, math.MaxInt32-39), nil)
	c.log = k.Log{}
	k.Equal(t, "error", c.tenPieces(2, 0), nil)
	k.Equal(t, "error of the retry", c.tenPieces(1, math.MaxInt32-39), kerr.OutOfOrderSequenceNumber)
}
