package diagnosis_test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/internal/diagnosis"
	"github.com/batchfit/batchfit/internal/limits"
	"github.com/batchfit/batchfit/internal/observe"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/protocol"
)

var now = time.Unix(1_700_000_000, 0)

func fitting(clientID string, bytes int) *observe.Batch {
	return &observe.Batch{
		Time: now, ClientID: clientID, Topic: "span", Acks: -1, Magic: 2, Bytes: bytes, SentBytes: bytes, Records: 1 + bytes/2700,
		Limit: 1000012, LimitSource: limits.SourceBroker, Outcome: observe.Fit,
	}
}

func oversized(clientID string, change func(*observe.Batch)) *observe.Batch {
	b := fitting(clientID, 5_000_000)
	b.Outcome, b.Error, b.LargestRecord = observe.Flagged, kerr.MessageTooLarge.Code, 9600
	if change != nil {
		change(b)
	}
	return b
}

// diagnose returns the kinds of the findings, and the text report on one line.
func diagnose(t *testing.T, e *diagnosis.Engine, batches ...*observe.Batch) (kinds, text string) {
	t.Helper()
	for _, b := range batches {
		e.Batch(b)
	}
	report := e.Report(now)
	var out strings.Builder
	k.Must(t, report.WriteText(&out))
	for _, f := range report.Findings {
		kinds += f.Kind + " "
	}
	return strings.TrimSpace(kinds), strings.Join(strings.Fields(out.String()), " ")
}

func TestRetryStormOfOversizedBatchesIsMeasuredAndRemediedInJavasTerms(t *testing.T) {
	e := diagnosis.New()
	for range 13 {
		e.Batch(oversized("producer-1", nil))
	}
	kinds, text := diagnose(t, e, oversized("producer-1", nil))
	k.Equal(t, "kinds", kinds, "oversized_batches retry_storm")
	k.Contains(t, text, "producer-1 (Java, guessed from its client id) sends batches of up to 5.0 MB to span, whose limit is 1000012 bytes (broker default)",
		"Its largest record is 9.6 kB, so the batch is at fault. 1852 records were not stored: MESSAGE_TOO_LARGE.",
		"sent each record to span 14 times", "Java up to 4.1 resends", "1. Set the producer's batch.size to 900000.")

	e.Request(observe.Client{ID: "producer-1", Software: "apache-kafka-java", SoftwareVersion: "4.4.0"}, kmsg.ApiVersions, 4, now)
	_, text = diagnose(t, e)
	k.Contains(t, text, "producer-1 (Java 4.4.0) sends", "Retrying cannot make a batch smaller")

	e.Request(observe.Client{ID: "producer-1", Software: "apache-kafka-java", SoftwareVersion: "7.6.0-ccs"}, kmsg.ApiVersions, 3, now)
	_, text = diagnose(t, e)
	k.Contains(t, text, "Java up to 4.1 resends")
}

func TestRemedyNamesEachClientsOwnSetting(t *testing.T) {
	for id, want := range map[string]string{
		"rdkafka": "message.max.bytes to 900000", "sarama": "Producer.MaxMessageBytes to 900000", "kgo": "ProducerBatchMaxBytes to 900000",
		"": "Writer.BatchBytes to 900000", "kafka-python-producer-1": "batch_size to 900000", "kafkajs": "at most 900000 bytes for a partition in each send() or sendBatch()",
		"shipper": "In Java, set batch.size to 900000; in librdkafka, set message.max.bytes to 900000; in Sarama,",
	} {
		_, text := diagnose(t, diagnosis.New(), oversized(id, nil))
		k.Contains(t, text, want)
	}
}

func TestCapThatWouldRejectRecordsWhichFitIsNotAdvised(t *testing.T) {
	kinds, text := diagnose(t, diagnosis.New(), oversized("sarama", func(b *observe.Batch) {
		b.Codec, b.StoredCodec, b.LargestRecord = protocol.Zstd, protocol.Zstd, 2_000_000
	}))
	k.Equal(t, "kinds", kinds, "oversized_batches")
	k.Contains(t, text, "fits once compressed", "Leave Sarama's Producer.MaxMessageBytes as it is")
}

func TestLimitThatIsOnlyBoundedIsNotPassedOffAsKnown(t *testing.T) {
	learned := func(b *observe.Batch) { b.Limit, b.LimitSource = 999_596, limits.SourceLearned }
	taken := fitting("rdkafka", 20_000)
	learned(taken)
	taken.Accepted = 20_000
	_, text := diagnose(t, diagnosis.New(), oversized("rdkafka", learned), taken)
	k.Contains(t, text, "whose limit is not known", "only 20000 are known to fit", "message.max.bytes to 90% of the topic's max.message.bytes")
}

func TestEachKindOfTroubleHasItsFinding(t *testing.T) {
	recompressed := fitting("app", 400_000)
	recompressed.Codec, recompressed.SentBytes = protocol.Gzip, 100_000
	for want, c := range map[string]struct {
		batch *observe.Batch
		text  string
	}{
		"record_too_large":              {oversized("app", func(b *observe.Batch) { b.UnfitRecord, b.UnfitIndex = 4_500_070, 4 }), "index 4 of 1852 records for partition 0, takes 4500070 bytes"},
		"oversized_batches unseen_loss": {oversized("", func(b *observe.Batch) { b.Acks, b.Error = 0, 0 }), "Writer.RequiredAcks = RequireAll"},
		"oversized_batches":             {oversized("app", func(b *observe.Batch) { b.Acks, b.Error, b.Outcome = 0, 0, observe.Split }), "WARNING"},
		"near_limit":                    {fitting("app", 960_000), "95% of it"},
		"recompression":                 {recompressed, "up to 100 kB grew to as much as 400 kB"},
	} {
		kinds, text := diagnose(t, diagnosis.New(), c.batch)
		k.Equal(t, "kinds", kinds, want)
		k.Contains(t, text, c.text)
	}

	e := diagnosis.New()
	e.Request(observe.Client{ID: "sarama"}, kmsg.Produce, 0, now)
	e.RequestsRejected(observe.Client{ID: "sarama"}, 3, 2_400_000, now)
	kinds, text := diagnose(t, e)
	k.Equal(t, "kinds", kinds, "request_too_large refused_by_kafka_4")
	k.Contains(t, text, "--max-request-size", "Produce v0 (it needs v3)", "Config.Version", "--bridge")
}

func TestHealthyTrafficGivesNoFinding(t *testing.T) {
	retried, compressedByTopic := fitting("app", 5000), fitting("app", 6000)
	retried.Error, compressedByTopic.StoredCodec = kerr.NotLeaderForPartition.Code, protocol.LZ4
	same := fitting("app", 5000)
	kinds, text := diagnose(t, diagnosis.New(), retried, same, same, same, same, same, same, same, compressedByTopic, fitting("app", 900_000), fitting("rdkafka", 999_900))
	k.Equal(t, "kinds", kinds, "")
	k.Contains(t, text, "no findings")
}

func TestPercentilesAreWithinASixteenth(t *testing.T) {
	e := diagnosis.New()
	for i := range 1000 {
		e.Batch(fitting("app", 500*(i+1)))
	}
	topic := e.Report(now).Topics[0]
	for want, got := range map[int]int{250_000: topic.P50, 495_000: topic.P99, 500_000: topic.Max} {
		k.Equal(t, fmt.Sprint(got, " is close above ", want), got >= want && got <= want+want/16, true)
	}
}

func TestStatisticsAreBoundedAndIdleOnesAreDropped(t *testing.T) {
	e := diagnosis.New()
	for i := range 5000 {
		b := fitting(fmt.Sprint("client-", i), 100)
		b.Topic = fmt.Sprint("topic-", i)
		e.Batch(b)
	}
	report := e.Report(now)
	k.Equal(t, "topics, clients and batches", fmt.Sprint(len(report.Topics), len(report.Clients), report.Batches), "2000 2000 5000")
	k.Contains(t, report.Notes[0], "3000 batches are counted only in the totals")
	kinds, _ := diagnose(t, e, oversized("later", func(b *observe.Batch) { b.Time = now.Add(time.Hour) }))
	k.Equal(t, "kinds", kinds, "oversized_batches")
}

func TestUsersTextCannotSteerATerminal(t *testing.T) {
	e := diagnosis.New()
	e.Request(observe.Client{ID: "\x1b[2J\n", Software: "\x1b]0;x"}, kmsg.ApiVersions, 3, now)
	_, text := diagnose(t, e, oversized("\x1b[2J\n", func(b *observe.Batch) { b.Topic = "\x1b[31m\xff" }))
	k.Equal(t, "an escape got through", strings.ContainsAny(text, "\x1b"), false)
}
