package main

import (
	"encoding/binary"

	"github.com/twmb/franz-go/pkg/kmsg"

	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
)

// fetchedBytes is about the size of every Fetch response.
const fetchedBytes = 1_000_000

// The partitions that the sink can be asked for. Each has one kind of batch, and none has a stub.
const (
	oneBatch int32 = iota
	batchesOf16Records
	batchesOfOneRecord
	compressedBatchesOfOneRecord
)

func batchOf(partition int32) k.Batch {
	switch partition {
	case batchesOf16Records:
		return k.Uncompressed(k.Noise(1, 16, 990))
	case batchesOfOneRecord:
		return k.Uncompressed(k.Noise(1, 1, 990))
	case compressedBatchesOfOneRecord:
		return oneLZ4Record()
	}
	return k.Uncompressed(k.Noise(1, 1000, 990))
}

// oneLZ4Record returns a batch with about 700 bytes of JSON in one record.
func oneLZ4Record() k.Batch {
	batch := textBatch(k.LZ4, 7, 1000)
	batch.Records = batch.Records[:1]
	return batch
}

func newFetchRequest(version int16, partition int32) *request {
	req, asked := kmsg.NewPtrFetchRequest(), kmsg.NewFetchRequestTopicPartition()
	asked.Partition, asked.PartitionMaxBytes = partition, 1<<20
	req.Version, req.MaxBytes = version, 50<<20
	req.Topics = []kmsg.FetchRequestTopic{{Topic: topicName(0), TopicID: [16]byte{1}, Partitions: []kmsg.FetchRequestTopicPartition{asked}}}
	return newRequest(req)
}

// fetchResponse returns the frame of the response to a request from newFetchRequest.
func fetchResponse(req *kmsg.FetchRequest) []byte {
	asked, partition := req.Topics[0], kmsg.NewFetchResponseTopicPartition()
	partition.Partition = asked.Partitions[0].Partition
	batch := batchOf(partition.Partition)
	encoded := batch.Encode()
	for range max(fetchedBytes/len(encoded), 1) {
		binary.BigEndian.PutUint64(encoded, uint64(partition.HighWatermark))
		partition.RecordBatches = append(partition.RecordBatches, encoded...)
		partition.HighWatermark += int64(len(batch.Records))
	}
	return k.ResponseFrame(0, &kmsg.FetchResponse{Version: req.Version, Topics: []kmsg.FetchResponseTopic{
		{Topic: asked.Topic, TopicID: asked.TopicID, Partitions: []kmsg.FetchResponseTopicPartition{partition}},
	}})
}
