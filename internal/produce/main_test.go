package produce_test

import (
	"slices"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/config"
	"github.com/batchfit/batchfit/internal/budget"
	"github.com/batchfit/batchfit/internal/buffer"
	"github.com/batchfit/batchfit/internal/ledger"
	"github.com/batchfit/batchfit/internal/limits"
	"github.com/batchfit/batchfit/internal/produce"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/protocol"
)

func TestMain(m *testing.M) { k.RunSeeded(m) }

var start = time.UnixMilli(1_700_000_000_000)

// These hand bytes to a pipeline and take them from it, as package client does.

func newShared(cfg config.Config) *produce.Shared {
	shared := &produce.Shared{Topics: limits.NewTable(), Ledger: ledger.New(30)}
	shared.Config.Store(&cfg)
	return shared
}

var kafka = limits.Broker{ClusterID: "cluster", DescribeConfigs: 1, ListOffsets: 5, MetadataWithIDs: 12, DefaultLimit: limits.Default}

func requestFrame(req kmsg.Request, correlationID int32) []byte {
	return kmsg.NewRequestFormatter(kmsg.FormatterClientID("test")).AppendRequest(nil, req, correlationID)
}

func decode(shared *produce.Shared, frame []byte, memory protocol.Room, now time.Time) *produce.Request {
	header, err := protocol.ParseRequestHeader(frame)
	r := &produce.Request{Key: header.Key, Version: header.Version, CorrelationID: header.CorrelationID, Frame: buffer.Get(len(frame)), Memory: budget.New(0).Holder()}
	r.Frame.B = append(r.Frame.B, frame...)
	switch r.Key {
	case kmsg.Produce:
		err = shared.DecodeProduce(r, header, memory, func(int) error { return nil }, now)
	case kmsg.EndTxn:
		shared.DecodeEndTxn(r, header, now)
	}
	if err != nil {
		panic(err)
	}
	return r
}

func takeResponse(p *produce.Pipeline, frame []byte, now time.Time) error {
	if r, _ := p.Awaited(); r != nil {
		r.Response = &buffer.Buffer{B: slices.Clone(frame)}
	}
	return p.Response(frame, now)
}

func responseFrame(r *produce.Request, now time.Time) []byte {
	if r.Key == kmsg.Produce {
		if resp, changed := r.ProduceResponse(now); changed {
			return protocol.AppendResponse(nil, r.CorrelationID, resp)
		}
	}
	return slices.Clone(r.Response.B)
}
