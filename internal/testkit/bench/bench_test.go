package main

import (
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/internal/stub"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
)

func TestTheLoadsBatchesAreValidRecentAndContinueTheirSequenceNumbers(t *testing.T) {
	from, logs := newProducer(produceRequests(1, 3, 16_000)), make([]k.Log, 3)
	for round := range int64(8) {
		now := time.Now().Add(time.Duration(round) * time.Hour)
		for _, p := range k.ParseExchange(from.next(now)[4:]).Produce().Topics[0].Partitions {
			log := &logs[p.Partition]
			response := log.Append(p.Records, 1<<20)
			k.WantCode(t, response, nil)
			k.Equal(t, "base offset", response.BaseOffset, 16*round)
			k.Equal(t, "the last timestamp", log.Records[len(log.Records)-1].Timestamp, now.UnixMilli())
		}
	}
}

func TestTheSinkGivesEachPartitionConsecutiveOffsets(t *testing.T) {
	s, err := startSink(nil)
	k.Must(t, err)
	defer s.Close()
	small, large := k.Uncompressed(k.Noise(1, 3, 10)), k.Uncompressed(k.Noise(1, 1000, 1000))
	req := k.Produce("a", small, large)
	req.Version, req.Topics = produceVersion, append(req.Topics, k.Produce("b", large, small).Topics...)
	for round := range int64(3) {
		resp := k.Ask[*kmsg.ProduceResponse](k.Dial(t, s.Addr().String()), req)
		for i, records := range [][]int64{{3, 1000}, {1000, 3}} {
			k.Equal(t, "topic", resp.Topics[i].Topic, req.Topics[i].Topic)
			for partition, n := range records {
				k.Equal(t, "partition", resp.Topics[i].Partitions[partition].Partition, int32(partition))
				k.Equal(t, "base offset", resp.Topics[i].Partitions[partition].BaseOffset, round*n)
			}
		}
	}
	ends := k.Ask[*kmsg.ListOffsetsResponse](k.Dial(t, s.Addr().String()), &kmsg.ListOffsetsRequest{Version: 7, Topics: []kmsg.ListOffsetsRequestTopic{
		{Topic: "a", Partitions: []kmsg.ListOffsetsRequestTopicPartition{{Partition: 1}}},
	}})
	k.Equal(t, "log end offset", ends.Topics[0].Partitions[0].Offset, 3000)
}

func TestTheLoadNoticesAnErrorForAnyPartition(t *testing.T) {
	topic := func() kmsg.ProduceResponseTopic {
		return kmsg.ProduceResponseTopic{Topic: "a", Partitions: make([]k.Response, 3)}
	}
	resp := &kmsg.ProduceResponse{Version: produceVersion, Topics: []kmsg.ProduceResponseTopic{topic(), topic()}}
	for _, topic := range resp.Topics {
		for i := range topic.Partitions {
			topic.Partitions[i].Default()
		}
	}
	k.Must(t, produceError(k.ResponseFrame(1, resp)))
	resp.Topics[1].Partitions[2] = k.Rejection(kerr.MessageTooLarge)
	k.Contains(t, produceError(k.ResponseFrame(1, resp)).Error(), "MESSAGE_TOO_LARGE")
}

func TestTheSinkRespondsToEachFetchWithAMegabyteOfTheBatchesAskedFor(t *testing.T) {
	s, err := startSink(nil)
	k.Must(t, err)
	defer s.Close()
	client := k.Dial(t, s.Addr().String())
	for partition, records := range map[int32]int{oneBatch: 1000, batchesOf16Records: 16, batchesOfOneRecord: 1, compressedBatchesOfOneRecord: 1} {
		req := k.ParseExchange(newFetchRequest(12, partition).frame[4:]).Request
		fetched := k.Ask[*kmsg.FetchResponse](client, req).Topics[0].Partitions[0].RecordBatches
		k.Equal(t, "it is within 2% of a megabyte", len(fetched) > 980_000 && len(fetched) < 1_020_000, true)
		for offset := int64(0); len(fetched) > 0; offset += int64(records) {
			var encoded []byte
			encoded, fetched = stub.NextBatch(fetched)
			batch, err := k.Decode(encoded)
			k.Must(t, err)
			k.Equal(t, "base offset", stub.Offset(encoded), offset)
			k.Equal(t, "records in a batch", len(batch.Records), records)
			k.Equal(t, "it is compressed", batch.Codec != k.None, partition == compressedBatchesOfOneRecord)
		}
	}
}

func TestTheLZ4BatchHasTheSizesInItsName(t *testing.T) {
	batch := fourfoldLZ4()
	for codec, want := range map[int8]int{k.LZ4: 750_000, k.None: 3_000_000} {
		batch.Codec = codec
		if got := len(batch.Encode()); got < want*9/10 || got > want*11/10 {
			t.Errorf("with %s it has %d bytes, want about %d", k.Codecs[codec], got, want)
		}
	}
}
