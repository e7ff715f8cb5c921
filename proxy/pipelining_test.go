package proxy_test

import (
	"fmt"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/internal/errcode"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
)

// fillWindow sends a batch of twelve pieces, and returns it with the first stored and the next five in flight.
func (s *steps) fillWindow() k.Batch {
	s.t.Helper()
	batch := current(twelvePieces(1), 0)
	s.client.Send(k.Produce(topic, batch))
	s.respond(nil)
	s.wantInFlight(5)
	return batch
}

func reject(err *kerr.Error) func(*k.Exchange) { return func(e *k.Exchange) { e.Reject(err) } }

func TestFiveSendsOfAPartitionAreInFlightAcrossRequestsAndNeverSix(t *testing.T) {
	withAndWithoutJournal(t, func(t *testing.T, s *steps) {
		batches := []k.Batch{current(twelvePieces(1), 0), current(small(2), 108), current(large(3), 113), current(small(4), 158), current(twelvePieces(5), 163)}
		for _, batch := range batches {
			s.client.Send(k.Produce(topic, batch))
		}
		s.wantInFlight(1)
		left := 12 + 1 + 5 + 1 + 12
		for i, sends := range []int{12, 1, 5, 1, 12} {
			for range sends {
				s.client.WantNoResponse()
				s.respond(nil)
				left--
				s.wantInFlight(min(left, 5))
			}
			response := s.client.Response()
			k.WantCode(t, response, nil)
			k.Equal(t, "offset", response.BaseOffset, int64(batches[i].Producer.Sequence))
		}
		wantStored(t, s.broker, batches...)
	})
}

func TestPiecesAreNotPipelinedUntilThisConnectionHasHadAnAcknowledgement(t *testing.T) {
	withAndWithoutJournal(t, func(t *testing.T, s *steps) {
		s.client.Send(k.Produce(topic, current(small(1), 0)))
		s.respond(nil)
		k.WantCode(t, s.client.Response(), nil)

		s.proxy.Dial().Send(k.Produce(topic, current(twelvePieces(2), 5)))
		s.wantInFlight(1)
		s.respond(nil)
		s.wantInFlight(5)
	})
}

// A broker expires a producer's state by the records' timestamps, and then takes any sequence number.
func TestPiecesArePipelinedOnlyWhileTheBrokerIsSureToHaveTheProducersState(t *testing.T) {
	t.Parallel()
	old := func(batch k.Batch, sequence int32) k.Batch {
		return idempotent(k.Uncompressed(k.Stamped(time.Now().Add(-6*time.Minute), batch.Records)), sequence)
	}
	for name, c := range map[string]struct {
		request func() *kmsg.ProduceRequest
		// inFlight is the number before each response.
		inFlight []int
	}{
		"recent records": {func() *kmsg.ProduceRequest { return k.Produce(topic, current(large(1), 0)) }, []int{1, 4, 3, 2, 1}},
		"old records":    {func() *kmsg.ProduceRequest { return k.Produce(topic, old(large(1), 0)) }, []int{1, 1, 1, 1, 1}},
		"records that an outage has held up": {func() *kmsg.ProduceRequest {
			return k.Produce(topic, idempotent(k.Uncompressed(k.Stamped(time.Now().Add(-4*time.Minute), large(1).Records)), 0))
		}, []int{1, 4, 3, 2, 1}},
		"old records in a transaction": {func() *kmsg.ProduceRequest {
			return transactional(old(large(1), 0), 0, time.Minute)
		}, []int{1, 4, 3, 2, 1}},
		"an old piece among recent ones": {func() *kmsg.ProduceRequest {
			batch := current(large(1), 0)
			old(k.Uncompressed(batch.Records[9:18]), 0)
			return k.Produce(topic, batch)
		}, []int{1, 1, 1, 2, 1}},
	} {
		t.Run(name, func(t *testing.T) {
			inSteps(t, func(t *testing.T, s *steps) {
				s.client.Send(c.request())
				for _, n := range c.inFlight {
					s.wantInFlight(n)
					s.respond(nil)
				}
				k.WantCode(t, s.client.Response(), nil)
				wantStored(t, s.broker, large(1))
			})
		})
	}
}

func TestPieceOverALoweredLimitIsCutAgainOnceThoseBehindItAreRejected(t *testing.T) {
	withAndWithoutJournal(t, func(t *testing.T, s *steps) {
		batch, next := s.fillWindow(), current(large(2), 108)
		s.client.Send(k.Produce(topic, next))
		setLimit(s.broker, 5000)
		s.drain(5)
		s.letGo()
		k.Equal(t, "offset", s.client.Response().BaseOffset, 0)
		k.Equal(t, "offset", s.client.Response().BaseOffset, 108)
		wantStored(t, s.broker, batch, next)
	})
}

func TestRejectedPieceWithOthersBehindItFailsTheBatchOnlyWhenNoneIsInFlight(t *testing.T) {
	withAndWithoutJournal(t, func(t *testing.T, s *steps) {
		batch := s.fillWindow()
		s.respond(reject(kerr.NotEnoughReplicas))
		s.drain(4)
		k.WantCode(t, s.client.Response(), kerr.RequestTimedOut)
		s.wantInFlight(0)
		wantStored(t, s.broker, k.Uncompressed(batch.Records[:9]))

		s.letGo()
		response := s.client.Produce(topic, batch)
		k.WantCode(t, response, nil)
		k.Equal(t, "offset", response.BaseOffset, 0)
		wantStored(t, s.broker, batch)
	})
}

// afterAKill returns a client of a proxy that has the journal as it is now, and whose broker has the same log.
func (s *steps) afterAKill(dir string) *k.Client {
	killed := copyOf(s.t, dir)
	s.proxy.Stop()
	s.proxy = startVirtualProxy(s.t, s.network, s.broker, nil, state(killed))
	return s.proxy.Dial()
}

// onRetries runs a test for a retry that meets the same process, and for one that meets only its journal. The broker echoes
// no timestamps.
func onRetries(t *testing.T, test func(t *testing.T, s *steps, reconnect func() *k.Client)) {
	t.Parallel()
	for _, killed := range []bool{false, true} {
		t.Run(fmt.Sprint("killed=", killed), func(t *testing.T) {
			dir := t.TempDir()
			inSteps(t, func(t *testing.T, s *steps) {
				withoutEcho(s.broker)
				test(t, s, func() *k.Client {
					if s.letGo(); killed {
						return s.afterAKill(dir)
					}
					return s.proxy.Dial()
				})
			}, state(dir))
		})
	}
}

func TestTimedOutPieceWithStoredOnesBehindItIsStoredOnceByTheRetry(t *testing.T) {
	onRetries(t, func(t *testing.T, s *steps, reconnect func() *k.Client) {
		batch := s.fillWindow()
		s.respond(func(e *k.Exchange) { e.Responses().Topics[0].Partitions[0] = k.Rejection(kerr.RequestTimedOut) })
		s.drain(4)
		k.WantCode(t, s.client.Response(), kerr.RequestTimedOut)
		wantStored(t, s.broker, k.Uncompressed(batch.Records[:6*9]))

		response := reconnect().Produce(topic, batch)
		k.WantCode(t, response, nil)
		k.Equal(t, "offset", response.BaseOffset, 0)
		wantStored(t, s.broker, batch)
	})
}

func TestPiecesInFlightOnALostConnectionAreStoredOnceByTheRetry(t *testing.T) {
	t.Parallel()
	for stored := range 6 {
		t.Run(fmt.Sprint(stored, " of them stored"), func(t *testing.T) {
			onRetries(t, func(t *testing.T, s *steps, reconnect func() *k.Client) {
				batch := s.fillWindow()
				for _, piece := range s.inFlight()[:stored] {
					piece.Handle()
				}
				s.respond(func(e *k.Exchange) { e.Hangup = true })
				s.client.WantClosed()
				wantStored(t, s.broker, k.Uncompressed(batch.Records[:9*(1+stored)]))

				response := reconnect().Produce(topic, batch)
				k.WantCode(t, response, nil)
				k.Equal(t, "offset", response.BaseOffset, 0)
				wantStored(t, s.broker, batch)
			})
		})
	}
}

func TestSuccessBehindARejectedPieceFailsTheBatchAndEveryRetry(t *testing.T) {
	t.Parallel()
	for _, rejection := range []*kerr.Error{kerr.MessageTooLarge, kerr.NotEnoughReplicas} {
		t.Run(rejection.Message, func(t *testing.T) {
			onRetries(t, func(t *testing.T, s *steps, reconnect func() *k.Client) {
				batch := s.fillWindow()
				s.broker.ForgetProducers(topic, 0)
				s.respond(reject(rejection))
				s.drain(4)
				k.WantCode(t, s.client.Response(), kerr.OutOfOrderSequenceNumber)

				client := reconnect()
				for range 2 {
					k.WantCode(t, client.Produce(topic, batch), kerr.OutOfOrderSequenceNumber)
				}
				wantStored(t, s.broker, k.Uncompressed(batch.Records[:9]), k.Uncompressed(batch.Records[2*9:6*9]))
			})
		})
	}
}

func TestPiecesInDoubtBehindARejectedOneAreNeverTakenAsProof(t *testing.T) {
	t.Parallel()
	appendAndFail := func(err *kerr.Error) func(*k.Exchange) {
		return func(e *k.Exchange) { e.Responses().Topics[0].Partitions[0] = k.Rejection(err) }
	}
	for name, c := range map[string]struct {
		rejection *kerr.Error
		behind    func(*k.Exchange)
	}{
		"timeouts":                  {kerr.NotEnoughReplicas, appendAndFail(kerr.RequestTimedOut)},
		"timeouts, after no leader": {kerr.NotLeaderForPartition, appendAndFail(kerr.RequestTimedOut)},
		"a leader change":           {kerr.NotEnoughReplicas, appendAndFail(kerr.NotLeaderForPartition)},
	} {
		t.Run(name, func(t *testing.T) {
			onRetries(t, func(t *testing.T, s *steps, reconnect func() *k.Client) {
				batch := s.fillWindow()
				s.broker.ForgetProducers(topic, 0)
				s.respond(reject(c.rejection))
				for range 4 {
					s.respond(c.behind)
				}
				k.Equal(t, "the client is told to retry", errcode.MayBeStored(s.client.Response().ErrorCode), true)
				k.WantCode(t, reconnect().Produce(topic, batch), kerr.OutOfOrderSequenceNumber)
			})
		})
	}
}

func TestPiecesWithoutIdempotenceGoOneAtATimeAndHoldUpOnlyTheirPartition(t *testing.T) {
	inSteps(t, func(t *testing.T, s *steps) {
		onPartition := func(partition int32, batch k.Batch) *kmsg.ProduceRequest {
			k.Stamped(time.Now(), batch.Records)
			req := k.Produce(topic, batch)
			req.Topics[0].Partitions[0].Partition = partition
			return req
		}
		inFlight := func() (counts [3]int) {
			for _, e := range s.inFlight() {
				for _, p := range e.Produce().Topics[0].Partitions {
					counts[p.Partition]++
				}
			}
			return counts
		}
		requests := []*kmsg.ProduceRequest{onPartition(0, twelvePieces(1)), onPartition(1, large(2)), onPartition(0, small(3)), onPartition(2, small(4))}
		for _, req := range requests {
			s.client.Send(req)
		}
		k.Equal(t, "sends in flight", inFlight(), [3]int{1, 1, 1})
		for len(s.broker.Stored(topic, 0).Records) < 108 {
			counts := inFlight()
			k.Equal(t, "sends in flight for the first partition", counts[0], 1)
			k.Equal(t, "at most one is in flight for the second", counts[1] <= 1, true)
			s.client.WantNoResponse()
			s.respond(nil)
		}
		k.SameValues(t, k.Values(s.broker.Stored(topic, 1).Records), k.Values(large(2).Records))
		k.SameValues(t, k.Values(s.broker.Stored(topic, 2).Records), k.Values(small(4).Records))

		s.letGo()
		for _, req := range requests {
			response := s.client.Response()
			k.WantCode(t, response, nil)
			k.Equal(t, "partition", response.Partition, req.Topics[0].Partitions[0].Partition)
		}
		wantStored(t, s.broker, twelvePieces(1), small(3))
	})
}

func TestNothingIsSentUntilAThrottleHasPassed(t *testing.T) {
	withAndWithoutJournal(t, func(t *testing.T, s *steps) {
		const throttle = 2 * time.Second
		batch := s.fillWindow()
		s.respond(func(e *k.Exchange) { e.Responses().ThrottleMillis = int32(throttle.Milliseconds()) })
		passed := time.Now().Add(throttle)
		s.client.Send(k.Produce("other", small(2)))
		s.drain(4)
		time.Sleep(time.Until(passed) - time.Millisecond)
		s.wantInFlight(0)
		time.Sleep(time.Millisecond)
		k.Equal(t, "sends go on", len(s.inFlight()) > 0, true)

		s.letGo()
		k.WantCode(t, s.client.Response(), nil)
		k.WantCode(t, s.client.Response(), nil)
		wantStored(t, s.broker, batch)
	})
}
