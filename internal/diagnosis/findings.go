package diagnosis

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/dustin/go-humanize"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/internal/limits"
	"github.com/batchfit/batchfit/internal/observe"
	"github.com/batchfit/batchfit/protocol"
)

const (
	// A storm is at least stormBatches resends, which make each record go stormFactor times on average.
	stormBatches, stormFactor = 5, 1.5
	// recordOverhead is more than any client adds to a record when it holds it against its cap.
	recordOverhead = 200
)

func size(bytes int) string { return humanize.Bytes(uint64(bytes)) }

func count(n int, one, many string) string {
	if n == 1 {
		return "1 " + one
	}
	return fmt.Sprint(n, " ", many)
}

// safeCap returns a round number just under nearShare of a limit: clients only estimate a batch's size.
func safeCap(limit int) int {
	bytes, unit := int(nearShare*float64(limit)), 1
	for bytes/unit >= 100 {
		unit *= 10
	}
	return bytes / unit * unit
}

// isLoose reports whether a limit comes from a rejection, with nothing near it known to be accepted.
func isLoose(b *observe.Batch) bool {
	return b.LimitSource == limits.SourceLearned && b.Accepted < b.Limit/2
}

func limitOf(b *observe.Batch) string {
	if isLoose(b) {
		return fmt.Sprintf("%s, whose limit is not known: it is taken as %d bytes, but only %d are known to fit", observe.Printable(b.Topic), b.Limit, b.Accepted)
	}
	source := map[limits.Source]string{
		limits.SourceOperator: "set by --limit", limits.SourceRequest: "from --max-request-size", limits.SourceTopic: "the topic's max.message.bytes",
		limits.SourceBroker: "broker default", limits.SourceSegment: "the topic's segment.bytes",
		limits.SourceLearned: "estimated from the broker's responses", limits.SourceAssumed: "assumed, as Kafka's default",
	}
	return fmt.Sprintf("%s, whose limit is %d bytes (%s)", observe.Printable(b.Topic), b.Limit, source[b.LimitSource])
}

func (t *trouble) finding(kind, severity, title, evidence, remedy string) Finding {
	return Finding{
		Kind: kind, Severity: severity, Title: title, Evidence: evidence, Remedy: remedy, LastSeen: t.lastAt,
		Batches: t.batches, LargestBatch: t.worst.Bytes, LargestRecord: t.worst.LargestRecord, Limit: t.worst.Limit,
	}
}

func (f *flow) findings(who identity, topic string) (found []Finding) {
	if f.oversized.batches > 0 {
		found = append(found, f.oversizedBatches(who))
	}
	if b := f.unfit.worst; b != nil {
		remedy := fmt.Sprintf("Raise the topic's limit to %d or more, or make the record smaller.", safeCap(b.UnfitRecord*5/4))
		if b.Codec == protocol.None {
			remedy += fmt.Sprintf(" If it compresses well, set %s, or use --compress.", who.compression)
		}
		found = append(found, f.unfit.finding("record_too_large", isError, "A single record is too large",
			fmt.Sprintf("%s sends records that cannot fit to %s; %s had one. In the largest, of %s, the one at index %d takes %d bytes even alone. The whole batch fails with it.",
				who, limitOf(b), count(f.unfit.batches, "batch", "batches"), count(b.Records, "record", "records"), b.UnfitIndex, b.UnfitRecord), remedy))
	}
	if f.storms() {
		found = append(found, f.retryStorm(who, topic))
	}
	if b := f.unseen.worst; b != nil {
		found = append(found, f.unseen.finding("unseen_loss", isError, "Records are silently lost",
			fmt.Sprintf("%s sent %s in oversized batches with acks=0 to %s. They are not stored, and the client is never told.", who, count(f.unseen.records, "record", "records"), limitOf(b)),
			fmt.Sprintf("Set %s so that it sees its errors, and keep its batches to %d bytes.", who.acks, safeCap(b.Limit))))
	}
	// A client whose default cap is within the limit fills its batches on purpose.
	if b := f.near.worst; b != nil && f.oversized.batches == 0 && (who.defaultCap > b.Limit || b.Bytes > who.defaultCap) {
		found = append(found, f.near.finding("near_limit", isWarning, "Batches are close to the limit",
			fmt.Sprintf("%s sent %s of up to %d bytes to %s. That is %d%% of it.", who, count(f.near.batches, "batch", "batches"), b.Bytes, limitOf(b), 100*b.Bytes/b.Limit),
			"Nothing has failed. "+sentence(f.smallerBatches(who, b, b.Bytes/max(b.Records, 1)), "use --mode split")))
	}
	if b := f.recompressed.worst; b != nil {
		evidence := fmt.Sprintf("%s sends batches with the codec %s to %s. The topic stores them with %s, and the limit applies to both forms.", who, b.Codec, limitOf(b), b.StoredCodec)
		if b.Bytes > b.SentBytes {
			evidence += fmt.Sprintf(" A batch of %s grew to %s.", size(b.SentBytes), size(b.Bytes))
		}
		found = append(found, f.recompressed.finding("recompression", isWarning, "The topic recompresses", evidence,
			fmt.Sprintf("Set the topic's compression.type to producer, or %s to %s.", who.compression, b.StoredCodec)))
	}
	return found
}

func (f *flow) amplification() float64 {
	if f.records == 0 {
		return 1
	}
	return float64(f.records) / float64(max(f.records-f.resent.records, 1))
}

func (f *flow) storms() bool {
	return f.resent.batches >= stormBatches && f.amplification() >= stormFactor
}

func (f *flow) oversizedBatches(who identity) Finding {
	b := new(*f.oversized.worst)
	if t := f.topic; b.LimitSource == limits.SourceLearned && t.source == limits.SourceLearned { // later responses may have taught more
		b.Limit, b.Accepted = t.limit, t.accepted
	}
	evidence := fmt.Sprintf("%s sends batches of up to %s to %s; %d of %d were over it.", who, size(b.Bytes), limitOf(b), f.oversized.batches, f.batches)
	switch {
	case f.largestRecord > b.Limit:
		evidence += fmt.Sprintf(" Its largest record is %s, but fits once compressed, so the batch is at fault.", size(f.largestRecord))
	case f.largestRecord > 0:
		evidence += fmt.Sprintf(" Its largest record is %s, so the batch is at fault.", size(f.largestRecord))
	}
	if f.storms() {
		evidence += fmt.Sprintf(" It sent each record %s times.", humanize.FtoaWithDigits(f.amplification(), 1))
	}
	options, severity := []string{f.smallerBatches(who, b, f.largestRecord)}, isError
	if who.loops() {
		options = append(options, "upgrade to kafka-clients 4.2")
	}
	switch {
	case f.splitMode < f.oversized.batches:
		options = append(options, "use --mode split")
	case f.fixed == f.oversized.batches || len(f.failures) == 0: // those that failed were stored when they came again
		evidence, severity = evidence+" batchfit makes them fit.", isWarning
		options = append(options, "keep batchfit in the path")
	default:
		evidence += fmt.Sprintf(" batchfit tried to split them, but %d failed or lost their connection; its log has the cause.", f.oversized.batches-f.fixed)
	}
	finding := f.oversized.finding("oversized_batches", severity, "Batches are over the limit", evidence, sentence(options...))
	if finding.LargestRecord, finding.Limit = f.largestRecord, b.Limit; isLoose(b) {
		finding.Remedy += " Look up the topic's max.message.bytes first: it may be far lower."
	}
	return finding
}

// smallerBatches says how the client gets its batches under the limit, but never by a cap that would make it
// reject records that fit.
func (f *flow) smallerBatches(who identity, b *observe.Batch, largestRecord int) string {
	bytes := safeCap(b.Limit)
	if b.Bytes > b.SentBytes && b.Codec != protocol.None { // the client counts them compressed
		bytes = safeCap(int(float64(b.Limit) * float64(b.SentBytes) / float64(b.Bytes)))
	}
	switch {
	case who.batchCap == "":
		return fmt.Sprintf("pass at most %s in each send() or sendBatch() for a partition, as it has no cap in bytes", count(max(safeCap(b.Limit*b.Records/b.Bytes), 1), "record", "records"))
	case who.capsRecords && largestRecord+recordOverhead > bytes:
		return fmt.Sprintf("leave %s as it is, since a lower one would make the client reject records of %s that fit. Instead raise the topic's limit to %d",
			who.batchCap, size(largestRecord), safeCap(b.Bytes*5/4))
	case who.capsRecords && f.compresses:
		return fmt.Sprintf("set %s to %d or less (unless a record is larger than that before compression)", who.batchCap, bytes)
	}
	return fmt.Sprintf("set %s to %d or less", who.batchCap, bytes)
}

func (f *flow) retryStorm(who identity, topic string) Finding {
	remedy := "Look up the error in batchfit_failed_batches_total, and fix its cause."
	switch {
	case f.unfit.batches == 0 && f.splitMode > 0:
		remedy += " If the client times out before all pieces are stored, raise its request timeout. Without idempotence, each retry stores the first pieces again."
	case f.unfit.batches+f.oversized.batches > 0 && who.loops():
		remedy = "Java up to 4.1 resends a rejected batch that is within batch.size, whatever its retries. Fix the size, upgrade to kafka-clients 4.2, or use --mode split."
	case f.unfit.batches+f.oversized.batches > 0:
		remedy = "Retrying cannot make a batch smaller. Fix its size, or use --mode split."
	}
	return Finding{
		Kind: "retry_storm", Severity: isError, Title: "The same batches are sent again and again", Remedy: remedy,
		Evidence: fmt.Sprintf("%s sent each record to %s %s times: %d of %d batches had failed before, and came again unchanged (%s).",
			who, observe.Printable(topic), humanize.FtoaWithDigits(f.amplification(), 1), f.resent.batches, f.batches, size(f.resent.bytes)),
		LastSeen: f.seenAt, Batches: f.resent.batches, Amplification: f.amplification(),
	}
}

func (c *client) findings(who identity) (found []Finding) {
	if c.rejectedRequests > 0 {
		options := []string{fmt.Sprintf("set --max-request-size to the broker's limit, which is below %d (socket.request.max.bytes, or 1046528 on Event Hubs)", c.rejectedRequestBytes)}
		if who.requestCap != "" {
			options = append(options, fmt.Sprintf("set %s under it", who.requestCap))
		}
		found = append(found, Finding{
			Kind: "request_too_large", Severity: isError, Title: "Requests are likely too large", Remedy: sentence(options...), LastSeen: c.seenAt,
			Evidence: fmt.Sprintf("The broker closed %d connections, with no error, on Produce requests of %d bytes or more, the latest from %s.", c.rejectedRequests, c.rejectedRequestBytes, who),
		})
	}
	if c.acks0InDoubt > 0 {
		found = append(found, Finding{
			Kind: "unseen_loss", Severity: isError, Title: "Records with acks=0 are in doubt", LastSeen: c.acks0At,
			Evidence: fmt.Sprintf("Connections of %s ended before the broker had confirmed %s with acks=0. Some or all are lost, and the client is never told. A broker rejects such a batch by closing, and drops all behind it; a broker that stops looks the same. The count includes any such records of other findings.",
				who, count(c.acks0InDoubt, "record", "records")),
			Remedy: fmt.Sprintf("Set %s so that it sees its errors. If a batch was rejected, the broker's log has the cause, under \"Closing connection due to error during produce request\".", who.acks),
		})
	}
	var rejected []string
	for _, key := range slices.Sorted(maps.Keys(c.apis)) {
		if oldest := OldestOnKafka4[key]; c.apis[key] < oldest {
			rejected = append(rejected, fmt.Sprintf("%s v%d (it needs v%d)", key.Name(), c.apis[key], oldest))
		}
	}
	if len(rejected) == 0 {
		return found
	}
	evidence := fmt.Sprintf("%s uses %s. Kafka 4 closes the connection on that.", who, strings.Join(rejected, ", "))
	upgrade := cmp.Or(map[string]string{"Sarama": "set Config.Version to V2_1_0_0 or later", "kafka-python": "set api_version to (2, 1) or later"}[who.name],
		"upgrade to a client for Kafka 2.1 or later")
	options := []string{upgrade}
	if version, produces := c.apis[kmsg.Produce]; produces && version < OldestOnKafka4[kmsg.Produce] {
		evidence += " It also rejects the message formats of those Produce versions, magic 0 and 1."
		options = append(options, "use --bridge, which carries producers only")
	}
	return append(found, Finding{Kind: "refused_by_kafka_4", Severity: isWarning, Title: "Kafka 4 rejects this client", Evidence: evidence, Remedy: sentence(options...), LastSeen: c.seenAt})
}

func (b *foreignBroker) finding() Finding {
	return Finding{
		Kind: "another_cluster", Severity: isError, Title: "A broker belongs to another cluster", Address: b.address, LastSeen: b.at,
		Evidence: fmt.Sprintf("The broker at %s has the cluster id %s, and the first one that batchfit saw was %s. Clients are kept from it, so that their records do not go to another cluster.",
			observe.Printable(b.address), observe.Printable(b.id), observe.Printable(b.ownID)),
		Remedy: "Take that broker out of --brokers, or correct its DNS name. To move to its cluster on purpose, stop the clients, then restart batchfit with only that cluster in --brokers.",
	}
}

// sentence joins the ways to fix something.
func sentence(options ...string) string {
	text := options[0]
	if last := len(options) - 1; last > 0 {
		text = strings.Join(options[:last], ", ") + ", or " + options[last]
	}
	return strings.ToUpper(text[:1]) + text[1:] + "."
}
