package demo

import (
	"context"
	"math/rand/v2"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"
)

// uploadsTopic has no offload, so that the page has a finding that is active.
const uploadsTopic = "uploads"

var liveTopics = []string{"orders", "span", uploadsTopic}

// discardLive acknowledges the batches for liveTopics as the cluster would, and stores nothing.
func discardLive(cluster *kfake.Cluster) func(kmsg.Request) (kmsg.Response, error, bool) {
	live := map[[16]byte]bool{}
	for _, topic := range liveTopics {
		live[cluster.TopicInfo(topic).TopicID] = true
	}
	return func(request kmsg.Request) (kmsg.Response, error, bool) {
		cluster.KeepControl()
		req, _ := request.(*kmsg.ProduceRequest)
		if req.Acks == 0 || len(req.Topics) != 1 || len(req.Topics[0].Partitions) != 1 || !live[req.Topics[0].TopicID] {
			return nil, nil, false
		}
		response := kmsg.NewProduceResponseTopicPartition()
		if response.BaseOffset = -1; len(req.Topics[0].Partitions[0].Records) > limit {
			response.ErrorCode = kerr.MessageTooLarge.Code
		}
		topic := kmsg.ProduceResponseTopic{TopicID: req.Topics[0].TopicID, Partitions: []kmsg.ProduceResponseTopicPartition{response}}
		return &kmsg.ProduceResponse{Version: req.Version, Topics: []kmsg.ProduceResponseTopic{topic}}, nil, true
	}
}

// keepBusy runs three producers until ctx ends: a healthy one, one whose batches are oversized, and one that now
// and then has a record that cannot fit.
func keepBusy(ctx context.Context, bootstrap string) error {
	values := traffic()
	some := func(least, most int) [][]byte {
		n := least + rand.IntN(most-least)
		from := rand.IntN(len(values) - n)
		return values[from : from+n]
	}
	var producers sync.WaitGroup
	defer producers.Wait()
	for _, p := range []struct {
		id, topic string
		every     time.Duration
		next      func(round int) [][]byte
	}{
		{"checkout", "orders", 150 * time.Millisecond, func(int) [][]byte { return some(1, 12) }},
		{"tracer", "span", 700 * time.Millisecond, func(int) [][]byte { return some(60, 1000) }},
		{"uploader", uploadsTopic, 500 * time.Millisecond, func(round int) [][]byte {
			if round%8 == 1 {
				return append(some(2, 5)[:2:2], make([]byte, 1_400_000))
			}
			return some(10, 150)
		}},
	} {
		client, err := newProducer(bootstrap, p.id, p.topic, kgo.DisableIdempotentWrite())
		if err != nil {
			return err
		}
		producers.Go(func() {
			defer client.Close()
			for round := 0; ctx.Err() == nil; round++ {
				for _, value := range p.next(round) {
					client.Produce(ctx, &kgo.Record{Value: value}, nil) // its errors are what the page shows
				}
				_ = client.Flush(ctx)
				select {
				case <-ctx.Done():
				case <-time.After(p.every):
				}
			}
		})
	}
	return nil
}
