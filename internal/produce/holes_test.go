package produce_test

import (
	"fmt"
	"math"
	"testing"

	"github.com/twmb/franz-go/pkg/kerr"

	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
)

func TestPieceStoredBehindARejectedOneFailsTheBatchAndItsRetry(t *testing.T) {
	c := connectJournaled(t, k.Log{NoEcho: true}, nil)
	c.send(idempotent(1, 0, 24))
	c.respondWith(nil)
	c.log.ForgetProducers()
	c.respondWith(kerr.NotEnoughReplicas)
	k.Equal(t, "pieces behind the rejected one", c.finish(), 4)
	c.wantCodes(kerr.OutOfOrderSequenceNumber)

	c = connectJournaled(t, c.log, c.entries)
	c.send(idempotent(1, 0, 24))
	c.finish()
	c.wantCodes(kerr.OutOfOrderSequenceNumber)
}

// A broker without state for the producer rejects a piece and stores those behind it, and their responses are lost.
func TestRetryFindsTheHoleThatALostConnectionHid(t *testing.T) {
	for name, rejectionSeen := range map[string]bool{"by the rejection": true, "by the offsets": false} {
		t.Run(name, func(t *testing.T) {
			c := connectJournaled(t, k.Log{NoEcho: true}, nil)
			c.send(idempotent(1, 0, 24))
			c.respondWith(nil)
			c.log.ForgetProducers()
			behind := c.inFlight[1:]
			if rejectionSeen {
				c.respondWith(kerr.NotEnoughReplicas)
				c.pipeline.Close(start)
				c.round(true)
				c.log.Append(k.Batch{Magic: 2, Records: k.Noise(2, 4, 10)}.Encode(), 500) // another producer's
			}
			for _, sent := range behind {
				c.respond(sent.Send, [][]byte{sent.frame})
			}

			c = connectJournaled(t, c.log, c.entries)
			c.send(idempotent(1, 0, 24))
			c.finish()
			c.wantCodes(kerr.OutOfOrderSequenceNumber)
		})
	}
}

func TestHoleThatAnotherProducerFilledIsNotAcknowledged(t *testing.T) {
	for _, rejection := range []*kerr.Error{kerr.NotLeaderForPartition, kerr.KafkaStorageError} {
		t.Run(rejection.Message, func(t *testing.T) {
			c := connectJournaled(t, k.Log{}, nil)
			c.send(idempotent(1, 0, 24))
			c.respondWith(nil)
			c.log.ForgetProducers()
			c.respondWith(rejection)
			c.log.Append(k.Batch{Magic: 2, Records: k.Noise(2, 4, 10)}.Encode(), 500)
			c.finish()
			c.wantCodes(kerr.RequestTimedOut)

			c.send(idempotent(1, 0, 24))
			c.finish()
			c.wantCodes(kerr.OutOfOrderSequenceNumber)
		})
	}
}

// killAfter responds to some sends, lets the broker store some more, and starts a new process on the journal.
func (c *journaled) killAfter(responses, unanswered int) *journaled {
	for ; responses > 0 && len(c.inFlight) > 0; responses-- {
		c.respondWith(nil)
	}
	for _, sent := range c.inFlight[:min(unanswered, len(c.inFlight))] {
		c.respond(sent.Send, [][]byte{sent.frame})
	}
	return connectJournaled(c.t, c.log, c.entries)
}

// The broker keeps the producer's state, so what may be a hole is none.
func TestRetryThatFillsASuspectedHoleSurvivesAKill(t *testing.T) {
	for _, leaderMoves := range []bool{false, true} {
		for responses := range 16 {
			for unanswered := range 6 {
				t.Run(fmt.Sprint(leaderMoves, responses, unanswered), func(t *testing.T) {
					c := connectJournaled(t, k.Log{NoEcho: true}, nil)
					c.send(idempotent(1, 0, 60))
					c.respondWith(nil)
					c.respondWith(kerr.NotEnoughReplicas)
					for leaderMoves && len(c.inFlight) > 0 {
						c.respondWith(kerr.NotLeaderForPartition)
					}
					c.pipeline.Close(start)
					c.round(true)
					c.inFlight, c.pipeline = nil, c.shared.NewPipeline(memory)
					c.pipeline.Identified(kafka)

					c.send(idempotent(1, 0, 60))
					c = c.killAfter(responses, unanswered)
					c.send(idempotent(1, 0, 60))
					c.finish()
					c.wantCodes(nil)
					k.Equal(t, "records, with one from each process", len(c.log.Records), 62)
				})
			}
		}
	}
}

func TestPiecesAreRecoveredAcrossTheWrap(t *testing.T) {
	for responses := range 10 {
		batch := idempotent(1, math.MaxInt32-9, 40)
		c := connectJournaled(t, k.Log{NoEcho: true}, nil)
		c.send(batch)
		c = c.killAfter(responses, 5)
		c.send(batch)
		c.finish()
		c.wantCodes(nil)
		k.Equal(t, "records, with one from each process", len(c.log.Records), 42)
	}
}
