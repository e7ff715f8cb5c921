package diagnosis

import (
	"fmt"
	"strconv"
	"strings"

	"github.com/batchfit/batchfit/config"
	"github.com/batchfit/batchfit/internal/limits"
	"github.com/batchfit/batchfit/internal/observe"
	"github.com/batchfit/batchfit/protocol"
)

const (
	// recordOverhead is more than any client adds to a record when it holds it against its cap.
	recordOverhead = 200
	// leastSegment is the lowest segment.bytes that Kafka 4 takes.
	leastSegment = 1 << 20
	// unevenGrowth allows for small batches that grow more in the topic's codec than the large ones did.
	unevenGrowth = 1.25

	rejectsLargerRecords = " will then reject a record that is larger than that before compression."
)

// safeCap returns a round number just under nearShare of a limit: clients only estimate a batch's size.
func safeCap(limit int) int { return roundDown(int(nearShare * float64(limit))) }

// optionsForBatches returns the ways to get batches stored that are over the limit.
func (s *situation) optionsForBatches(t *trouble) []Option {
	if record := s.find(unfit); s.isCurrent(record) && !s.isContained(record) {
		return s.optionsForRecord(record)
	}
	limit, _ := s.safeLimit(t)
	var asSent, split Option
	if t.storedCodec != t.codec && t.sent <= safeCap(limit) {
		asSent = keepCodec()
	}
	if !s.splits() {
		split = s.splitting()
	}
	smaller := s.smallerBatches(t, t.largestRecord)
	if t.needsCompression() {
		if smaller = (Option{}); t.outcome == observe.Compressed && t.records == 1 {
			smaller = s.who.compressing(t.compressedWith)
		}
	}
	options := offered(smaller, asSent, s.higherLimit(t), split)
	if len(options) == 0 {
		return s.optionsForRecord(t)
	}
	if len(smaller.Changes) == 0 {
		options[0] = options[0].noting(smaller.Note)
	}
	return options
}

// optionsForRecord returns the ways to get a record stored that is over the limit even alone, and the rest of its batch.
func (s *situation) optionsForRecord(t *trouble) []Option {
	limit, _ := s.safeLimit(t)
	room, configs := safeCap(limit), s.topic.configs
	fits := func(bytes int) bool { return bytes > 0 && bytes <= room }
	// orSplit adds split mode where the batch may still be over the limit once the record fits.
	orSplit := func(o Option, batchFits bool) Option {
		if len(o.Changes) == 0 || batchFits || s.splits() {
			return o
		}
		return o.with(s.splitting())
	}
	beside := t.beside
	if others := s.find(oversized); s.isCurrent(others) {
		beside = max(beside, others.bytes)
	}

	var asSent, byClient, byProxy, keepingGzip Option
	if t.storedCodec != t.codec && fits(t.alone.Sent) {
		asSent = orSplit(keepCodec(), fits(s.worst(t).sent))
	}
	if configs.StoredCodec(protocol.Gzip) != protocol.Gzip {
		keepingGzip = keepCodec()
	}
	if t.codec != protocol.Gzip && fits(t.alone.Gzipped) && len(asSent.Changes) == 0 {
		byClient = orSplit(s.who.compressing(protocol.Gzip).with(keepingGzip), fits(t.alone.Gzipped+beside))
		if !s.splits() { // first, as batchfit takes --compress in no other mode
			byProxy = s.splitting()
		}
		if s.policy.Compress != "gzip" {
			byProxy = byProxy.with(s.proxySetting("compress", "gzip", s.rule > 0))
		}
		byProxy = byProxy.with(keepingGzip)
	}

	return offered(s.higherLimit(t), asSent, byClient, byProxy, s.offloading(t), s.smallerRecords(t, beside))
}

// smallerRecords also caps their batches, unless batchfit splits those. Beside is what the other records of one take.
func (s *situation) smallerRecords(t *trouble, beside int) Option {
	limit, _ := s.safeLimit(t)
	room := safeCap(limit)
	bytes := roundDown(max(room-recordOverhead, room/2))
	if left := room - recordOverhead - beside; left >= room/2 { // then its batch fits as it is
		bytes = roundDown(left)
	}
	smaller := Option{Changes: []Change{{
		Where: inApplication, Value: strconv.Itoa(bytes), Text: fmt.Sprintf("keep each record, with its key and headers, to %d bytes", bytes),
	}}}
	if others := s.find(oversized); s.isCurrent(others) && !s.splits() {
		smaller = smaller.with(s.smallerBatches(others, bytes))
	} else if t.records > 1 && !s.splits() {
		smaller = smaller.with(s.smallerBatches(t, bytes))
	}
	return smaller
}

// worst returns the largest sizes among the flow's current troubles with size, so that one change ends them all.
func (s *situation) worst(t *trouble) evidence {
	worst := t.evidence
	for _, other := range []*trouble{s.find(unfit), s.find(oversized), s.find(offloaded), s.find(overSoft), s.find(near)} {
		if s.isCurrent(other) {
			worst.bytes, worst.sent = max(worst.bytes, other.bytes), max(worst.sent, other.sent)
		}
	}
	return worst
}

// smallerBatches says how the client gets its batches under the limit, but never by a cap that would make it reject
// records that fit. Where it cannot, the option has only a note.
func (s *situation) smallerBatches(t *trouble, largestRecord int) Option {
	limit, loose := s.safeLimit(t)
	o := s.who.inEachLibrary(func(who identity) Option {
		bytes := safeCap(limit)
		countsCompressed := who.software == java && t.codec != protocol.None
		uncompressed := countsCompressed && t.storedCodec == protocol.None // no cap on the compressed size would hold for all data
		if countsCompressed && !uncompressed && t.growth > 1 {
			bytes = safeCap(int(float64(limit) / t.growth / unevenGrowth))
		}
		switch {
		case uncompressed:
			return who.capping(bytes, largestRecord, false).with(producerSetting(who.compression, who.codecs[protocol.None]))
		case countsCompressed && loose:
			producersCodec := keepCodec()
			producersCodec.Changes[0].Text = "check that the topic's compression.type is producer, its default"
			return who.capping(bytes, largestRecord, s.compresses).with(producersCodec)
		case who.batchCap != "":
			return who.capping(bytes, largestRecord, s.compresses)
		case largestRecord > 2*t.meanRecord:
			return step(inApplication, fmt.Sprintf("pass at most %d bytes for a partition in %s", bytes, who.sendCalls()))
		}
		records := max((bytes-protocol.BatchOverhead)/max(t.meanRecord, 1), 1)
		return Option{Changes: []Change{{Where: inApplication, Value: strconv.Itoa(roundDown(records)), Text: fmt.Sprintf(
			"pass at most %d bytes, or %s like these, for a partition in %s", bytes, count(roundDown(records), "record", "records"), who.sendCalls())}}}
	})
	if loose {
		return withoutValues(o).noting(fmt.Sprintf("batchfit cannot read that config, which is below %d; an ACL for DescribeConfigs would let it.", limit+1))
	}
	return o
}

// withoutValues is for a limit that may be anything below what was rejected.
func withoutValues(o Option) Option {
	const share = "90% of the topic's max.message.bytes"
	for i, c := range o.Changes {
		switch c.Where {
		case inClient:
			o.Changes[i].Value, o.Changes[i].Text = "", strings.TrimSuffix(c.Text, c.Value)+share
		case inApplication:
			o.Changes[i] = Change{Where: c.Where, Library: c.Library, Text: "pass at most " + share + " for a partition in each call"}
		}
	}
	return o
}

// capping holds the client's batches to so many bytes.
func (who identity) capping(bytes, largestRecord int, compresses bool) Option {
	name, capsRecords, least := who.batchCap, who.capsRecords, who.leastCap
	if who.software == librdkafka && !who.isAtLeast(1, 5) { // which brought batch.size
		name, capsRecords, least = "message.max.bytes", true, 1000
	}
	switch o := producerSetting(name, strconv.Itoa(bytes)); {
	case bytes < least:
		return Option{}
	case capsRecords && largestRecord+recordOverhead > bytes:
		return Option{Note: fmt.Sprintf("Leave %s's %s as it is: a lower one would make it reject records of %s.", who.name, name, size(largestRecord))}
	case capsRecords && compresses:
		return o.noting(who.name + rejectsLargerRecords)
	default:
		return o
	}
}

func (who identity) compressing(codec protocol.Codec) Option {
	return who.inEachLibrary(func(who identity) Option {
		if who.codecs[codec] == "" {
			return Option{}
		}
		o := producerSetting(who.compression, who.codecs[codec])
		if who.software == kafkaJS {
			o.Changes[0].Text = "set compression to " + who.codecs[codec] + " in each send()"
		}
		if codec == protocol.Zstd {
			o.Note = "zstd needs a client for Kafka 2.1 or later."
		}
		return o
	})
}

func keepCodec() Option { return topicConfig("compression.type", "producer") }

// higherLimit raises every limit that the worst batch is over or near, and lowers none.
func (s *situation) higherLimit(t *trouble) (o Option) {
	worst, configs := s.worst(t), s.topic.configs
	bytes := withHeadroom(worst.bytes)
	isLow := func(limit int) bool { return limit > 0 && float64(worst.bytes) > nearShare*float64(limit) }
	if settings := s.engine.settings; settings != nil && settings.MaxRequestSize > 0 && worst.sent+recordOverhead+len(s.name)+len(s.who.id) > int(settings.MaxRequestSize) {
		return Option{}
	}
	_, source := s.limit(t)
	switch {
	case configs != nil:
		if isLow(configs.MaxMessageBytes) {
			o = topicConfig("max.message.bytes", strconv.Itoa(bytes))
		}
		if isLow(configs.SegmentBytes) {
			o = o.with(topicConfig("segment.bytes", strconv.Itoa(max(bytes, leastSegment))))
		}
	case s.engine.settings != nil && source == limits.SourceOperator && (t.kind == overSoft || !isLow(s.topic.own)):
	default:
		if o = topicConfig("max.message.bytes", strconv.Itoa(bytes)); s.topic.ownSource == limits.SourceAssumed {
			o.Note = "Leave it if it is higher already."
		}
	}
	if len(o.Changes) > 0 && configs == nil && s.policy.Mode == config.Reject {
		o = o.noting("batchfit cannot read it, and goes on rejecting for up to a minute.")
	}
	if len(o.Changes) > 0 && bytes > limits.Default {
		o = o.noting("Consumers from before Kafka 0.10.1 need a fetch size at least as large.")
	}
	if isLow(int(s.policy.Limit)) {
		o = o.with(s.proxySetting("limit", strconv.Itoa(bytes), s.ruleSetsLimit()))
	}
	return o
}

func (s *situation) splitting() Option {
	return s.proxySetting("mode", string(config.Split), s.rule > 0)
}

// proxySetting changes a flag, or its key in the rule that matches.
func (s *situation) proxySetting(name, value string, inRule bool) Option {
	o := setting(inProxy, "batchfit's ", "--"+name, value)
	switch c := &o.Changes[0]; {
	case s.engine.settings == nil:
		c.Text = fmt.Sprintf("send through batchfit with --%s %s", name, value)
	case inRule:
		c.Setting, c.Text = fmt.Sprintf("rule %d: %s", s.rule, name), fmt.Sprintf("set %s to %s in rule %d of batchfit's settings file", name, value, s.rule)
	}
	return o
}
