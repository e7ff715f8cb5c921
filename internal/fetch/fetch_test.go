package fetch_test

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"
	"pgregory.net/rapid"

	"github.com/batchfit/batchfit/internal/fetch"
	"github.com/batchfit/batchfit/internal/stub"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/protocol"
)

var invalidRecord = kerr.InvalidRecord.Code

func TestAStubBecomesItsRecordAtEveryVersion(t *testing.T) {
	for version := int16(4); version <= protocol.MaxVersion(kmsg.Fetch); version++ {
		c := newConsumer(t)
		c.version = version
		beforeIDs := stub.Topic{ClusterID: events.ClusterID, Name: events.Name}
		batches := []batch{c.offloaded(0, 9000), plain(1, 10), c.offloaded(2, 0), c.offloaded(3, 70_000), c.offloadedIn(beforeIDs, storeURI, 4, 500), plain(5, 10)}
		cutOff := plain(6, 100).stored[:90]
		c.wantFetched(append(stored(batches...), cutOff...), wanted(batches...), 0, "0 resolved, 2 resolved, 3 resolved, 4 resolved")
		k.Equal(t, "lookups", c.asked, 1)
		k.Equal(t, "topic", c.observed[0].Topic, events.Name)
	}
}

func TestARecordHasWhatTheBrokerAndItsCleanerSetOnItsStub(t *testing.T) {
	const leaderEpochAt, attributesAt, baseTimestampAt, maxTimestampAt = 12, 22, 27, 35
	const logAppendTime, deleteHorizon = 0x08, 0x40
	for _, attribute := range []byte{logAppendTime, deleteHorizon} {
		c := newConsumer(t)
		b := c.offloaded(5, 3000)
		for _, data := range [][]byte{b.stored, b.want} {
			binary.BigEndian.PutUint32(data[leaderEpochAt:], 12)
			if data[attributesAt] |= attribute; attribute == logAppendTime {
				binary.BigEndian.PutUint64(data[maxTimestampAt:], 1234)
			} else { // the base timestamp becomes the horizon, and the record's delta 1
				binary.BigEndian.PutUint64(data[baseTimestampAt:], binary.BigEndian.Uint64(data[baseTimestampAt:])-1)
				_, lengthBytes := binary.Varint(data[protocol.BatchOverhead:])
				data[protocol.BatchOverhead+lengthBytes+1] = 2
			}
			k.Seal(data)
		}
		emptied := k.Seal(append(c.offloaded(0, 10).stored[:57], 0, 0, 0, 0))
		c.wantFetched(slices.Concat(emptied, b.stored), slices.Concat(emptied, b.want), 0, "5 resolved")
	}
}

func TestAnOldConsumerGetsTheRecordAsAMessage(t *testing.T) {
	for version := range int16(4) {
		for codec := range int8(k.Zstd) {
			c := newConsumer(t)
			c.version = version
			message := func(offset int64, codec int8, r k.Record) []byte {
				return at(offset, k.Batch{Magic: int8(version / 2), Codec: codec, Records: []k.Record{r}})
			}
			b, record := c.offloaded(7, 80_000), recordAt(7, 80_000)
			lookalike := k.Record{Value: []byte(storeURI + b.object)}
			c.stored[7], c.stored[8] = b.stored, at(8, k.Uncompressed([]k.Record{lookalike}))
			got, _ := c.fetch(message(7, codec, stubOf(record, storeURI, b.object)))
			k.SameValues(t, [][]byte{got[0].RecordBatches}, [][]byte{message(7, k.None, record)})
			c.wantFetched(message(8, codec, lookalike), message(8, codec, lookalike), 0, "")

			mirrored := c.offloadedIn(stub.Topic{ClusterID: "other", ID: events.ID}, storeURI, 9, 10)
			c.stored[9] = mirrored.stored
			c.wantFetched(message(9, codec, stubOf(record, storeURI, mirrored.object)), nil, invalidRecord, "9 missing")

			delete(c.stored, 7) // the broker does not tell
			c.wantFetched(message(7, codec, stubOf(record, storeURI, b.object)), nil, 0, "7 unreachable")
		}
	}
}

func TestAStubOpensNothingButItsOwnTopicsObjects(t *testing.T) {
	for _, version := range []int16{12, 17} {
		c := newConsumer(t)
		c.version = version
		malformed := stubOf(recordAt(0, 10), storeURI, "../../etc/passwd")
		for what, b := range map[string]batch{
			"another topic":         c.offloadedIn(stub.Topic{ClusterID: events.ClusterID, ID: [16]byte{2}}, storeURI, 0, 10),
			"another topic by name": c.offloadedIn(stub.Topic{ClusterID: events.ClusterID, Name: "secrets"}, storeURI, 0, 10),
			"another cluster":       c.offloadedIn(stub.Topic{ClusterID: "other", ID: events.ID}, storeURI, 0, 10),
			"another folder":        c.offloadedIn(events, "file:///other/", 0, 10),
			"another bucket":        c.offloadedIn(events, "s3://other/", 0, 10),
			"a path upwards":        {stored: at(0, k.Uncompressed([]k.Record{malformed}))},
		} {
			t.Log(what)
			c.shared.PassesMissing = false
			c.wantFetched(b.stored, nil, invalidRecord, "0 missing")
			c.shared.PassesMissing = true
			c.wantFetched(b.stored, b.stored, 0, "0 passed")
		}
		k.Equal(t, "objects opened", len(c.store.opened), 0)
	}
}

func TestATopicThatIsCreatedAnewHasOnlyItsNewObjects(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newConsumer(t)
		c.version = 12
		old := c.offloaded(0, 10)
		c.wantFetched(old.stored, old.want, 0, "0 resolved")
		time.Sleep(time.Millisecond)
		c.topicID = [16]byte{2}
		b := c.offloadedIn(stub.Topic{ClusterID: events.ClusterID, ID: c.topicID}, storeURI, 0, 10)
		c.wantFetched(b.stored, b.want, 0, "0 resolved")
		c.wantFetched(old.stored, nil, invalidRecord, "0 missing")
	})
}

func TestAMissingOrAlteredObjectStopsItsPartitionWithAnError(t *testing.T) {
	for what, damage := range map[string]func(objects map[string][]byte, path string){
		"missing":   func(objects map[string][]byte, path string) { delete(objects, path) },
		"shorter":   func(objects map[string][]byte, path string) { objects[path] = objects[path][1:] },
		"a bit off": func(objects map[string][]byte, path string) { objects[path][500] ^= 1 },
	} {
		t.Run(what, func(t *testing.T) {
			c := newConsumer(t)
			before, damaged, behind := c.offloaded(0, 1000), c.offloaded(1, 1000), c.offloaded(2, 1000)
			damage(c.store.objects, damaged.object)
			c.wantFetched(stored(before, damaged, behind), before.want, 0, "0 resolved")
			c.wantFetched(stored(damaged, behind), nil, invalidRecord, "1 missing")
			c.shared.PassesMissing = true
			c.wantFetched(stored(damaged, behind), slices.Concat(damaged.stored, behind.want), 0, "1 passed, 2 resolved")
		})
	}
}

func TestAConsumerThatIsStuckDoesNotKeepReadingTheObjectsBehind(t *testing.T) {
	c := newConsumer(t)
	batches := []batch{c.offloaded(0, 1000), c.offloaded(1, 1000), c.offloaded(2, 1000)}
	c.store.fails[batches[0].object] = errDown
	for range 10 {
		c.wantFetched(stored(batches...), nil, 0, "0 unreachable")
	}
	k.Equal(t, "objects opened", len(c.store.opened), 10+2)
	clear(c.store.fails)
	c.wantFetched(stored(batches...), wanted(batches...), 0, "0 resolved, 1 resolved, 2 resolved")
}

func TestAResponseDoesNotWaitForALargerObjectOnceTheStoreHangs(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newConsumer(t)
		c.shared.MaxValue, c.terms.MaxBytes = 5<<20, 10<<20
		small, large, start := c.offloaded(0, 1000), c.offloaded(1, 5<<20), time.Now()
		c.store.hangs = map[string]bool{small.object: true, large.object: true}
		c.wantFetched(stored(small, large), nil, 0, "0 unreachable")
		k.Equal(t, "it waits", time.Since(start), 5*time.Second)
	})
}

func TestAnObjectOverTheMaximumIsNeitherReadNorPassed(t *testing.T) {
	c := newConsumer(t)
	c.shared.PassesMissing = true
	b := c.offloaded(0, maxValue+1)
	c.wantFetched(b.stored, nil, 0, "0 too_large")
	k.Equal(t, "it took little memory", c.memory.most < maxValue/10, true)
	delete(c.store.objects, b.object) // so the size was forged
	c.wantFetched(b.stored, b.stored, 0, "0 passed")
}

func TestWhileTheStoreIsDownAConsumerGetsNoErrorAndDoesNotSpin(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newConsumer(t)
		c.shared.PassesMissing, c.store.fails[""] = true, errDown
		before, b := plain(0, 10), c.offloaded(1, 1000)
		for maxWait, held := range map[time.Duration]time.Duration{0: 0, 100 * time.Millisecond: 100 * time.Millisecond, time.Minute: 500 * time.Millisecond} {
			start := time.Now()
			c.terms.MaxWait = maxWait
			c.wantFetched(stored(before, b, plain(2, 10)), before.want, 0, "")
			k.Equal(t, "a response with records is held for", time.Since(start), 0)
			c.wantFetched(stored(b, plain(2, 10)), nil, 0, "1 unreachable")
			k.Equal(t, "an empty one", time.Since(start), held)
		}
		clear(c.store.fails)
		c.wantFetched(b.stored, b.want, 0, "1 resolved")
	})
}

func TestAResponseGoesWithoutARecordForWhichThereIsNoMemory(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newConsumer(t)
		c.memory.spare = -1
		b, other, start := c.offloaded(0, 1000), plain(0, 10), time.Now()
		got, _ := c.fetch(b.stored, other.stored)
		k.SameValues(t, [][]byte{got[0].RecordBatches, got[1].RecordBatches}, [][]byte{nil, other.want})
		k.Equal(t, "it waits briefly", time.Since(start) <= 2*time.Second, true)
	})
}

func TestPartitionsTakeTurnsWhenOnlyOneRecordFits(t *testing.T) {
	c := newConsumer(t)
	c.terms.MaxBytes = 50_000
	var partitions [][]byte
	for range 5 {
		partitions = append(partitions, stored(c.offloaded(0, 60_000), c.offloaded(1, 60_000)))
	}
	served := make([]int, len(partitions))
	for round := 1; round <= 3; round++ {
		for range partitions {
			got, _ := c.fetch(partitions...)
			for i, p := range got {
				served[i] += len(p.RecordBatches) / 60_000
			}
		}
		k.Equal(t, "records of each partition", fmt.Sprint(served), fmt.Sprint(slices.Repeat([]int{round}, len(served))))
	}
}

func TestTenThousandStubsAreResolvedWithinTheBudget(t *testing.T) {
	for _, partitions := range []int{1, 100} {
		for _, missing := range []bool{false, true} {
			c := newConsumer(t)
			b := c.offloaded(0, maxValue)
			if c.shared.PassesMissing = missing; missing {
				clear(c.store.objects)
			}
			_, length := c.fetch(slices.Repeat([][]byte{bytes.Repeat(b.stored, 10_000/partitions)}, partitions)...)
			k.Equal(t, "some are delivered", len(c.observed) >= 2, true)
			k.Equal(t, "the response is within max_bytes", length <= maxBytes, true)
			k.Equal(t, "the memory is bounded", c.memory.most < 2*maxBytes+(1<<20)+partitions<<10, true)
			k.Equal(t, "few objects are opened", len(c.store.opened) <= 1024, true)
		}
	}
}

// TestAConsumerGetsEveryRecordOnceAndInOrder fetches on from what it got, while objects fail at random.
func TestAConsumerGetsEveryRecordOnceAndInOrder(t *testing.T) {
	rapid.Check(t, func(r *rapid.T) {
		c := newConsumer(t)
		c.version, c.terms.MaxBytes = rapid.Int16Range(4, 17).Draw(r, "version"), rapid.IntRange(0, 30_000).Draw(r, "max_bytes")
		c.memory.spare = rapid.IntRange(0, 100_000).Draw(r, "spare")
		logs := make([][]batch, rapid.IntRange(1, 4).Draw(r, "partitions"))
		left := 0
		for i := range logs {
			for offset := range rapid.Int64Range(0, 12).Draw(r, "batches") {
				b := plain(offset, rapid.IntRange(0, 3000).Draw(r, "size"))
				if left++; rapid.Bool().Draw(r, "offloaded") {
					b = c.offloaded(offset, rapid.IntRange(0, 20_000).Draw(r, "size"))
				}
				logs[i] = append(logs[i], b)
			}
		}
		for left > 0 {
			clear(c.store.fails)
			var partitions [][]byte
			for _, log := range logs {
				if partitions = append(partitions, stored(log...)); len(log) > 0 && rapid.IntRange(0, 5).Draw(r, "fault") == 5 {
					c.store.fails[rapid.SampledFrom(log).Draw(r, "failing").object] = errDown
				}
			}
			got, length := c.fetch(partitions...)
			batches := 0
			for i, p := range got {
				for len(p.RecordBatches) > 0 {
					rest, next := bytes.CutPrefix(p.RecordBatches, logs[i][0].want)
					if !next || p.ErrorCode != 0 {
						r.Fatal("a batch is not the next of its partition")
					}
					p.RecordBatches, logs[i], batches = rest, logs[i][1:], batches+1
				}
			}
			switch left -= batches; {
			case len(c.store.fails) == 0 && batches == 0:
				r.Fatal("there is no progress")
			case len(c.observed) > 0 && batches > 1 && length > c.terms.MaxBytes:
				r.Fatalf("the response has grown to %d bytes", length)
			}
		}
	})
}

func FuzzResolve(f *testing.F) {
	seeds := newConsumer(f)
	records := stored(plain(0, 5), seeds.offloaded(1, 50), seeds.offloaded(5, 50))
	for _, version := range []int16{1, 4, 12, 17} {
		topics := []kmsg.FetchResponseTopic{{Topic: events.Name, TopicID: events.ID, Partitions: []kmsg.FetchResponseTopicPartition{{RecordBatches: records}}}}
		f.Add(k.ResponseFrame(1, &kmsg.FetchResponse{Version: version, Topics: topics}), false, uint8(version))
	}
	f.Add(k.ResponseFrame(1, shareResponse(records, protocol.Acquired{LastOffset: 5})), true, uint8(1))
	f.Fuzz(func(t *testing.T, frame []byte, share bool, version uint8) {
		c := newConsumer(t)
		c.store.objects = seeds.store.objects
		request := &fetch.Request{Key: map[bool]kmsg.Key{false: kmsg.Fetch, true: kmsg.ShareFetch}[share], Version: int16(version % 19), FetchTerms: c.terms}
		if frame = slices.Clone(frame); !c.resolver.Needs(request, frame, &c.memory) {
			return
		}
		response, err := c.resolver.Resolve(t.Context(), request, frame, &c.memory)
		if err != nil {
			return
		}
		defer response.Release()
		k.Equal(t, "it is sound", protocol.WalkHeldRecords(slices.Concat(response.Parts...), request.Key, request.Version, func(_ *protocol.TopicRef, p *protocol.HeldRecords) {
			for batch, rest := stub.NextBatch(p.Records); batch != nil; batch, rest = stub.NextBatch(rest) {
				records, _ := stub.Open(batch, protocol.FixedRoom(0))
				k.Equal(t, "a stub is passed off as its record", records != nil, false)
			}
		}), true)
	})
}
